//! The values of one run, at its home: its input, its output's bytes, and what each step was given
//! and gave.

mod attempts;
mod found;
mod input;
mod output;
mod recent;
mod rerun;
mod shown;
mod sources;
mod step;
mod whole;

use std::sync::Arc;

use axum::Router;
use axum::body::{HttpBody, to_bytes};
use axum::extract::State;
use axum::middleware::map_response_with_state;
use axum::response::Response;
use axum::routing::{get, post};
use levada_api::{Content, Operation, Routes};
use levada_system::LARGE_BYTES;

use super::describe::Run;
use super::runs::Waiting;
use super::state::{Records, RunStarter};
use sources::Sources;

const KEY: (&str, &str) =
    ("Idempotency-Key", "A repeat with the same key has no effect of its own.");
const TRACE: (&str, &str) = ("traceparent", "The span under which the run is traced.");

#[rustfmt::skip]
pub(super) fn routes(starter: &Arc<RunStarter>, records: &Arc<Records>) -> Routes {
    Routes::default()
        .add(input::show, Operation::get("/v1/runs/{id}/input", "getInput", "A run's input, with secrets masked")
            .query::<input::Wanted>().gives::<serde_json::Value>().answers(200, Content::BYTES))
        .add(input::blob, Operation::get("/v1/runs/{id}/input/blobs/{blob}", "getInputBlob", "Bytes of a run's input")
            .answers(200, Content::BYTES))
        .add(rerun::start, Operation::post("/v1/runs/{id}/rerun", "rerun", "Start a new run with the same input")
            .header(KEY).header(TRACE).query::<Waiting>()
            .answers(200, Content::json::<Run>()).answers(202, Content::json::<Run>()))
        .add(step::show, Operation::get("/v1/runs/{id}/steps/{step}", "getStep", "Each attempt at one step, with its arguments, result and trace")
            .query::<step::Wanted>().gives::<step::StepValues>())
        .add(whole::show, Operation::get("/v1/runs/{id}/values/{value}", "getValue", "The whole of a step's arguments or result")
            .gives::<shown::ShownValue>())
        .add(whole::blob, Operation::get("/v1/runs/{id}/values/{value}/blobs/{blob}", "getValueBlob", "Bytes of a step's arguments or result")
            .answers(200, Content::BYTES))
        .map(|router| router.route_layer(map_response_with_state(records.clone(), off_the_heap)))
        .add(output::blob, Operation::get("/v1/runs/{id}/blobs/{blob}", "getBlob", "Bytes of a run's output")
            .answers(200, Content::BYTES))
        .map(|router| router.with_state(Sources::new(starter, records)))
}

/// Lets a large answer lie in a file while it is sent, since each client has its own masked copy.
async fn off_the_heap(State(records): State<Arc<Records>>, response: Response) -> Response {
    if response.body().size_hint().exact().is_none_or(|length| length <= LARGE_BYTES) {
        return response;
    }
    let (parts, body) = response.into_parts();
    let bytes = to_bytes(body, usize::MAX).await.expect("it is in memory");
    Response::from_parts(parts, records.home.keep_bytes(bytes).await.into())
}

/// Returns the routes that only peers reach.
pub(super) fn peer_routes(starter: &Arc<RunStarter>, records: &Arc<Records>) -> Router {
    Router::new()
        .route("/peer/attempts/{run}/{search}", get(attempts::tell_peer))
        .route("/peer/arguments/{run}/{segment}/{offset}", get(attempts::give_arguments))
        .with_state(records.clone())
        .route("/peer/rerun/{workflow}", post(rerun::take_over).with_state(starter.clone()))
}
