//! Starts a new run with the input of an old one, which never leaves the cluster.
//!
//! The start is a request like any other, but brings its input as a value. If it is passed on, such
//! as to the workflow's coordinator, its path and body take that value there.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::{TryStreamExt, stream};
use levada_api::{Caller, Problem, Segments, join_chunks};
use levada_proto::limits::INLINE_BYTES;
use levada_proto::{Blob, Value};
use levada_steplog::Snapshot;
use levada_store::BufferPool;
use levada_system::blocking;

use super::shown::unreadable;
use super::sources::Sources;
use crate::http::runs::{Wait, WaitQuery};
use crate::http::starting;
use crate::http::state::RunStarter;

pub(super) async fn start(
    State(sources): State<Arc<Sources>>,
    id: Segments<String>,
    caller: Caller,
    query: WaitQuery,
    Parts { uri, headers, .. }: Parts,
) -> Result<Response, Problem> {
    let (run, query) = (sources.find(&id?.0, &caller).await?, query?);
    Wait::parse(query.wait.as_deref())?;
    let workflow = run.head.workflow.to_string();
    let input = {
        let _permit = sources.permits.acquire().await;
        into_store(&sources.starter, &workflow, sources.input(&run).await?).await?
    };
    let path = format!("/peer/rerun/{workflow}?{}", uri.query().unwrap_or_default());
    let mut request = Request::post(path).extension(caller);
    for name in ["idempotency-key", "traceparent"] {
        request = headers.get_all(name).iter().fold(request, |it, text| it.header(name, text));
    }
    if let Some(seconds) = run.head.scheduled_at {
        request = request.header(starting::SCHEDULED_AT, seconds);
    }
    let request = request.body(()).map_err(|error| Problem::bad_request(error.to_string()))?;
    let (starter, request) =
        (State(sources.starter.clone()), carrying(request.into_parts().0, input));
    starting::create(starter, Ok(Path(workflow)), Ok(query), request).await
}

/// Goes on with a rerun that another node has passed on.
pub(super) async fn take_over(
    State(starter): State<Arc<RunStarter>>,
    workflow: Segments<String>,
    query: WaitQuery,
    request: Request,
) -> Result<Response, Problem> {
    let (workflow, (parts, body)) = (workflow?, request.into_parts());
    let chunks = body.into_data_stream().try_collect().await;
    let bytes = join_chunks(chunks.map_err(|error| unreadable("the input", error))?).await;
    let input = blocking(move || Snapshot::decode(&bytes)?.to_value().ok()).await;
    let input = input.ok_or_else(|| unreadable("the input", "it has arrived damaged"))?;
    let input = into_store(&starter, &workflow, input).await?;
    starting::create(State(starter), Ok(workflow), query, carrying(parts, input)).await
}

/// Makes a request with this input. Its body is encoded only if it is sent.
fn carrying(mut parts: Parts, input: Value) -> Request {
    parts.extensions.insert(input.clone());
    let encode = move || Snapshot::of(&input).map(|snapshot| snapshot.encode());
    Request::from_parts(parts, Body::from_stream(stream::once(blocking(encode))))
}

/// Moves an input's large bytes from the heap to the store, where those of an upload would be.
async fn into_store(starter: &RunStarter, workflow: &str, input: Value) -> Result<Value, Problem> {
    let is_large = input.weight().blob_bytes > INLINE_BYTES as u64;
    let Some(active) = starter.admission.active(workflow).ok().filter(|_| is_large) else {
        return Ok(input);
    };
    let mut parts = blocking(move || input.to_parts()).await;
    for part in &mut parts {
        tokio::task::coop::consume_budget().await;
        adopt(&active.version.loaded.buffers, &mut part.blob).await?;
    }
    blocking(move || Value::from_parts(parts)).await.map_err(|error| unreadable("the input", error))
}

async fn adopt(buffers: &BufferPool, blob: &mut Blob) -> Result<(), Problem> {
    if let Blob::Heap(bytes) = blob
        && bytes.len() > INLINE_BYTES
    {
        let no_room = |why| Problem::new(StatusCode::INSUFFICIENT_STORAGE, why);
        *blob = buffers.adopt(bytes.clone()).await.map_err(no_room)?;
    }
    Ok(())
}
