//! A run as JSON.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use levada_home::{End, Micros, Run};
use levada_proto::limits::INLINE_BYTES;
use levada_proto::{Blob, Failure};
use serde_json::json;

pub(super) fn time(at: Micros) -> humantime::Rfc3339Timestamp {
    humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_micros(at))
}

/// Written by hand around the output, which is JSON already. Names and ids need no escapes.
pub(super) fn run(run: &Run, end: Option<&Arc<End>>) -> Response {
    let null = Bytes::from_static(b"null");
    let (output, blobs, error) = match end.map(|end| (end, &end.failure)) {
        None => (null, json!([]), json!(null)),
        Some((end, None)) => {
            let pointers = end.value.blobs.iter().map(|(pointer, _)| pointer.as_str());
            (end.text(), pointers.collect(), json!(null))
        }
        Some((end, Some(failure))) => (null, json!([]), error(failure, &end.value.text)),
    };
    let (Run { id, head, .. }, ended) = (run, end.map(|end| end.ended));
    let (workflow, version, created_at) = (&head.workflow, &head.version, time(head.created_at));
    let status = ended.map_or(run.status(), |ended| ended.status).name();
    let key = json!(head.key.as_ref().map(|key| &key.text));
    let parent = json!(head.parent.as_ref().map(|parent| parent.run.to_string()));
    let ended_at = json!(ended.map(|ended| time(ended.at).to_string()));
    let before = format!(
        "{{\"id\":\"{id}\",\"workflow\":\"{workflow}\",\"version\":\"{version}\",\"key\":{key},\
         \"parent\":{parent},\"status\":\"{status}\",\"output\":"
    );
    let after = format!(
        ",\"blobs\":{blobs},\"error\":{error},\"created_at\":\"{created_at}\",\"ended_at\":{ended_at}}}"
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

/// Without what would have to be read from the disk.
pub(super) fn summary(run: &Run) -> serde_json::Value {
    json!({
        "id": run.id.to_string(),
        "workflow": run.head.workflow,
        "version": run.head.version,
        "key": run.head.key.as_ref().map(|key| &key.text),
        "parent": run.head.parent.as_ref().map(|parent| parent.run.to_string()),
        "status": run.status(),
        "created_at": time(run.head.created_at).to_string(),
        "ended_at": run.head.ended.map(|ended| time(ended.at).to_string()),
    })
}

pub(super) fn error(failure: &Failure, data: &str) -> serde_json::Value {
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

/// An end's blobs are on the heap, so reading them cannot fail.
pub(super) fn bytes(blob: &Blob) -> Response {
    ([(header::CONTENT_TYPE, "application/octet-stream")], blob.contents().unwrap_or_default())
        .into_response()
}
