//! The bytes of a run's output.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use levada_api::{Caller, Problem, Segments};

use super::sources::Sources;
use crate::http::describe;
use crate::http::runs::{Wait, wait_for};

pub(super) async fn blob(
    State(sources): State<Arc<Sources>>,
    path: Segments<(String, String)>,
    caller: Caller,
) -> Result<Response, Problem> {
    let (id, blob) = path?.0;
    let run = sources.find(&id, &caller).await?;
    let (_, end) = wait_for(&sources.starter.runs, run, Wait::No).await?;
    let found = end
        .as_ref()
        // A failed run's value is its error's data, which may hold a secret.
        .filter(|end| end.failure.is_none())
        .zip(blob.parse().ok())
        .and_then(|(end, index): (_, usize)| end.value.blobs.get(index));
    let (_, bytes) =
        found.ok_or_else(|| Problem::not_found(format!("run {id} has no blob `{blob}`")))?;
    Ok(describe::bytes(bytes))
}
