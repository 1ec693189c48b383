//! The list of runs, gathered from every node and the database.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::request::Parts;
use axum::response::Response;
use levada_api::{Caller, Problem, json_response};
use levada_home::{Filter, Micros, Status};
use levada_proto::RunId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::describe::RunSummary;
use super::nodes::{FromPeer, Gathered};
use super::paging::{not_a_cursor, page_size};
use super::problems::refused;
use super::state::Records;

const DEFAULT_PAGE: usize = 50;
const MAX_PAGE: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// Only the runs of this workflow.
    workflow: Option<String>,
    /// Only those in this state.
    #[schemars(with = "Option<String>")]
    status: Option<Status>,
    /// Only those with this idempotency key.
    key: Option<String>,
    /// Only the children of this run.
    parent: Option<String>,
    /// By default 50, and at most 1,000.
    limit: Option<usize>,
    /// The `next` of the page before.
    cursor: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(super) struct Runs {
    runs: Vec<RunSummary>,
    /// Null on the last page.
    next: Option<String>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
}

pub(super) async fn list(
    State(records): State<Arc<Records>>,
    query: Result<Query<Wanted>, QueryRejection>,
    caller: Caller,
    request: Parts,
) -> Result<Response, Problem> {
    let Wanted { workflow, status, key, parent, limit, cursor } = query?.0;
    let limit = page_size(limit, DEFAULT_PAGE, MAX_PAGE)?;
    let before = cursor.map(|text| read_cursor(&text).ok_or_else(not_a_cursor)).transpose()?;
    let parent = parent.map(|id| id.parse()).transpose();
    let parent = parent.map_err(|()| Problem::bad_request("`parent` must be a run's id"))?;
    // One run more than the limit is listed, to tell whether a page follows.
    let filter = Filter { workflow, within: caller.workflow.clone(), status, key, parent, before };
    let mut own = records.home.list(&filter, limit + 1).await;
    let is_from_peer = request.extensions.get::<FromPeer>().is_some();
    // A node that still uses its journal learns of the runs in the database from the others.
    let has_journals =
        || records.nodes.cluster.borrow().database.iter().any(|it| !it.journals.is_empty());
    if is_from_peer && has_journals() {
        own.extend(records.home.list_shared(&filter, limit + 1).await.map_err(refused)?);
    }
    let own = Runs { runs: own.iter().map(RunSummary::of).collect(), ..Runs::default() };
    if is_from_peer {
        return Ok(json_response(own));
    }
    let Gathered { answers, mut missing_nodes } =
        records.nodes.gather(async { own }, |node| records.nodes.ask(node, request.clone())).await;
    // A node that is down has no runs but those in the database.
    let cluster = records.nodes.cluster.borrow().clone();
    for member in cluster.members.iter().filter(|it| !it.up && cluster.has_moved_in(it.id)) {
        missing_nodes.retain(|name| *name != member.name);
    }
    // Of a run that is listed twice, the first entry stays. A home that was replaced may be behind.
    let shared = records.home.list_shared(&filter, limit + 1).await.map_err(refused)?;
    let in_memory = answers.into_iter().flat_map(|(_, page)| page.runs);
    let mut runs: Vec<_> = shared.iter().map(RunSummary::of).chain(in_memory).collect();
    runs.sort_by_cached_key(|run| Reverse(place_of(run)));
    runs.dedup_by(|one, other| one.id == other.id);
    let last = runs.get(limit).and(runs.get(limit - 1));
    let next = last.and_then(place_of).map(|(at, id)| format!("{at:x}.{id}"));
    runs.truncate(limit);
    Ok(json_response(Runs { runs, next, missing_nodes }))
}

fn place_of(run: &RunSummary) -> Option<(Micros, RunId)> {
    run.created_at.to_micros().zip(run.id.parse().ok())
}

fn read_cursor(text: &str) -> Option<(Micros, RunId)> {
    let (at, id) = text.split_once('.')?;
    Some((Micros::from_str_radix(at, 16).ok()?, id.parse().ok()?))
}
