//! Starting runs.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use levada_api::{Problem, Segments};
use levada_home::{End, Run};
use levada_proto::FailureKind;

use super::keys::{self, Route};
use super::runs::{self, Wait, WaitQuery, refused};
use super::{Api, describe, input};

enum Started {
    Here(Run),
    /// Another agent's answer.
    Elsewhere(Response),
}

pub(super) async fn create(
    State(api): State<Arc<Api>>,
    workflow: Segments<String>,
    query: WaitQuery,
    request: Request,
) -> Result<Response, Problem> {
    let wait = Wait::read(query)?;
    match start(&api, workflow?.0.into(), request, wait).await? {
        Started::Here(run) => runs::acknowledge(&api, run, wait).await,
        Started::Elsewhere(answer) => Ok(answer),
    }
}

pub(super) async fn invoke(
    State(api): State<Arc<Api>>,
    workflow: Segments<String>,
    request: Request,
) -> Result<Response, Problem> {
    serve(&api, workflow?.0.into(), request).await
}

pub(super) async fn serve(
    api: &Api,
    workflow: Arc<str>,
    request: Request,
) -> Result<Response, Problem> {
    let (run, end) = match start(api, workflow, request, Wait::ToTheEnd).await? {
        Started::Here(run) => runs::look(api, run, Wait::ToTheEnd).await?,
        Started::Elsewhere(answer) => return Ok(answer),
    };
    let end = end.expect("it was waited for");
    let End { failure, value, .. } = &*end;
    let answer = match (failure, &value.blobs[..]) {
        (None, [(pointer, blob)]) if pointer.is_empty() => describe::bytes(blob),
        (None, _) => describe::json_body(end.text()),
        (Some(failure), _) => {
            let status = match failure.kind {
                FailureKind::Timeout => StatusCode::GATEWAY_TIMEOUT,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            let step = failure.step.as_ref().map(|step| format!("step `{step}` failed: "));
            let detail = step.unwrap_or_default() + &failure.message;
            Problem::new(status, detail)
                .with_error(describe::error(failure, &value.text))
                .into_response()
        }
    };
    Ok(([("levada-run", run.id.to_string())], answer).into_response())
}

async fn start(
    api: &Api,
    workflow: Arc<str>,
    request: Request,
    wait: Wait,
) -> Result<Started, Problem> {
    let key = keys::read(request.headers())?;
    match key.as_ref().map(|key| keys::route(api, &workflow, key, &request)).transpose()? {
        Some(Route::Elsewhere(node, is_repeat)) => {
            return Box::pin(keys::pass_on(api, node, is_repeat, request))
                .await
                .map(Started::Elsewhere);
        }
        Some(Route::Repeat(key)) => {
            return Box::pin(repeat(api, &workflow, key, request)).await.map(Started::Here);
        }
        Some(Route::New) | None => {}
    }
    // Before the body is read, so that a refusal costs little.
    let version = api.active(&workflow)?.version;
    api.home.has_room(&workflow, version.workflow.durability).map_err(refused)?;
    let trace = api.recorder.traces.begin(Some(request.headers()));
    let (input, charge) = input::read(request, Some(&version.buffers), &api.inputs).await?;
    let key = match key {
        Some(text) => Some(Box::pin(keys::bind(text, &input)).await?),
        None => None,
    };
    // All this may have changed meanwhile, and cannot from here on.
    let version = api.active(&workflow)?.version;
    key.as_ref().map(|_| api.check_coordinator(&workflow)).transpose()?;
    let request = levada_home::Request {
        target: crate::home::target(version),
        key,
        parent: None,
        scheduled_at: None,
        trace,
        input,
        is_awaited: wait != Wait::No,
        charge: Box::new(charge),
    };
    api.home.accept(request).map(Started::Here).map_err(refused)
}

/// Is answered even by a node that takes no new runs, and for a workflow that has been deleted.
async fn repeat(
    api: &Api,
    workflow: &Arc<str>,
    key: Arc<str>,
    request: Request,
) -> Result<Run, Problem> {
    let (input, _charge) = input::read(request, None, &api.inputs).await?;
    let first = api.home.repeat(workflow, &keys::bind(key, &input).await?);
    first
        .ok_or_else(|| Problem::unavailable("the key's run was dropped just now; try again"))?
        .map_err(refused)
}
