//! How each node is doing now.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use levada_api::json_response;
use levada_proto::NodeId;
use levada_steplog::Micros;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Api;
use super::gather::Gathered;
use crate::recorder::wall_clock;
use crate::store::Tier;

#[derive(Serialize, JsonSchema)]
pub(super) struct Usage {
    nodes: Vec<NodeUsage>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct NodeUsage {
    name: String,
    #[serde(flatten)]
    load: Load,
    /// How far its clock is ahead of that of the node that was asked.
    clock_offset_seconds: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(super) struct Load {
    /// Of Levada.
    version: String,
    instances: u32,
    /// Queued or running.
    calls: u64,
    /// The `memory` of all its instances.
    asked_bytes: u64,
    /// What they hold.
    used_bytes: u64,
    /// Taken from their limits, for the store.
    reclaimed_bytes: u64,
    /// Live values in the store's memory.
    store_bytes: u64,
    store_quota_bytes: u64,
    /// Nodes that are up, but to which it has no connection.
    unreachable: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Told {
    load: Load,
    /// When the question came, and when the answer left.
    times: [Micros; 2],
}

pub(super) async fn list(State(api): State<Arc<Api>>) -> Response {
    let own = async { (measure(&api).await, 0.0) };
    let Gathered { answers, missing_nodes } = api.gather(own, |node| ask(&api, node)).await;
    let nodes = answers.into_iter().map(|(member, (load, clock_offset_seconds))| NodeUsage {
        name: member.name,
        load,
        clock_offset_seconds,
    });
    json_response(Usage { nodes: nodes.collect(), missing_nodes })
}

async fn ask(api: &Api, node: NodeId) -> Option<(Load, f64)> {
    let asked_at = wall_clock();
    let Told { load, times: [came_at, left_at] } = api.ask_for(node, "/peer/usage".into()).await?;
    // As NTP does it.
    let offset = ((came_at + left_at) as f64 - (asked_at + wall_clock()) as f64) / 2.0;
    Some((load, offset.round() / 1e6))
}

pub(super) async fn tell_peer(State(api): State<Arc<Api>>) -> Response {
    let (came_at, load) = (wall_clock(), measure(&api).await);
    json_response(Told { load, times: [came_at, wall_clock()] })
}

/// Also brings the gauges up to date that nothing else sets.
pub(super) async fn measure(api: &Api) -> Load {
    let (instances, used_bytes) = tokio::join!(api.scheduler.measure(), api.warden.used_bytes());
    let (cluster, metrics) = (api.cluster.borrow().clone(), &api.metrics);
    let peers = cluster.members.iter().filter(|member| member.up && member.id != api.node);
    let unreachable: Vec<_> = peers
        .filter(|peer| !api.peers.is_connected(peer.id))
        .map(|peer| peer.name.clone())
        .collect();
    metrics.journal_full.set(api.home.disk_trouble().is_some().into());
    metrics.used_bytes.set(used_bytes as i64);
    metrics.peers_unreachable.set(unreachable.len() as i64);
    Load {
        version: env!("CARGO_PKG_VERSION").into(),
        instances,
        calls: metrics.active_calls.get() as u64,
        asked_bytes: metrics.asked_bytes.get() as u64,
        used_bytes,
        reclaimed_bytes: metrics.reclaimed_bytes.get() as u64,
        store_bytes: metrics.store_bytes[Tier::Memory as usize].get() as u64,
        store_quota_bytes: metrics.store_quota_bytes.get() as u64,
        unreachable,
    }
}
