//! A run as JSON.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use levada_api::json_response;
use levada_api::shapes::{RunError, Time};
use levada_home::{End, Micros, Status};
use levada_proto::limits::INLINE_BYTES;
use levada_proto::{Blob, Failure};
use levada_system::blocking_if_large;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::masks::Masks;

/// A run, without its result.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(super) struct RunSummary {
    pub id: String,
    pub workflow: String,
    version: String,
    /// Its idempotency key.
    key: Option<String>,
    /// Of a child run.
    pub parent: Option<String>,
    /// `queued`, `running`, `succeeded`, `failed` or `cancelled`.
    pub status: String,
    pub created_at: Time,
    ended_at: Option<Time>,
    /// How often it has been redriven.
    pub redrives: u32,
    /// How long it ran, without the time from each failure to its redrive. Null until it has ended.
    duration_seconds: Option<f64>,
    /// The signals that it waits for now.
    #[serde(default)]
    pub waiting_for: Vec<Awaited>,
}

/// A `wait` step that is under way.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(super) struct Awaited {
    step: String,
    /// The index of each `foreach` around the step.
    items: Vec<u32>,
    signal: String,
    /// When it times out. Null if it has no `timeout`.
    until: Option<Time>,
}

fn waiting_for(run: &levada_home::Run) -> Vec<Awaited> {
    let describe = |levada_home::Awaited { step, items, signal, until }| Awaited {
        step,
        items,
        signal: signal.to_string(),
        until: until.map(Time::from_micros),
    };
    run.waiting_for().into_iter().map(describe).collect()
}

impl RunSummary {
    pub fn of(run @ levada_home::Run { id, head, .. }: &levada_home::Run) -> Self {
        Self {
            id: id.to_string(),
            workflow: head.workflow.to_string(),
            version: head.version.to_string(),
            key: head.key.as_ref().map(|key| key.text.to_string()),
            parent: head.parent.as_ref().map(|parent| parent.run.to_string()),
            status: run.status().name().into(),
            created_at: Time::from_micros(head.created_at),
            ended_at: head.ended.map(|ended| Time::from_micros(ended.at)),
            redrives: head.redrives,
            duration_seconds: head.duration().as_ref().map(Duration::as_secs_f64),
            waiting_for: waiting_for(run),
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Run {
    #[serde(flatten)]
    summary: RunSummary,
    /// Bytes in it show as `{"$blob": ID, "size": N}`.
    output: Value,
    /// The JSON Pointers of those.
    blobs: Vec<String>,
    error: Option<RunError>,
}

/// Masks a failed run's error, and answers with what `describe` makes of the run. `describe` runs on
/// another thread if the error has much data.
pub(super) async fn respond(
    masks: &Masks,
    run: levada_home::Run,
    end: Option<Arc<End>>,
    describe: fn(&levada_home::Run, Option<&Arc<End>>) -> Response,
) -> Response {
    let end = match end {
        Some(end) if end.ended.status == Status::Failed => {
            Some(Box::pin(masks.mask_error(&run, end)).await)
        }
        end => end,
    };
    let cost = end.as_deref().map_or(0, |End { failure, value, .. }| match failure {
        Some(_) => value.text.len(),
        None => value.blobs.iter().map(|(pointer, _)| pointer.len()).sum(),
    });
    blocking_if_large(cost as u64, move || describe(&run, end.as_ref())).await
}

/// Describes a run with null in place of its output.
pub(super) fn without_output(run: &levada_home::Run, end: Option<&Arc<End>>) -> Response {
    let mut summary = RunSummary::of(run);
    if let Some(End { ended, .. }) = end.map(AsRef::as_ref) {
        (summary.status, summary.ended_at) =
            (ended.status.name().into(), Some(Time::from_micros(ended.at)));
        summary.waiting_for.clear();
        summary.duration_seconds = Some(run.head.duration_at(ended.at).as_secs_f64());
    }
    let error = end.and_then(|end| Some(error(end.failure.as_ref()?, &end.value.text)));
    json_response(Run { summary, output: Value::Null, blobs: Vec::new(), error })
}

fn time(at: Micros) -> humantime::Rfc3339Timestamp {
    humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_micros(at))
}

/// Describes a run. It writes a `Run` by hand around the output, which is JSON already. Names and
/// ids need no escapes.
pub(super) fn run(run: &levada_home::Run, end: Option<&Arc<End>>) -> Response {
    let null = Bytes::from_static(b"null");
    let (output, blobs, error) = match end.map(|end| (end, &end.failure)) {
        None => (null, json!([]), json!(null)),
        Some((end, None)) => {
            let pointers = end.value.blobs.iter().map(|(pointer, _)| pointer.as_str());
            (end.text(), pointers.collect(), json!(null))
        }
        Some((end, Some(failure))) => (null, json!([]), json!(error(failure, &end.value.text))),
    };
    let (levada_home::Run { id, head, .. }, ended) = (run, end.map(|end| end.ended));
    let (workflow, version, created_at) = (&head.workflow, &head.version, time(head.created_at));
    let status = ended.map_or(run.status(), |ended| ended.status).name();
    let key = json!(head.key.as_ref().map(|key| &key.text));
    let parent = json!(head.parent.as_ref().map(|parent| parent.run.to_string()));
    let ended_at = json!(ended.map(|ended| time(ended.at).to_string()));
    let (redrives, duration) =
        (head.redrives, json!(ended.map(|ended| head.duration_at(ended.at).as_secs_f64())));
    let waiting_for = if end.is_some() { json!([]) } else { json!(waiting_for(run)) };
    let before = format!(
        "{{\"id\":\"{id}\",\"workflow\":\"{workflow}\",\"version\":\"{version}\",\"key\":{key},\
         \"parent\":{parent},\"status\":\"{status}\",\"output\":"
    );
    let after = format!(
        ",\"blobs\":{blobs},\"error\":{error},\"created_at\":\"{created_at}\",\"ended_at\":{ended_at},\
         \"redrives\":{redrives},\"duration_seconds\":{duration},\"waiting_for\":{waiting_for}}}"
    );
    let pieces = [before.into(), output, after.into()];
    let length: usize = pieces.iter().map(Bytes::len).sum();
    // All who ask for a large output share its one copy.
    let body = match length {
        ..=INLINE_BYTES => Body::from(pieces.concat()),
        _ => Body::from_stream(futures_util::stream::iter(pieces.map(Ok::<_, Infallible>))),
    };
    ([(header::CONTENT_LENGTH, length)], json_body(body)).into_response()
}

pub(super) fn json_body(body: impl Into<Body>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

pub(super) fn error(failure: &Failure, data: &str) -> RunError {
    RunError {
        kind: failure.kind.name(),
        r#type: failure.types.first().cloned(),
        message: failure.message.clone(),
        data: serde_json::from_str(data).unwrap_or_default(),
        step: failure.step.clone(),
        items: failure.items.to_vec(),
        attempts: failure.attempts,
        trace: failure.trace.clone(),
    }
}

/// Answers with one of the blobs of a run's output. They are not in the store, so reading cannot fail.
pub(super) fn bytes(blob: &Blob) -> Response {
    ([(header::CONTENT_TYPE, "application/octet-stream")], blob.contents().unwrap_or_default())
        .into_response()
}
