//! The values of one run, at its home.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use levada_api::{Caller, Content, Operation, Problem, Routes, Segments};

use super::describe;
use super::runs::{Wait, find, wait_for};
use super::state::{Records, RunStarter};

pub(super) fn routes(starter: &Arc<RunStarter>, _records: &Arc<Records>) -> Routes {
    let about_blob =
        Operation::get("/v1/runs/{id}/blobs/{blob}", "getBlob", "Bytes of a run's output");
    Routes::default()
        .add(blob, about_blob.answers(200, Content::BYTES))
        .map(|router| router.with_state(starter.runs.clone()))
}

/// Returns the routes that only peers reach.
#[allow(dead_code)]
pub(super) fn peer_routes(_starter: &Arc<RunStarter>, _records: &Arc<Records>) -> axum::Router {
    axum::Router::new()
}

async fn blob(
    State(runs): State<Arc<super::Runs>>,
    path: Segments<(String, String)>,
    caller: Caller,
) -> Result<Response, Problem> {
    let (id, blob) = path?.0;
    let (_, end) = wait_for(&runs, find(&runs.home, &id, &caller).await?, Wait::No).await?;
    let found = end
        .as_ref()
        .zip(blob.parse().ok())
        .and_then(|(end, index): (_, usize)| end.value.blobs.get(index));
    let (_, bytes) =
        found.ok_or_else(|| Problem::not_found(format!("run {id} has no blob `{blob}`")))?;
    Ok(describe::bytes(bytes))
}
