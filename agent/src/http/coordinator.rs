//! Which agent answers for an idempotency key or a queue, and what peers ask of a workflow's coordinator.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use axum::routing::{get, post};
use levada_api::{Problem, Segments, json_response, views};
use levada_proto::NodeId;
use levada_system::blocking;

use super::nodes::{FromPeer, Nodes, to_agent};
use crate::admission::{Admission, Rejection};
use crate::home::QUEUES_PATH;
use crate::rates::Rates;
use crate::triggers::Timetables;
use crate::version::Version;

/// The header by which an agent says that the key's run has its home at the receiver.
const REPEAT: &str = "levada-repeat";

/// Where a request with an idempotency key is answered.
pub(super) enum Route {
    New,
    Repeat(Arc<str>),
    /// Another node answers. The flag is true for the home of the key's run, and false for the
    /// coordinator.
    Elsewhere(NodeId, bool),
}

/// Decides which node answers for a key. Without a database, only the workflow's coordinator takes
/// a new key.
pub(super) fn route(
    admission: &Admission,
    workflow: &Arc<str>,
    key: &Arc<str>,
    request: &Request,
) -> Result<Route, Problem> {
    let is_from_peer = request.extensions().get::<FromPeer>().is_some();
    let gone = |why: String| {
        Err(Problem::new(
            StatusCode::GONE,
            format!("a run began with this Idempotency-Key, but {why}"),
        ))
    };
    if admission.home.database().is_some() && is_from_peer && request.headers().contains_key(REPEAT)
    {
        return Ok(Route::Repeat(key.clone()));
    } else if admission.shares_keys(workflow) {
        return Ok(Route::New);
    }
    let cluster = admission.cluster.borrow().clone();
    match admission.home.with_key(workflow, key) {
        Some(run) if run.home == admission.node => Ok(Route::Repeat(key.clone())),
        _ if is_from_peer && request.headers().contains_key(REPEAT) => {
            gone("it is no longer kept".into())
        }
        Some(run) if cluster.member(run.home).is_none() => {
            gone(format!("{run} was on a node that has been removed"))
        }
        Some(run) => Ok(Route::Elsewhere(run.home, true)),
        None => {
            if let Some(why) = cluster.why_no_coordinator(workflow) {
                return Err(Problem::unavailable(why));
            }
            match cluster
                .coordinators
                .get(&**workflow)
                .filter(|_| cluster.active(workflow).is_some())
            {
                None if cluster.active(workflow).is_some() => {
                    Err(Rejection::NotCoordinator(workflow.to_string()).into())
                }
                None => {
                    admission.check_open()?;
                    Err(views::unknown_workflow(workflow))
                }
                Some(coordinator) if coordinator.node != admission.node && !is_from_peer => {
                    Ok(Route::Elsewhere(coordinator.node, false))
                }
                Some(_) => Ok(admission.check_coordinator(workflow).map(|()| Route::New)?),
            }
        }
    }
}

pub(super) async fn pass_on(
    nodes: &Nodes,
    node: NodeId,
    is_repeat: bool,
    mut request: Request,
) -> Result<Response, Problem> {
    request.headers_mut().remove(REPEAT);
    if is_repeat {
        request.headers_mut().insert(REPEAT, HeaderValue::from_static("1"));
    }
    to_agent(nodes, node, request, "keeps this Idempotency-Key").await
}

/// Returns the coordinator, if the request for a new run should go to that for its `concurrency`.
pub(super) fn for_queue(
    admission: &Admission,
    version: &Version,
    request: &Request,
) -> Option<NodeId> {
    admission.better_home(version).filter(|_| request.extensions().get::<FromPeer>().is_none())
}

pub(super) async fn pass_to_queue(
    nodes: &Nodes,
    node: NodeId,
    request: Request,
) -> Result<Response, Problem> {
    to_agent(nodes, node, request, "keeps this workflow's `concurrency` queues").await
}

/// Returns the routes that only peers reach.
pub(super) fn routes(
    admission: Arc<Admission>,
    timetables: Arc<Timetables>,
    rates: Arc<Rates>,
) -> Router {
    Router::new()
        .route("/peer/keys/{workflow}/{since}", get(hand_over))
        .route("/peer/under-way/{run}", get(tell_under_way))
        .route(QUEUES_PATH, post(answer_about_queues).layer(DefaultBodyLimit::disable()))
        .with_state(admission)
        .route("/peer/schedules/{workflow}", get(tell_timetables).with_state(timetables))
        .route(
            "/peer/rate-tokens/{workflow}/{function}/{nanos}",
            post(grant_token).with_state(rates.clone()),
        )
        .route("/peer/rate-holds/{workflow}/{function}/{nanos}", post(hold_rate).with_state(rates))
}

async fn answer_about_queues(
    State(admission): State<Arc<Admission>>,
    body: Bytes,
) -> Result<Response, Problem> {
    let question = serde_json::from_slice(&body);
    let question = question.map_err(|error| Problem::bad_request(error.to_string()))?;
    let answer = admission.home.answer(question).await;
    answer.map(json_response).map_err(|error| Problem::unavailable(error.to_string()))
}

async fn tell_under_way(
    State(admission): State<Arc<Admission>>,
    run: Segments<String>,
) -> Result<Response, Problem> {
    Ok(json_response(run?.0.parse().is_ok_and(|run| admission.home.is_under_way(run))))
}

async fn tell_timetables(
    State(timetables): State<Arc<Timetables>>,
    workflow: Segments<String>,
) -> Result<Response, Problem> {
    Ok(json_response(timetables.latest_of(&workflow?.0)))
}

async fn grant_token(
    State(rates): State<Arc<Rates>>,
    path: Segments<(String, String, u64)>,
) -> Result<Response, Problem> {
    let (workflow, function, nanos) = path?.0;
    Ok(json_response(rates.grant(workflow, function, Duration::from_nanos(nanos))))
}

async fn hold_rate(
    State(rates): State<Arc<Rates>>,
    path: Segments<(String, String, u64)>,
) -> Result<Response, Problem> {
    let (workflow, function, nanos) = path?.0;
    Ok(json_response(rates.put_off(workflow, function, Duration::from_nanos(nanos))))
}

/// Gives a workflow's keys and queues to its next coordinator.
async fn hand_over(
    State(admission): State<Arc<Admission>>,
    path: Segments<(String, u64)>,
) -> Result<Response, Problem> {
    let (workflow, since) = path?.0;
    if admission.cluster.borrow().revision < since {
        return Err(Problem::unavailable("this node may still take new keys"));
    }
    if admission.home.database_trouble().is_some() || admission.home.database().is_some() {
        return Err(Problem::unavailable("this node's keys go to the database"));
    }
    let handover = admission.home.hand_over(&workflow).await;
    Ok(blocking(move || json_response(handover)).await)
}
