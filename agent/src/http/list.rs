//! The list of runs, gathered from every node.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::{Body, to_bytes};
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::request::Parts;
use axum::response::Response;
use levada_api::{Problem, json_response};
use levada_home::{Filter, Micros, Status};
use levada_proto::{NodeId, RunId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::forward::FromPeer;
use super::{Api, describe};

const DEFAULT_PAGE: usize = 50;
const MAX_PAGE: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    workflow: Option<String>,
    status: Option<Status>,
    key: Option<String>,
    limit: Option<usize>,
    cursor: Option<String>,
}

#[derive(Deserialize)]
struct Page {
    runs: Vec<Value>,
}

pub(super) async fn list(
    State(api): State<Arc<Api>>,
    query: Result<Query<Wanted>, QueryRejection>,
    request: Parts,
) -> Result<Response, Problem> {
    let Wanted { workflow, status, key, limit, cursor } = query?.0;
    let limit = Some(limit.unwrap_or(DEFAULT_PAGE)).filter(|limit| (1..=MAX_PAGE).contains(limit));
    let limit = limit
        .ok_or_else(|| Problem::bad_request(format!("`limit` must be from 1 to {MAX_PAGE}")))?;
    let not_a_cursor = || Problem::bad_request("`cursor` must be the `next` of an earlier page");
    let before = cursor.map(|text| read_cursor(&text).ok_or_else(not_a_cursor)).transpose()?;
    // One more tells whether a page follows.
    let own = api.home.list(&Filter { workflow, status, key, before }, limit + 1);
    let mut runs: Vec<Value> = own.iter().map(describe::summary).collect();
    if request.extensions.get::<FromPeer>().is_some() {
        return Ok(json_response(json!({"runs": runs})));
    }
    let cluster = api.cluster.borrow().clone();
    let others: Vec<_> = cluster.members.iter().filter(|member| member.id != api.node).collect();
    let asked = others
        .iter()
        .map(|member| tokio::time::timeout(PATIENCE, ask(&api, member.id, request.clone())));
    let mut missing = Vec::new();
    for (page, member) in futures_util::future::join_all(asked).await.into_iter().zip(&others) {
        match page {
            Ok(Some(page)) => runs.extend(page.runs),
            _ => missing.push(&member.name),
        }
    }
    runs.sort_by_cached_key(|run| Reverse(place_of(run)));
    let next = runs
        .get(limit)
        .and(runs.get(limit - 1))
        .and_then(place_of)
        .map(|(at, id)| format!("{at:x}.{id}"));
    runs.truncate(limit);
    Ok(json_response(json!({"runs": runs, "next": next, "missing_nodes": missing})))
}

async fn ask(api: &Api, node: NodeId, request: Parts) -> Option<Page> {
    let response = api.peers.ask(node, Request::from_parts(request, Body::empty())).await.ok()?;
    serde_json::from_slice(&to_bytes(response.into_body(), usize::MAX).await.ok()?).ok()
}

fn place_of(run: &Value) -> Option<(Micros, RunId)> {
    let created = humantime::parse_rfc3339(run["created_at"].as_str()?)
        .ok()?
        .duration_since(UNIX_EPOCH)
        .ok()?;
    Some((created.as_micros() as Micros, run["id"].as_str()?.parse().ok()?))
}

fn read_cursor(text: &str) -> Option<(Micros, RunId)> {
    let (at, id) = text.split_once('.')?;
    Some((Micros::from_str_radix(at, 16).ok()?, id.parse().ok()?))
}
