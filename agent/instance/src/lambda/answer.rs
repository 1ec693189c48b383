//! Reads what a Lambda runtime posts at the end of a call: a response, or an error.

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, TRAILER};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Buf;
use http_body_util::{BodyExt, Limited};
use levada_proto::limits::INPUT_JSON_BYTES;
use levada_proto::{Failure, FailureKind};
use levada_system::blocking_if_large;
use serde_json::Value;

const ERROR_TYPE: &str = "lambda-runtime-function-error-type";
const ERROR_BODY: &str = "lambda-runtime-function-error-body";
const MAX_TRACE_BYTES: usize = 16 << 10;
/// The most of an error's body that is parsed.
const MAX_ERROR_BYTES: usize = 1 << 20;

/// The start of the error trailers that AWS's Rust runtime announces, but then writes into the
/// body.
const TRAILERS_IN_BODY: &[u8] = b"Lambda-Runtime-Function-Error-Type: Runtime.StreamError\r\n\
    Lambda-Runtime-Function-Error-Body: ";

pub(crate) struct Payload {
    pub body: Bytes,
    /// True if its `Content-Type` says that it is JSON.
    pub claims_json: bool,
}

/// Collects a response. One that is streamed may report in its trailers that it failed midway.
pub(crate) async fn response(headers: &HeaderMap, body: Body) -> Result<Payload, Box<Failure>> {
    let collected = Limited::new(body, INPUT_JSON_BYTES).collect().await.map_err(|error| {
        let most = INPUT_JSON_BYTES >> 20;
        let message = format!("its response, of at most {most} MiB, cannot be read: {error}");
        Failure::new(FailureKind::Exception, message)
    })?;
    if let Some(trailers) = collected.trailers()
        && let (class, encoded) = (text(trailers, ERROR_TYPE), text(trailers, ERROR_BODY))
        && (class.is_some() || encoded.is_some())
    {
        return Err(failed_midway(class, encoded.unwrap_or_default().as_bytes()));
    }
    let mut chunks = collected.aggregate();
    let length = chunks.remaining();
    let body = blocking_if_large(length as u64, move || chunks.copy_to_bytes(length)).await;
    if headers.contains_key(TRAILER) {
        let whole = body.clone();
        blocking_if_large(body.len() as u64, move || check_for_trailers(&whole)).await?;
    }
    Ok(Payload { body, claims_json: text(headers, CONTENT_TYPE.as_str()).is_some_and(is_json) })
}

/// Collects the report of a failed call, or of a failed start.
pub(crate) async fn error(headers: &HeaderMap, body: Body) -> Box<Failure> {
    let body = axum::body::to_bytes(body, INPUT_JSON_BYTES).await.unwrap_or_default();
    failure(text(headers, ERROR_TYPE), &body)
}

fn check_for_trailers(body: &[u8]) -> Result<(), Box<Failure>> {
    let Some(start) = memchr::memmem::find(body, TRAILERS_IN_BODY) else { return Ok(()) };
    let encoded = body[start + TRAILERS_IN_BODY.len()..].split(|byte| *byte == b'\r').next();
    Err(failed_midway(Some("Runtime.StreamError"), encoded.unwrap_or_default()))
}

fn failed_midway(class: Option<&str>, encoded: &[u8]) -> Box<Failure> {
    match BASE64_STANDARD.decode(encoded).as_deref().unwrap_or(encoded) {
        [] => failure(class, b"its response reported an error midway"),
        report => failure(class, report),
    }
}

/// Makes a failure from `report`, which is Lambda's JSON for an error, or else the message itself.
fn failure(class: Option<&str>, report: &[u8]) -> Box<Failure> {
    let report = &report[..report.len().min(MAX_ERROR_BYTES)];
    let said: Value = serde_json::from_slice(report).unwrap_or_default();
    let message =
        said["errorMessage"].as_str().map_or_else(|| String::from_utf8_lossy(report), Into::into);
    // Node's runtime says `trace`.
    let frames = said["stackTrace"].as_array().or(said["trace"].as_array()).into_iter().flatten();
    let mut trace: String = frames
        .map(|frame| format!("{}\n", frame.as_str().unwrap_or(&frame.to_string()).trim_end()))
        .collect();
    let cut = trace.drain(trace.floor_char_boundary(MAX_TRACE_BYTES)..).count();
    if cut > 0 {
        // By this mark, the mask finds a secret that crosses the cut.
        trace += &format!(" [{cut} characters cut]");
    }
    Box::new(Failure {
        types: said["errorType"].as_str().or(class).map(str::to_owned).into_iter().collect(),
        trace: Some(trace).filter(|trace| !trace.is_empty()),
        ..*Failure::new(FailureKind::Exception, message)
    })
}

/// Returns a header's or a trailer's value, unless it is empty.
fn text<'a>(fields: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(fields.get(name)?.as_bytes()).ok().filter(|text| !text.is_empty())
}

fn is_json(content_type: &str) -> bool {
    let essence = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    essence == "application/json" || essence.ends_with("+json")
}
