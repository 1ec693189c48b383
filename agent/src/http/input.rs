//! Reads a request's body as a run's input.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{StatusCode, header};
use bytes::Bytes;
use futures_util::TryStreamExt;
use levada_api::{Problem, WholeBody, declared_length, join_chunks};
use levada_proto::limits::{
    INLINE_BYTES, INPUT_BYTES, INPUT_FILES, INPUT_JSON_BYTES, input_too_large,
};
use levada_proto::value::{Entries, ValueError, Weight};
use levada_proto::{Blob, Value};
use levada_store::BufferPool;
use levada_system::blocking_if_large;

use super::budget::{Charge, InputBudget, SMALL_BYTES};

/// The memory that a parsed value takes, roughly, as a multiple of its text's length.
const PARSED_FACTOR: u64 = 8;

/// Reads an input, and charges it to the budget. Without `buffers`, large bytes stay on the heap.
pub(super) async fn read(
    request: Request,
    buffers: Option<&BufferPool>,
    budget: &Arc<InputBudget>,
) -> Result<(Value, Arc<Charge>), Problem> {
    let charge = Arc::new(budget.open());
    let input = match read_charged(request, buffers, &charge).await {
        _ if charge.was_refused() => return Err(crowded()),
        input => input?,
    };
    let Weight { text_bytes, blob_bytes, blobs, .. } = input.weight();
    let most_on_heap = buffers.map_or(u64::MAX, |_| u64::from(blobs) * INLINE_BYTES as u64);
    charge.set(text_bytes * PARSED_FACTOR + blob_bytes.min(most_on_heap));
    Ok((input, charge))
}

async fn read_charged(
    mut request: Request,
    buffers: Option<&BufferPool>,
    charge: &Arc<Charge>,
) -> Result<Value, Problem> {
    let headers = request.headers();
    let text_of = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let media_type = text_of(header::CONTENT_TYPE).and_then(|text| text.split(';').next());
    let is =
        |wanted: &str| media_type.is_some_and(|given| given.trim().eq_ignore_ascii_case(wanted));
    let (raw, form) = (is("application/octet-stream"), is("multipart/form-data"));
    let limit = if raw || form { INPUT_BYTES } else { INPUT_JSON_BYTES };
    match declared_length(headers) {
        Some(length) if length > limit as u64 => return Err(too_large()),
        Some(length) if !charge.expect(length) => return Err(crowded()),
        Some(length) if length <= SMALL_BYTES => _ = charge.add(length),
        _ => {
            let charge = charge.clone();
            let pay = move |chunk: Bytes| {
                let paid = charge.add(chunk.len() as u64).then_some(chunk);
                ready(paid.ok_or_else(|| axum::Error::new("no room")))
            };
            request = request.map(|body| Body::from_stream(body.into_data_stream().and_then(pay)));
        }
    }
    DefaultBodyLimit::max(limit).apply(&mut request);
    if form {
        return read_form(Multipart::from_request(request, &()).await?, buffers, charge).await;
    }
    let WholeBody(body) = WholeBody::from_request(request, &()).await?;
    if raw { stored(body, buffers).await } else { parse(body, charge).await }
}

async fn stored(bytes: Bytes, buffers: Option<&BufferPool>) -> Result<Value, Problem> {
    let Some(buffers) = buffers else { return Ok(Value::Bytes(Blob::Heap(bytes))) };
    buffers
        .adopt(bytes)
        .await
        .map(Value::Bytes)
        .map_err(|why| Problem::new(StatusCode::INSUFFICIENT_STORAGE, why))
}

fn too_large() -> Problem {
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, input_too_large())
}

fn crowded() -> Problem {
    Problem::new(StatusCode::TOO_MANY_REQUESTS, "the inputs of other runs fill this node's memory")
}

async fn parse(body: Bytes, charge: &Charge) -> Result<Value, Problem> {
    if body.len() > INPUT_JSON_BYTES {
        return Err(too_large());
    }
    let length = body.len() as u64;
    charge.add(length * PARSED_FACTOR).then_some(()).ok_or_else(crowded)?;
    let parse = move || match body.trim_ascii_end() {
        [] => Ok(Value::map(Entries::new())),
        text => Value::from_json(text),
    };
    blocking_if_large(length, parse).await.map_err(|error| {
        let hint = matches!(error, ValueError::Syntax(_))
            .then_some("; put text in double quotes, or send bytes as application/octet-stream");
        Problem::bad_request(format!("bad input: {error}{}", hint.unwrap_or_default()))
    })
}

/// Reads a multipart form. The part `input` is a JSON map. A part `NAME` sets `input.NAME` to its
/// bytes, and parts `NAME[]` set it to a list of `{name, data}`.
async fn read_form(
    mut form: Multipart,
    buffers: Option<&BufferPool>,
    charge: &Charge,
) -> Result<Value, Problem> {
    let mut json = None;
    let mut files = Vec::new();
    let mut folders: BTreeMap<String, Vec<(String, Value)>> = BTreeMap::new();
    let mut count = 0;
    while let Some(part) = form.next_field().await? {
        count += 1;
        if count > INPUT_FILES + 1 {
            return Err(too_large());
        }
        let name = part.name().ok_or(Problem::bad_request("a part has no name"))?.to_owned();
        let file_name = part.file_name().unwrap_or_default().to_owned();
        let bytes = join_chunks(part.try_collect().await?).await;
        if name == "input" && json.is_none() {
            json = Some(parse(bytes, charge).await?);
            continue;
        }
        let data = stored(bytes, buffers).await?;
        match name.strip_suffix("[]") {
            Some(folder) => folders.entry(folder.to_owned()).or_default().push((file_name, data)),
            None => files.push((name, data)),
        }
    }
    files.extend(folders.into_iter().map(|(name, files)| (name, listing(files))));
    let mut entries = match json {
        Some(json) if files.is_empty() => return Ok(json),
        Some(Value::Map(entries)) => {
            let bytes = entries.len() as u64 * PARSED_FACTOR;
            blocking_if_large(bytes, move || Entries::clone(&entries)).await
        }
        Some(other) => {
            let detail =
                format!("with files, the input must be a map, but it is {}", other.type_name());
            return Err(Problem::bad_request(detail));
        }
        None => Entries::new(),
    };
    for (name, data) in files {
        if entries.insert(name.as_str().into(), data).is_some() {
            let detail =
                format!("`{name}` is given twice; for a list of files, name each part `{name}[]`");
            return Err(Problem::bad_request(detail));
        }
    }
    Value::map(entries).within_limits().map_err(|error| Problem::bad_request(error.to_string()))
}

fn listing(mut files: Vec<(String, Value)>) -> Value {
    files.sort_by(|a, b| a.0.cmp(&b.0));
    let entry = |(name, data): (String, Value)| {
        Value::map(Entries::from_iter([
            ("name".into(), name.as_str().into()),
            ("data".into(), data),
        ]))
    };
    Value::list(files.into_iter().map(entry).collect())
}
