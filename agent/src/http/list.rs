//! The list of runs, gathered from every node and the database.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Request};
use axum::response::Response;
use levada_api::{Caller, Problem, json_response, token_of};
use levada_home::{Filter, Micros};
use levada_proto::{NodeId, RunId};
use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::describe::RunSummary;
use super::filters::{Filters, query_with_filters};
use super::nodes::{FromPeer, Gathered};
use super::paging::{not_a_cursor, page_size};
use super::problems::refused;
use super::state::Records;

const DEFAULT_PAGE: usize = 50;
pub(super) const MAX_PAGE: usize = 1000;

/// A run's place in the list.
pub(super) type Place = (Micros, RunId);

query_with_filters!(Wanted {
    /// By default 50, and at most 1,000.
    limit: Option<usize>,
    /// The `next` of the page before.
    cursor: Option<String>,
});

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(super) struct Runs {
    pub runs: Vec<RunSummary>,
    /// Null on the last page.
    pub next: Option<String>,
    /// Those that did not answer.
    pub missing_nodes: Vec<String>,
}

/// Lists runs for one request, whose `headers` carry its token to the other nodes.
pub(super) struct Lister<'a> {
    pub records: &'a Records,
    pub caller: &'a Caller,
    pub headers: &'a HeaderMap,
}

pub(super) async fn list(
    State(records): State<Arc<Records>>,
    query: Result<Query<Wanted>, QueryRejection>,
    caller: Caller,
    request: Parts,
) -> Result<Response, Problem> {
    let wanted = query?.0;
    let (filters, limit) = (wanted.filters()?, page_size(wanted.limit, DEFAULT_PAGE, MAX_PAGE)?);
    let cursor =
        wanted.cursor.map(|text| read_cursor(&text).ok_or_else(not_a_cursor)).transpose()?;
    let lister = Lister { records: &records, caller: &caller, headers: &request.headers };
    Ok(json_response(match request.extensions.get::<FromPeer>() {
        Some(_) => lister.part_for_peer(&filters, cursor, limit).await?,
        None => lister.page(&filters, cursor, limit).await?,
    }))
}

impl Lister<'_> {
    /// Lists the newest runs in the cluster that are older than the cursor.
    pub async fn page(
        &self,
        filters: &Filters,
        cursor: Option<Place>,
        limit: usize,
    ) -> Result<Runs, Problem> {
        let (Records { home, nodes, .. }, filter) = (self.records, self.filter(filters, cursor));
        // One run more than the limit is listed, to tell whether a page follows.
        let own = summarize(&home.list(&filter, limit + 1).await);
        let request = self.request_for_peers(&filter, limit)?;
        let Gathered { answers, mut missing_nodes } =
            nodes.gather(async { own }, |node| nodes.ask(node, request.clone())).await;
        // A node that is down has no runs but those in the database.
        let cluster = nodes.cluster.borrow().clone();
        for member in cluster.members.iter().filter(|it| !it.up && cluster.has_moved_in(it.id)) {
            missing_nodes.retain(|name| *name != member.name);
        }
        let shared = home.list_shared(&filter, limit + 1).await.map_err(refused)?;
        let in_memory = answers.into_iter().flat_map(|(_, page)| page.runs);
        let mut runs: Vec<_> = shared.iter().map(RunSummary::of).chain(in_memory).collect();
        runs.sort_by_cached_key(|run| Reverse(place_of(run)));
        // Of a run that is listed twice, only the home's entry says what it waits for. The
        // database's, which comes first, stays if they disagree, as a replaced home may be behind.
        runs.dedup_by(|later, first| {
            let is_same_run = later.id == first.id;
            if is_same_run && later.status == first.status && later.redrives == first.redrives {
                std::mem::swap(later, first);
            }
            is_same_run
        });
        runs.truncate(runs.partition_point(|run| run.created_at.to_micros() >= filters.since));
        let last = runs.get(limit).and(runs.get(limit - 1));
        let next = last.and_then(place_of).map(write_cursor);
        runs.truncate(limit);
        Ok(Runs { runs, next, missing_nodes })
    }

    async fn part_for_peer(
        &self,
        filters: &Filters,
        cursor: Option<Place>,
        limit: usize,
    ) -> Result<Runs, Problem> {
        let (Records { home, nodes, .. }, filter) = (self.records, self.filter(filters, cursor));
        let mut own = home.list(&filter, limit + 1).await;
        // A node that still uses its journal learns of the runs in the database from the others.
        if nodes.cluster.borrow().awaits_journals() {
            own.extend(home.list_shared(&filter, limit + 1).await.map_err(refused)?);
        }
        Ok(summarize(&own))
    }

    fn filter(&self, filters: &Filters, cursor: Option<Place>) -> Filter {
        const LEAST_ID: RunId = RunId { home: NodeId(0), boot: 0, serial: 0, nonce: 0 };
        let Filters { workflow, status, key, parent, until, .. } = filters.clone();
        let before = until.map(|at| (at, LEAST_ID)).into_iter().chain(cursor).min();
        Filter { workflow, within: self.caller.workflow.clone(), status, key, parent, before }
    }

    /// Makes the request for the other nodes' parts. It has no relative time, so all agree on where
    /// the page begins.
    fn request_for_peers(&self, filter: &Filter, limit: usize) -> Result<Parts, Problem> {
        let pairs = [
            ("workflow", filter.workflow.clone()),
            ("status", filter.status.map(|status| status.name().to_owned())),
            ("key", filter.key.clone()),
            ("parent", filter.parent.map(|id| id.to_string())),
            ("cursor", filter.before.map(write_cursor)),
            ("limit", Some(limit.to_string())),
        ];
        let given = pairs.into_iter().filter_map(|(name, text)| Some((name, text?)));
        let url = Url::parse_with_params("http://peer/", given).expect("it is a valid URL");
        let request =
            Request::get(format!("/v1/runs?{}", url.query().unwrap_or_default())).body(());
        let (mut request, ()) =
            request.map_err(|_| Problem::bad_request("the filters are too long"))?.into_parts();
        request.headers = token_of(self.headers);
        Ok(request)
    }
}

fn summarize(runs: &[levada_home::Run]) -> Runs {
    Runs { runs: runs.iter().map(RunSummary::of).collect(), ..Runs::default() }
}

pub(super) fn place_of(run: &RunSummary) -> Option<Place> {
    run.created_at.to_micros().zip(run.id.parse().ok())
}

fn write_cursor((at, id): Place) -> String {
    format!("{at:x}.{id}")
}

fn read_cursor(text: &str) -> Option<Place> {
    let (at, id) = text.split_once('.')?;
    Some((Micros::from_str_radix(at, 16).ok()?, id.parse().ok()?))
}
