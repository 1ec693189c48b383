//! A run's input.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use levada_api::{Caller, Problem, Segments, json_response};
use levada_system::blocking;
use schemars::JsonSchema;
use serde::Deserialize;

use super::shown::INLINE_BYTES;
use super::sources::Sources;
use super::whole::Location;
use crate::http::describe;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// Give a `ShownValue`, which lists the input's bytes, in place of the bare input.
    #[serde(default)]
    describe: bool,
    /// With `describe`, give only a preview of an input that has over 1 MiB of JSON.
    #[serde(default)]
    preview: bool,
}

pub(super) async fn show(
    State(sources): State<Arc<Sources>>,
    id: Segments<String>,
    caller: Caller,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Problem> {
    let (run, wanted) = (sources.find(&id?.0, &caller).await?, query?.0);
    if wanted.preview && !wanted.describe {
        return Err(Problem::bad_request("`preview` needs `describe=true`"));
    }
    let (input, links) =
        (Location::Input.read(&sources, &run).await?, Location::Input.links(run.id));
    let most_bytes = if wanted.preview { INLINE_BYTES } else { usize::MAX };
    match &input.json.blobs[..] {
        _ if wanted.describe => {
            Ok(blocking(move || json_response(input.show(Some(links), most_bytes))).await)
        }
        [(pointer, _)] if pointer.is_empty() => input.blob("0").await,
        _ => Ok(blocking(move || describe::json_body(input.json.text.clone())).await),
    }
}

pub(super) async fn blob(
    State(sources): State<Arc<Sources>>,
    path: Segments<(String, String)>,
    caller: Caller,
) -> Result<Response, Problem> {
    let (id, blob) = path?.0;
    let run = sources.find(&id, &caller).await?;
    Location::Input.read(&sources, &run).await?.blob(&blob).await
}
