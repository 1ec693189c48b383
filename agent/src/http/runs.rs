//! Starting runs, and reading them.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Extension, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use levada_api::{OnlyWorkflow, Problem, Segments, json_response};
use levada_proto::cluster::url;
use levada_proto::{Blob, Failure, FailureKind, RunId};
use serde::Deserialize;
use serde_json::json;

use super::{Api, input};
use crate::history::{End, Record};
use crate::scheduler::Refusal;

type Only = Option<Extension<OnlyWorkflow>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Waiting {
    wait: Option<String>,
}

enum Wait {
    No,
    For(Duration),
    ToTheEnd,
}

impl Wait {
    fn read(query: Result<Query<Waiting>, QueryRejection>) -> Result<Self, Problem> {
        match query?.wait.as_deref() {
            None | Some("false") => Ok(Self::No),
            Some("true" | "") => Ok(Self::ToTheEnd),
            Some(text) => levada_workflow::parse_duration(text).map(Self::For).ok_or_else(|| {
                Problem::bad_request("`wait` must be `true`, `false` or a duration such as `30s`")
            }),
        }
    }

    /// Whether it saw the run end.
    async fn on(self, record: &Record) -> bool {
        match self {
            Self::No => return false,
            Self::For(limit) => _ = tokio::time::timeout(limit, record.end.wait()).await,
            Self::ToTheEnd => _ = record.end.wait().await,
        }
        record.end.initialized()
    }
}

pub(super) async fn create(
    State(api): State<Arc<Api>>,
    workflow: Segments<String>,
    query: Result<Query<Waiting>, QueryRejection>,
    request: Request,
) -> Result<Response, Problem> {
    let wait = Wait::read(query)?;
    let record = start(&api, workflow?.0, request).await?;
    let status = if wait.on(&record).await { StatusCode::OK } else { StatusCode::ACCEPTED };
    let location = [(header::LOCATION, format!("/v1/runs/{}", record.id))];
    Ok((status, location, json_response(describe(&record))).into_response())
}

pub(super) async fn invoke(
    State(api): State<Arc<Api>>,
    workflow: Segments<String>,
    request: Request,
) -> Result<Response, Problem> {
    let record = start(&api, workflow?.0, request).await?;
    let End { failure, value, .. } = record.end.wait().await;
    let answer = match (failure, &value.blobs[..]) {
        (None, [(pointer, blob)]) if pointer.is_empty() => bytes_response(blob),
        (None, _) => json_response(value.text.clone()),
        (Some(failure), _) => {
            let status = match failure.kind {
                FailureKind::Timeout => StatusCode::GATEWAY_TIMEOUT,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            let step = failure.step.as_ref().map(|step| format!("step `{step}` failed: "));
            let detail = step.unwrap_or_default() + &failure.message;
            Problem::new(status, detail).with_error(error_of(failure, &value.text)).into_response()
        }
    };
    Ok(([("levada-run", record.id.to_string())], answer).into_response())
}

pub(super) async fn show(
    State(api): State<Arc<Api>>,
    id: Segments<String>,
    only: Only,
    query: Result<Query<Waiting>, QueryRejection>,
) -> Result<Response, Problem> {
    let record = find(&api, &id?.0, only)?;
    Wait::read(query)?.on(&record).await;
    Ok(json_response(describe(&record)))
}

pub(super) async fn blob(
    State(api): State<Arc<Api>>,
    path: Segments<(String, String)>,
    only: Only,
) -> Result<Response, Problem> {
    let (id, blob) = path?.0;
    let record = find(&api, &id, only)?;
    let found = record.end.get().zip(blob.parse().ok());
    let found = found.and_then(|(end, index): (&End, usize)| end.value.blobs.get(index));
    let (_, bytes) =
        found.ok_or_else(|| Problem::not_found(format!("run {id} has no blob `{blob}`")))?;
    Ok(bytes_response(bytes))
}

async fn start(api: &Api, workflow: String, request: Request) -> Result<Arc<Record>, Problem> {
    let version = api.active(&workflow)?.version;
    let input = input::read(request, &version.buffers).await?;
    api.scheduler.start(workflow, input).await.map_err(|refusal| match refusal {
        Refusal::Unknown => Problem::not_found("the workflow has just been deleted"),
        Refusal::Full => Problem::new(StatusCode::TOO_MANY_REQUESTS, "too many runs are under way"),
        Refusal::Closed(why) => Problem::unavailable(why),
    })
}

fn find(api: &Api, id: &str, only: Only) -> Result<Arc<Record>, Problem> {
    let unknown =
        || Problem::not_found(format!("no run `{id}` is known; only the latest are kept"));
    let run: RunId = id.parse().map_err(|()| unknown())?;
    if let Some(home) = api.cluster.borrow().member(run.home).filter(|home| home.id != api.node) {
        return Err(Problem::unavailable(format!(
            "ask {} at {}, which accepted this run",
            home.name,
            url(home.address)
        )));
    }
    let record = api.history.get(run).ok_or_else(unknown)?;
    only.is_none_or(|only| only.0.0 == record.workflow)
        .then_some(record)
        .ok_or_else(Problem::forbidden)
}

/// A record's blobs are on the heap, so reading them cannot fail.
fn bytes_response(blob: &Blob) -> Response {
    ([(header::CONTENT_TYPE, "application/octet-stream")], blob.contents().unwrap_or_default())
        .into_response()
}

/// Written by hand around the output, which is JSON already. Names and ids need no escapes.
fn describe(Record { id, workflow, version, created_at, end }: &Record) -> String {
    let time = |at| humantime::format_rfc3339_micros(at);
    let (status, output, blobs, error, ended_at) = match end.get() {
        None => ("running", "null", json!([]), json!(null), "null".to_owned()),
        Some(End { at, failure: None, value }) => {
            let pointers = value.blobs.iter().map(|(pointer, _)| pointer.as_str()).collect();
            ("succeeded", value.text.as_str(), pointers, json!(null), format!("\"{}\"", time(*at)))
        }
        Some(End { at, failure: Some(failure), value }) => (
            "failed",
            "null",
            json!([]),
            error_of(failure, &value.text),
            format!("\"{}\"", time(*at)),
        ),
    };
    let created_at = time(*created_at);
    format!(
        "{{\"id\":\"{id}\",\"workflow\":\"{workflow}\",\"version\":\"{version}\",\
         \"status\":\"{status}\",\"output\":{output},\"blobs\":{blobs},\"error\":{error},\
         \"created_at\":\"{created_at}\",\"ended_at\":{ended_at}}}"
    )
}

fn error_of(failure: &Failure, data: &str) -> serde_json::Value {
    json!({
        "kind": failure.kind.name(),
        "type": failure.types.first(),
        "message": failure.message,
        "data": serde_json::from_str::<serde_json::Value>(data).ok(),
        "step": failure.step,
        "items": *failure.items,
        "attempts": failure.attempts,
        "trace": failure.trace,
    })
}
