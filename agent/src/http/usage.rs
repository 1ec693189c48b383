//! How each node is doing now.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::response::Response;
use levada_api::shapes::Time;
use levada_api::{Caller, Problem, json_response, metrics_response};
use levada_proto::NodeId;
use levada_steplog::Micros;
use levada_store::Tier;
use levada_system::wall_clock;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::nodes::{self, Gathered};
use super::state::Monitoring;
use crate::version::Closed;

#[derive(Serialize, JsonSchema)]
pub(super) struct Usage {
    nodes: Vec<NodeUsage>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
    /// Whether the agent that was asked is connected to the controller. If it is not, the statuses
    /// in its list of nodes are those that it last heard.
    has_controller: bool,
    /// Those that the agent has seen since it started, newest first. It remembers 100 that ended.
    outages: Vec<Outage>,
}

/// A time in which a node was down, or the agent that was asked had lost the controller.
#[derive(Serialize, JsonSchema)]
struct Outage {
    /// Null for the controller.
    node: Option<String>,
    began_at: Time,
    /// Null while it lasts.
    ended_at: Option<Time>,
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
    /// When its agent started.
    started_at: Option<Time>,
    instances: u32,
    /// Queued or running.
    calls: u64,
    /// The `memory` of all its instances.
    asked_bytes: u64,
    /// What they hold.
    used_bytes: u64,
    /// Taken from their limits, for the store and for more instances.
    reclaimed_bytes: u64,
    /// How far `asked_bytes` is beyond what would fit if nothing were reclaimed.
    #[serde(default)]
    gained_bytes: u64,
    /// Live values in the store's memory.
    store_bytes: u64,
    store_quota_bytes: u64,
    /// Nodes that are up, but to which it has no connection.
    unreachable: Vec<String>,
    /// Why it cannot write to the cluster's database, if it cannot.
    database_problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Told {
    load: Load,
    /// When the question came, and when the answer left.
    times: [Micros; 2],
}

pub(super) async fn list(State(monitoring): State<Arc<Monitoring>>) -> Response {
    let own = async { (measure(&monitoring).await, 0.0) };
    let Gathered { answers, missing_nodes } =
        monitoring.nodes.gather(own, |node| ask(&monitoring, node)).await;
    let nodes = answers.into_iter().map(|(member, (load, clock_offset_seconds))| NodeUsage {
        name: member.name,
        load,
        clock_offset_seconds,
    });
    let outage = |nodes::Outage { node, began_at, ended_at }| Outage {
        node,
        began_at: Time::from_micros(began_at),
        ended_at: ended_at.map(Time::from_micros),
    };
    json_response(Usage {
        nodes: nodes.collect(),
        missing_nodes,
        has_controller: monitoring.nodes.controller.is_connected(),
        outages: monitoring.nodes.outages().into_iter().map(outage).collect(),
    })
}

async fn ask(monitoring: &Monitoring, node: NodeId) -> Option<(Load, f64)> {
    let asked_at = wall_clock();
    let Told { load, times: [came_at, left_at] } =
        monitoring.nodes.ask_for(node, "/peer/usage".into()).await?;
    // The offset is estimated as NTP does it.
    let offset = ((came_at + left_at) as f64 - (asked_at + wall_clock()) as f64) / 2.0;
    Some((load, offset.round() / 1e6))
}

pub(super) async fn tell_peer(State(monitoring): State<Arc<Monitoring>>) -> Response {
    let (came_at, load) = (wall_clock(), measure(&monitoring).await);
    json_response(Told { load, times: [came_at, wall_clock()] })
}

pub(super) async fn metrics(
    State(monitoring): State<Arc<Monitoring>>,
    caller: Caller,
) -> Result<Response, Problem> {
    measure(&monitoring).await;
    monitoring.metrics.read(move |registry| metrics_response(registry, &caller)).await
}

pub(super) async fn ready(
    State(monitoring): State<Arc<Monitoring>>,
) -> Result<&'static str, Problem> {
    if !monitoring.readiness.check(Instant::now()) {
        return Err(Problem::unavailable(Closed::Stopping.to_string()));
    }
    monitoring.admission.check_open()?;
    // A leader shows that the database is there for others. If it is away for all, this node is as
    // good as any, and still takes runs that are not durable.
    let trouble = monitoring.admission.home.database_trouble();
    if let Some(why) = trouble.filter(|_| monitoring.nodes.controller.is_connected()) {
        return Err(Problem::unavailable(why));
    }
    match monitoring.admission.home.disk_trouble() {
        Some(why) => Err(Problem::unavailable(format!("the journal has no room: {why}"))),
        None => Ok("ready\n"),
    }
}

/// Measures this node, and sets the gauges that nothing else keeps current.
async fn measure(monitoring: &Monitoring) -> Load {
    let (load, used_bytes) = tokio::join!(monitoring.shards.load(), monitoring.memory.used_bytes());
    let levada_shard::Load { calls, engine_entries, instances, .. } = load;
    let (cluster, metrics) = (monitoring.nodes.cluster.borrow().clone(), &monitoring.metrics);
    let peers =
        cluster.members.iter().filter(|member| member.up && member.id != monitoring.nodes.own);
    let unreachable: Vec<_> = peers
        .filter(|peer| !monitoring.nodes.peers.is_connected(peer.id))
        .map(|peer| peer.name.clone())
        .collect();
    metrics.active_calls.set(calls as i64);
    metrics.engine_entries.set(engine_entries as i64);
    metrics.asked_bytes.set(instances.memory_bytes as i64);
    metrics.journal_full.set(monitoring.admission.home.disk_trouble().is_some().into());
    metrics.used_bytes.set(used_bytes as i64);
    metrics.peers_unreachable.set(unreachable.len() as i64);
    let home = &monitoring.admission.home;
    let database_problem = home.database_trouble();
    metrics.database.is_away.set(database_problem.is_some().into());
    metrics
        .database
        .statements
        .inc_by(home.database().map_or(0, |it| it.client.take_statement_count()));
    Load {
        database_problem,
        version: env!("CARGO_PKG_VERSION").into(),
        started_at: Some(Time::from_micros(monitoring.nodes.started_at)),
        instances: instances.slots,
        calls: calls as u64,
        asked_bytes: instances.memory_bytes,
        used_bytes,
        reclaimed_bytes: metrics.reclaimed_bytes.get() as u64,
        gained_bytes: metrics.gained_bytes.get() as u64,
        store_bytes: metrics.store_bytes[Tier::Memory as usize].get() as u64,
        store_quota_bytes: metrics.store_quota_bytes.get() as u64,
        unreachable,
    }
}
