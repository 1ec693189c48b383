//! `Idempotency-Key`: which agent answers for a key. Only the workflow's coordinator takes a new one.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use levada_api::{Problem, Segments, json_response, views};
use levada_home::Key;
use levada_proto::{NodeId, Value};
use levada_system::blocking;

use super::Api;
use super::forward::{FromPeer, to_agent};
use crate::schedules::KEY_PREFIX;

const MAX_KEY_BYTES: usize = 255;

/// From an agent that knows that the key's run has its home at the receiver.
const REPEAT: &str = "levada-repeat";

pub(super) enum Route {
    New,
    Repeat(Arc<str>),
    /// And whether that is the home of the key's run, and not the coordinator.
    Elsewhere(NodeId, bool),
}

pub(super) fn read(headers: &HeaderMap) -> Result<Option<Arc<str>>, Problem> {
    let mut given = headers.get_all("idempotency-key").iter();
    let Some(first) = given.next() else { return Ok(None) };
    let text = str::from_utf8(first.as_bytes())
        .ok()
        .filter(|text| (1..=MAX_KEY_BYTES).contains(&text.len()));
    let rule = || {
        Problem::bad_request(format!(
            "send one Idempotency-Key, of 1 to {MAX_KEY_BYTES} bytes of UTF-8"
        ))
    };
    match text.filter(|_| given.next().is_none()).ok_or_else(rule)? {
        text if text.starts_with(KEY_PREFIX) => {
            Err(Problem::bad_request(format!("keys that begin `{KEY_PREFIX}` are Levada's own")))
        }
        text => Ok(Some(text.into())),
    }
}

pub(super) async fn bind(text: Arc<str>, input: &Value) -> Result<Key, Problem> {
    Key::new(text, input).await.map_err(|error| Problem::unavailable(error.to_string()))
}

pub(super) fn route(
    api: &Api,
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
    let cluster = api.cluster.borrow().clone();
    match api.home.with_key(workflow, key) {
        Some(run) if run.home == api.node => Ok(Route::Repeat(key.clone())),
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
                None => {
                    Err(api.check_open().err().unwrap_or_else(|| views::unknown_workflow(workflow)))
                }
                Some(coordinator) if coordinator.node != api.node && !is_from_peer => {
                    Ok(Route::Elsewhere(coordinator.node, false))
                }
                Some(_) => api.check_coordinator(workflow).map(|()| Route::New),
            }
        }
    }
}

impl Api {
    pub fn check_coordinator(&self, workflow: &str) -> Result<(), Problem> {
        let coordinator = self
            .cluster
            .borrow()
            .coordinators
            .get(workflow)
            .copied()
            .filter(|coordinator| coordinator.node == self.node);
        let has_keys = |since| self.handed.borrow().contains(&(workflow.to_owned(), since));
        match coordinator {
            Some(coordinator) if coordinator.from.is_none() || has_keys(coordinator.since) => {
                Ok(())
            }
            _ => Err(Problem::unavailable(format!(
                "the keys of `{workflow}` are moving to another node; try again"
            ))),
        }
    }
}

pub(super) async fn pass_on(
    api: &Api,
    node: NodeId,
    is_repeat: bool,
    mut request: Request,
) -> Result<Response, Problem> {
    request.headers_mut().remove(REPEAT);
    if is_repeat {
        request.headers_mut().insert(REPEAT, HeaderValue::from_static("1"));
    }
    to_agent(api, node, request, "keeps this Idempotency-Key").await
}

/// For the next coordinator alone.
pub(super) async fn hand_on(
    State(api): State<Arc<Api>>,
    path: Segments<(String, u64)>,
) -> Result<Response, Problem> {
    let (workflow, since) = path?.0;
    if api.cluster.borrow().revision < since {
        return Err(Problem::unavailable("this node may still take new keys"));
    }
    let heads = api.home.hand_keys_on(&workflow).await;
    Ok(blocking(move || json_response(heads)).await)
}
