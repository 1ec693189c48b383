//! Passes a request about a run on to the node that can answer it.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use levada_api::Problem;
use levada_home::database::Lookup;
use levada_proto::{NodeId, RunId};

use super::nodes::{FromPeer, Nodes, to_agent};
use super::problems::unknown_run;
use crate::home::Home;

const ROLE: &str = "is this run's home";

pub(super) async fn to_home(
    State((nodes, home)): State<(Arc<Nodes>, Arc<Home>)>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let run = request.uri().path().split('/').nth(3).and_then(|id| id.parse::<RunId>().ok());
    let is_from_peer = request.extensions().get::<FromPeer>().is_some();
    let Some(run) = run.filter(|run| home.find(*run).is_none_or(|here| here.is_in_doubt())) else {
        return Ok(next.run(request).await);
    };
    if home.database().is_some() {
        if is_from_peer {
            return Ok(next.run(request).await);
        }
        match home.look_up(Lookup::Id(run)).await {
            Ok(Some(found)) if !found.head.is_key_only => {
                let other = found.other_home().flatten().filter(|node| *node != nodes.own);
                return at_home_or_here(&nodes, other, request, next).await;
            }
            Err(_) if !nodes.peers.is_connected(run.home) => return Ok(next.run(request).await),
            // It is not durable, not on record yet, or still in a journal.
            _ => {}
        }
    } else if let Some(moved) = moved_in_peer(&nodes, run).filter(|_| !is_from_peer) {
        return to_agent(&nodes, moved, request, "has the database").await;
    }
    if run.home == nodes.own {
        Ok(next.run(request).await)
    } else if nodes.cluster.borrow().member(run.home).is_some() {
        to_agent(&nodes, run.home, request, ROLE).await
    } else if nodes.controller.is_connected() {
        Err(unknown_run(&run.to_string()))
    } else {
        Err(Problem::unavailable("this node knows no such home, but it may be out of date"))
    }
}

/// Passes the request to the run's home, if it has one. Any node can show a run and wait for it, so
/// a `GET` is answered here if that home is lost.
async fn at_home_or_here(
    nodes: &Nodes,
    home: Option<NodeId>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let Some(home) = home else { return Ok(next.run(request).await) };
    if request.method() != Method::GET {
        return to_agent(nodes, home, request, "is this run's home until another takes over").await;
    }
    let (parts, _) = request.into_parts();
    match nodes.peers.ask(home, Request::from_parts(parts.clone(), Body::empty())).await {
        Ok(answer) if !answer.status().is_server_error() => Ok(answer),
        _ => Ok(next.run(Request::from_parts(parts, Body::empty())).await),
    }
}

/// Returns a node that uses the database, if the run may be there and this node does not yet.
fn moved_in_peer(nodes: &Nodes, run: RunId) -> Option<NodeId> {
    let cluster = nodes.cluster.borrow();
    let mut members = [run.home].into_iter().chain(cluster.members.iter().map(|member| member.id));
    let is_usable = |node: &NodeId| cluster.has_moved_in(*node) && nodes.peers.is_connected(*node);
    cluster.has_moved_in(run.home).then(|| members.find(is_usable))?
}
