//! The routes that change the cluster. Agents pass these on to here.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use futures_util::StreamExt;
use levada_api::{
    Problem, Segments, json_response, metrics_response, shapes, views, with_body_limit,
};
use levada_proto::RunId;
use levada_proto::cluster::{Member, url};
use levada_workflow::Function;
use levada_workflow::pack::MAX_TAR_BYTES;

use crate::{Check, Controller, Error, versions};

type Shared = State<Arc<Controller>>;
type Answer = Result<Response, Problem>;

pub(crate) fn routes(controller: &Arc<Controller>) -> Router {
    let own = Router::new()
        .route(
            "/v1/workflows/{name}",
            with_body_limit(put(deploy), MAX_TAR_BYTES).delete(remove_workflow),
        )
        .route("/v1/workflows/{name}/rollback", post(roll_back))
        .route("/v1/workflows/{name}/memory", get(memory))
        .route("/v1/secrets/{name}", put(set_secret).delete(delete_secret))
        .route("/v1/tokens", post(create_token))
        .route("/v1/tokens/{id}", delete(revoke_token))
        .route("/v1/nodes/{name}", delete(remove_node))
        .route("/v1/nodes/{name}/drain", post(drain).delete(undrain))
        .route("/v1/workflows/{name}/runs", any(to_an_agent))
        .route("/v1/workflows/{name}/invoke", any(to_an_agent))
        .route("/v1/hooks/{token}", any(to_an_agent))
        .route("/run", any(to_an_agent))
        .route("/v1/runs", any(to_an_agent))
        .route("/v1/runs/{*rest}", any(to_an_agent))
        .route("/v1/workflows/{name}/graph", any(to_an_agent))
        .route("/v1/usage", any(to_an_agent))
        .route("/openapi.json", any(to_an_agent))
        .route("/metrics", get(metrics))
        .with_state(controller.clone());
    let guarded = levada_api::complete(own.into(), get("ready\n"), controller.ledger.view());
    guarded.router.route("/", get(to_an_agent).with_state(controller.clone()))
}

async fn metrics(State(controller): Shared) -> Answer {
    controller.metrics.count_nodes(&controller.cluster());
    metrics_response(&controller.metrics.registry)
}

/// In a task of its own, so that a client that hangs up leaves no change half made.
async fn finish(change: impl Future<Output = Result<Response, Error>> + Send + 'static) -> Answer {
    let outcome = tokio::spawn(change).await;
    Ok(outcome
        .map_err(|panic| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, panic.to_string()))??)
}

async fn deploy(
    State(controller): Shared,
    name: Segments<String>,
    tar: Result<Bytes, BytesRejection>,
) -> Answer {
    let (name, tar) = (name?.0, tar?);
    finish(async move {
        let changed = controller.deploy(&name, tar, Check::Handlers).await?;
        describe(&controller, &name, changed)
    })
    .await
}

async fn roll_back(State(controller): Shared, name: Segments<String>) -> Answer {
    let name = name?.0;
    finish(async move {
        controller.roll_back(&name).await.and_then(|()| describe(&controller, &name, true))
    })
    .await
}

fn describe(controller: &Controller, name: &str, changed: bool) -> Result<Response, Error> {
    let cluster = controller.ledger.cluster();
    let active = cluster.active(name).ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
    let mut warnings = active.plan.explanation.warnings.clone();
    warnings.extend(cluster.why_no_coordinator(name));
    Ok(json_response(shapes::Deployed { workflow: views::workflow(active), changed, warnings }))
}

async fn memory(State(controller): Shared, name: Segments<String>) -> Answer {
    let (cluster, name) = (controller.cluster(), name?.0);
    let active = cluster.active(&name).ok_or_else(|| views::unknown_workflow(&name))?;
    let describe = |Function { name: function, memory_bytes, .. }| {
        let peak = controller.peaks.lock().get(&(name.clone(), function.clone())).copied();
        let peak_bytes = peak.filter(|peak| *peak > 0);
        // Half as much again, as later inputs may be larger.
        let suggested_bytes = peak_bytes.map(|peak| (peak + peak / 2).next_multiple_of(32 << 20));
        shapes::FunctionMemory { name: function, memory_bytes, peak_bytes, suggested_bytes }
    };
    let functions = versions::compile(&active.version).await?.functions;
    Ok(json_response(shapes::Memory { functions: functions.into_iter().map(describe).collect() }))
}

async fn remove_workflow(State(controller): Shared, name: Segments<String>) -> Answer {
    let name = name?.0;
    finish(async move { controller.delete(&name).await.map(no_content) }).await
}

async fn set_secret(
    State(controller): Shared,
    name: Segments<String>,
    value: Result<Bytes, BytesRejection>,
) -> Answer {
    let (name, value) = (name?.0, value?);
    finish(async move { controller.set_secret(&name, &value).await.map(no_content) }).await
}

