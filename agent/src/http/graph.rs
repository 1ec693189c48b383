//! A workflow's graph, for drawing: its steps, their nodes, and the bytes between them.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use levada_api::{Problem, Segments, json_response, views};
use levada_proto::cluster::Cluster;
use levada_system::blocking;
use levada_workflow::{Outline, Vertex};
use schemars::JsonSchema;
use serde::Serialize;

use super::nodes::Gathered;
use super::state::Monitoring;
use crate::observe::Traffic;
use crate::version::Deployed;

#[derive(Serialize, JsonSchema)]
pub(super) struct Graph {
    version: String,
    /// Each after those that lead to it.
    steps: Vec<GraphStep>,
    edges: Vec<GraphEdge>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct GraphStep {
    /// Its id, or else its kind and line.
    step: String,
    /// Its keyword; `input` or `output`; or `join`, where the branches of a block meet.
    kind: &'static str,
    /// The function or workflow that it calls.
    target: Option<String>,
    /// The index of the innermost block around it.
    block: Option<usize>,
    /// Where the plan puts a call.
    nodes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct GraphEdge {
    /// An index into `steps`.
    from: usize,
    to: usize,
    /// In an average run since the agents started. Null before the first has ended.
    bytes: Option<u64>,
}

pub(super) async fn draw(
    State(monitoring): State<Arc<Monitoring>>,
    name: Segments<String>,
) -> Result<Response, Problem> {
    let name = name?.0;
    let (deployed, cluster) =
        (monitoring.admission.active(&name)?, monitoring.nodes.cluster.borrow().clone());
    let own = monitoring.metrics.traffic(&name);
    let traffic = monitoring
        .nodes
        .gather(own, |node| monitoring.nodes.ask_for(node, format!("/peer/traffic/{name}")))
        .await;
    Ok(blocking(move || json_response(describe(&deployed, &cluster, traffic))).await)
}

pub(super) async fn tell_peer(
    State(monitoring): State<Arc<Monitoring>>,
    name: Segments<String>,
) -> Result<Response, Problem> {
    Ok(json_response(monitoring.metrics.traffic(&name?.0).await))
}

fn describe(
    Deployed { deployment, version }: &Deployed,
    cluster: &Cluster,
    traffic: Gathered<Traffic>,
) -> Graph {
    let runs: f64 = traffic.answers.iter().map(|(_, traffic)| traffic.runs).sum();
    let mut passed: HashMap<[&str; 2], f64> = HashMap::new();
    for (from, to, bytes) in traffic.answers.iter().flat_map(|(_, traffic)| &traffic.edges) {
        *passed.entry([from, to]).or_default() += bytes;
    }
    let groups = deployment.plan.groups.iter();
    let group_of: HashMap<&str, _> =
        groups.flat_map(|group| group.steps.iter().map(move |step| (&**step, group))).collect();
    let Outline { vertices, edges } = version.workflow.outline();
    let step = |Vertex { label, kind, target, block }| GraphStep {
        nodes: group_of
            .get(label)
            .map(|group| views::node_names(cluster, group))
            .unwrap_or_default(),
        step: label.into(),
        kind,
        target: target.map(Into::into),
        block,
    };
    let edges = edges.into_iter().map(|((from, to), counted_as)| {
        let bytes: f64 = counted_as.iter().filter_map(|labels| passed.get(labels)).sum();
        GraphEdge { from, to, bytes: (runs > 0.0).then(|| (bytes / runs).round() as u64) }
    });
    Graph {
        version: version.loaded.id.clone(),
        steps: vertices.into_iter().map(step).collect(),
        edges: edges.collect(),
        missing_nodes: traffic.missing_nodes.clone(),
    }
}
