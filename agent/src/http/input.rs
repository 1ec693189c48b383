//! Reads a request's body as a run's input.

use std::collections::BTreeMap;
use std::future::ready;
use std::mem::take;
use std::pin::pin;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{StatusCode, header};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use levada_api::{Problem, WholeBody, body_chunks, declared_length, join_chunks};
use levada_proto::limits::{INPUT_BYTES, INPUT_FILES, INPUT_JSON_BYTES, input_too_large};
use levada_proto::value::{Entries, ValueError, Weight};
use levada_proto::{Blob, Value};
use levada_store::BufferPool;
use levada_system::blocking_if_large;

use super::budget::{Charge, InputBudget, SMALL_BYTES};

/// The memory that a parsed value takes, roughly, as a multiple of its text's length.
const PARSED_FACTOR: u64 = 8;
/// The least that is written to the disk at once.
const WRITE_BYTES: u64 = 256 << 10;

/// Where an input's bytes go.
#[derive(Clone, Copy)]
struct Destination<'a> {
    buffers: Option<&'a BufferPool>,
    /// The size past which they go to the disk as they arrive.
    threshold: u64,
}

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
    let Weight { text_bytes, blob_bytes, .. } = input.weight();
    charge.set(text_bytes * PARSED_FACTOR + if buffers.is_some() { 0 } else { blob_bytes });
    Ok((input, charge))
}

async fn read_charged(
    mut request: Request,
    buffers: Option<&BufferPool>,
    charge: &Arc<Charge>,
) -> Result<Value, Problem> {
    // A rerun brings its input as a value.
    if let Some(input) = request.extensions_mut().remove::<Value>() {
        let has_room = charge.add(input.weight().text_bytes * PARSED_FACTOR);
        return has_room.then_some(input).ok_or_else(crowded);
    }
    let headers = request.headers();
    let text_of = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let media_type = text_of(header::CONTENT_TYPE).and_then(|text| text.split(';').next());
    let is =
        |wanted: &str| media_type.is_some_and(|given| given.trim().eq_ignore_ascii_case(wanted));
    let (raw, form) = (is("application/octet-stream"), is("multipart/form-data"));
    let limit = if raw || form { INPUT_BYTES } else { INPUT_JSON_BYTES };
    let declared = declared_length(headers);
    let threshold = charge.upload_threshold();
    let length = declared.unwrap_or(threshold + 1).min(limit as u64);
    let is_large = (raw || form) && length > threshold;
    let has_disk = is_large && buffers.is_some_and(|it| it.has_room_on_disk(length as usize));
    let threshold = if has_disk { threshold } else { u64::MAX };
    let destination = Destination { buffers, threshold };
    match declared {
        Some(length) if length > limit as u64 => return Err(too_large()),
        Some(length) if !has_disk && !charge.expect(length) => return Err(crowded()),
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
        return read_form(Multipart::from_request(request, &()).await?, destination, charge).await;
    }
    if raw {
        return store(body_chunks(request), declared.unwrap_or(0), destination, charge).await;
    }
    parse(WholeBody::from_request(request, &()).await?.0, charge).await
}

/// Reads bytes into the store. Many go to the disk as they arrive, so that neither their size nor a
/// slow client costs memory. `expected_bytes` is their length, if that is known.
async fn store(
    chunks: impl Stream<Item = Result<Bytes, Problem>>,
    expected_bytes: u64,
    Destination { buffers, threshold }: Destination<'_>,
    charge: &Charge,
) -> Result<Value, Problem> {
    let no_room = |why| Problem::new(StatusCode::INSUFFICIENT_STORAGE, why);
    let (mut chunks, mut held, mut held_bytes) = (pin!(chunks), Vec::new(), 0);
    let mut upload = None;
    while let Some(chunk) = chunks.try_next().await? {
        held_bytes += chunk.len() as u64;
        held.push(chunk);
        if held_bytes < WRITE_BYTES {
            continue;
        } else if upload.is_none() && held_bytes.max(expected_bytes) > threshold {
            upload = buffers.and_then(|buffers| buffers.upload().ok());
        }
        if let Some(upload) = &mut upload {
            upload.write(join_chunks(take(&mut held)).await).await.map_err(no_room)?;
            charge.refund(take(&mut held_bytes));
        }
    }
    let bytes = join_chunks(held).await;
    let blob = match (upload, buffers) {
        (Some(mut upload), _) => upload.write(bytes).await.and_then(|()| upload.finish()),
        (None, Some(buffers)) => buffers.adopt(bytes).await,
        (None, None) => return Ok(Value::Bytes(Blob::Heap(bytes))),
    };
    charge.refund(held_bytes);
    blob.map(Value::Bytes).map_err(no_room)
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
    destination: Destination<'_>,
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
        if name == "input" && json.is_none() {
            json = Some(parse(join_chunks(part.try_collect().await?).await, charge).await?);
            continue;
        }
        let data = store(part.err_into(), 0, destination, charge).await?;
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
