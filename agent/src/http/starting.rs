//! Starting runs.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use levada_api::{Problem, Segments};
use levada_home::{End, Run};
use levada_proto::{FailureKind, Value};

use super::coordinator::{self, Route};
use super::problems::refused;
use super::runs::{self, Wait, WaitQuery};
use super::state::{RunStarter, Runs};
use super::{describe, input, keys};
use crate::admission::NewRun;

/// The header in which a rerun brings its old run's `scheduled_at`, also to another node.
pub(super) const SCHEDULED_AT: &str = "levada-scheduled-at";

enum Started {
    Here(Run),
    /// Another agent's answer.
    Elsewhere(Response),
}

/// Starts a run, and answers with its description after the wait that the query asks for.
pub(super) async fn create(
    State(starter): State<Arc<RunStarter>>,
    workflow: Segments<String>,
    query: WaitQuery,
    request: Request,
) -> Result<Response, Problem> {
    let wait = Wait::read(query)?;
    match admit_request(&starter, workflow?.0.into(), request, wait).await? {
        Started::Here(run) => runs::acknowledge(&starter.runs, run, wait).await,
        Started::Elsewhere(answer) => Ok(answer),
    }
}

/// Handles `POST /v1/workflows/NAME/invoke`.
pub(super) async fn invoke(
    State(starter): State<Arc<RunStarter>>,
    workflow: Segments<String>,
    request: Request,
) -> Result<Response, Problem> {
    run_to_end(&starter, workflow?.0.into(), request).await
}

/// Runs a workflow, and answers with its bare output.
pub(super) async fn run_to_end(
    starter: &RunStarter,
    workflow: Arc<str>,
    request: Request,
) -> Result<Response, Problem> {
    let (run, end) = match admit_request(starter, workflow, request, Wait::ToTheEnd).await? {
        Started::Here(run) => runs::wait_for(&starter.runs, run, Wait::ToTheEnd).await?,
        Started::Elsewhere(answer) => return Ok(answer),
    };
    let id = run.id.to_string();
    let answer = describe::respond(&starter.runs.masks, run, end, describe_bare_end).await;
    Ok(([("levada-run", id)], answer).into_response())
}

/// Answers with a run's output alone, or with its error as a problem.
fn describe_bare_end(_: &Run, end: Option<&Arc<End>>) -> Response {
    let end = end.expect("it was waited for");
    match (&end.failure, &end.value.blobs[..]) {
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
                .with_error(describe::error(failure, &end.value.text))
                .into_response()
        }
    }
}

/// Reads the request's input, and admits a run. A request with an idempotency key may instead find
/// the key's earlier run, or be passed on to the workflow's coordinator.
async fn admit_request(
    starter: &RunStarter,
    workflow: Arc<str>,
    request: Request,
    wait: Wait,
) -> Result<Started, Problem> {
    let key = keys::read(request.headers())?;
    match key
        .as_ref()
        .map(|key| coordinator::route(&starter.admission, &workflow, key, &request))
        .transpose()?
    {
        Some(Route::Elsewhere(node, is_repeat)) => {
            return Box::pin(coordinator::pass_on(&starter.nodes, node, is_repeat, request))
                .await
                .map(Started::Elsewhere);
        }
        Some(Route::Repeat(key)) => {
            let dropped = Problem::unavailable("the key's run was dropped just now; try again");
            return Box::pin(repeat(&starter.runs, &workflow, key, request, dropped)).await;
        }
        Some(Route::New) | None => {}
    }
    let version = match (starter.admission.precheck(&workflow), &key) {
        (Err(rejection), Some(key)) if starter.admission.shares_keys(&workflow) => {
            return Box::pin(repeat(
                &starter.runs,
                &workflow,
                key.clone(),
                request,
                rejection.into(),
            ))
            .await;
        }
        (version, _) => version?,
    };
    if let Some(node) = coordinator::for_queue(&starter.admission, &version, &request) {
        let answer = coordinator::pass_to_queue(&starter.nodes, node, request);
        return Box::pin(answer).await.map(Started::Elsewhere);
    }
    let trace = starter.recorder.traces.begin(Some(request.headers()));
    let is_rerun = request.extensions().get::<Value>().is_some();
    let scheduled_at = request.headers().get(SCHEDULED_AT).filter(|_| is_rerun);
    let scheduled_at = scheduled_at.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    let (input, charge) =
        input::read(request, Some(&version.loaded.buffers), &starter.runs.inputs).await?;
    let key = match key {
        Some(text) => Some(Box::pin(keys::bind(text, &input)).await?),
        None => None,
    };
    let (is_awaited, charge) = (wait != Wait::No, Box::new(charge));
    let run = NewRun { key, scheduled_at, is_awaited, charge, ..NewRun::new(input, trace) };
    Ok(Started::Here(starter.admission.admit(&workflow, run).await?))
}

/// Finds the run that began with a key. Even a node that takes no new runs answers, and even for a
/// workflow that has been deleted. `otherwise` is the answer if there is no such run.
async fn repeat(
    runs: &Runs,
    workflow: &Arc<str>,
    key: Arc<str>,
    request: Request,
    otherwise: Problem,
) -> Result<Started, Problem> {
    let (input, _charge) = input::read(request, None, &runs.inputs).await?;
    let first = runs.home.repeat(workflow, &keys::bind(key, &input).await?).await;
    first.ok_or(otherwise)?.map(Started::Here).map_err(refused)
}