async fn delete_secret(
    State(controller): Shared,
    name: Segments<String>,
    query: Result<Query<shapes::DeletingSecret>, QueryRejection>,
) -> Answer {
    let (name, force) = (name?.0, query?.force);
    finish(async move { controller.delete_secret(&name, force).await.map(no_content) }).await
}

async fn create_token(State(controller): Shared, body: Result<Bytes, BytesRejection>) -> Answer {
    let wanted =
        serde_json::from_slice(&body?).map_err(|error| Problem::bad_request(error.to_string()));
    let shapes::WantedToken { role, workflow, ttl } = wanted?;
    let not_a_duration = || Problem::bad_request("`ttl` must be a duration such as `1h`");
    let ttl = ttl
        .map(|text| {
            levada_workflow::parse_duration(text.to_string().trim_matches('"'))
                .ok_or_else(not_a_duration)
        })
        .transpose()?;
    finish(async move {
        let (text, token) = controller.create_token(role, workflow, ttl).await?;
        let token = shapes::NewToken { about: views::token(&token), token: text };
        Ok((StatusCode::CREATED, json_response(token)).into_response())
    })
    .await
}

async fn revoke_token(State(controller): Shared, id: Segments<String>) -> Answer {
    let id = id?.0;
    finish(async move { controller.revoke_token(&id).await.map(no_content) }).await
}

async fn drain(State(controller): Shared, name: Segments<String>) -> Answer {
    let name = name?.0;
    finish(async move {
        let draining = controller.drain(&name).await?;
        let status = if draining.drained { StatusCode::OK } else { StatusCode::ACCEPTED };
        Ok((status, json_response(draining)).into_response())
    })
    .await
}

async fn undrain(State(controller): Shared, name: Segments<String>) -> Answer {
    let name = name?.0;
    finish(async move { controller.set_draining(&name, false).await.map(no_content) }).await
}

async fn remove_node(
    State(controller): Shared,
    name: Segments<String>,
    query: Result<Query<shapes::RemovingNode>, QueryRejection>,
) -> Answer {
    let (name, lose_runs) = (name?.0, query?.lose_runs);
    finish(async move { controller.remove_member(&name, lose_runs).await.map(no_content) }).await
}

fn no_content<T>(_: T) -> Response {
    StatusCode::NO_CONTENT.into_response()
}

/// The controller is in no run's path, so it only says where to go.
async fn to_an_agent(State(controller): Shared, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    // A client that is cut off while it is sending never reads the answer.
    body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok())).count().await;
    let cluster = controller.ledger.cluster();
    let takes_runs = |member: &&Member| {
        let sessions = controller.sessions.borrow();
        member.takes_work() && sessions.get(&member.id).is_some_and(|it| !it.report.leaving)
    };
    let agent = match head.uri.path().split('/').collect::<Vec<_>>()[..] {
        ["", "" | "openapi.json"] | ["", "v1", "runs" | "usage"] => {
            let any = cluster.members.iter().find(|member| member.up);
            cluster.members.iter().find(takes_runs).or(any).ok_or(Error::NoNodes)?
        }
        ["", "run"] | ["", "v1", "hooks", _] => {
            cluster.members.iter().find(takes_runs).ok_or(Error::NoNodes)?
        }
        ["", "v1", "runs", id, ..] => {
            let home = id.parse().ok().and_then(|run: RunId| cluster.member(run.home));
            let home = home.ok_or_else(|| Problem::not_found(format!("no run `{id}` is known")))?;
            let is_down = || {
                Problem::unavailable(format!(
                    "node {}, which is this run's home, is down",
                    home.name
                ))
            };
            Some(home).filter(|home| home.up).ok_or_else(is_down)?
        }
        ["", "v1", "workflows", name, _] => {
            let plan = &cluster.active(name).ok_or_else(|| views::unknown_workflow(name))?.plan;
            let nearest = plan.nodes().filter_map(|node| cluster.member(node));
            nearest.chain(&cluster.members).find(takes_runs).ok_or(Error::NoNodes)?
        }
        _ => return Err(Problem::not_found("there is no such route")),
    };
    let path = head.uri.path_and_query().map_or("", |path| path.as_str());
    let there = format!("{}{path}", url(agent.address));
    let why = Problem::new(
        StatusCode::TEMPORARY_REDIRECT,
        format!("agents serve that: ask {there}, with the token"),
    );
    Ok(([(axum::http::header::LOCATION, there)], why).into_response())
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::UnknownWorkflow(name) => return views::unknown_workflow(name),
            Error::UnknownNode(_) | Error::UnknownToken(_) | Error::UnknownSecret(_) => {
                StatusCode::NOT_FOUND
            }
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Refused { .. } => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::NoNodes | Error::NodeLost => StatusCode::SERVICE_UNAVAILABLE,
            Error::BadJoinToken | Error::Removed | Error::IdTaken(_) => StatusCode::FORBIDDEN,
            Error::Io(_) | Error::Certificate(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.to_string())
    }
}
