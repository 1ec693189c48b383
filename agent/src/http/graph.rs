//! A workflow's graph, for drawing: its steps, their nodes, and the bytes between them.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use levada_api::{Problem, Segments, json_response, views};
use levada_proto::cluster::Cluster;
use levada_system::blocking;
use levada_workflow::{Outline, Vertex};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    /// The JSON Schema that a run's input must fit, if the workflow has one.
    input_schema: Option<serde_json::Value>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct GraphStep {
    /// Its id, or else its kind and line.
    step: String,
    /// Its keyword; `input` or `output`; `catch`, `finally` or `on_failure`, where such a handler
    /// begins; or `join`, where the branches of a block meet.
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
    /// The average size of one value that this version has passed along it. Null if none has passed
    /// since the agents started.
    bytes: Option<u64>,
    /// True if it only brings a value into a block, and is no way to reach its target.
    only_reads: bool,
}

#[derive(Deserialize)]
pub(super) struct Asked {
    version: String,
}

pub(super) async fn draw(
    State(monitoring): State<Arc<Monitoring>>,
    name: Segments<String>,
) -> Result<Response, Problem> {
    let (name, nodes) = (name?.0, &monitoring.nodes);
    let (deployed, cluster) = (loaded(&monitoring, &name)?, nodes.cluster.borrow().clone());
    let uri = format!("/peer/traffic/{name}?version={}", deployed.version.loaded.id);
    let version = deployed.version.clone();
    let own = blocking(move || version.metrics.traffic());
    let traffic = nodes.gather(own, |node| nodes.ask_for(node, uri.clone())).await;
    Ok(blocking(move || json_response(describe(&deployed, &cluster, traffic))).await)
}

pub(super) async fn tell_peer(
    State(monitoring): State<Arc<Monitoring>>,
    name: Segments<String>,
    query: Result<Query<Asked>, QueryRejection>,
) -> Result<Response, Problem> {
    let (name, Asked { version: wanted }) = (name?.0, query?.0);
    let version = loaded(&monitoring, &name).ok().map(|deployed| deployed.version);
    let version = version.filter(|version| version.loaded.id == wanted);
    let traffic = move || version.map(|version| version.metrics.traffic()).unwrap_or_default();
    Ok(blocking(move || json_response(traffic())).await)
}

/// Returns the workflow's active deployment, even on a node that takes no new runs.
fn loaded(monitoring: &Monitoring, name: &str) -> Result<Deployed, Problem> {
    let admission = &monitoring.admission;
    let deployed = admission.serving.borrow().catalog.active.get(name).cloned();
    Ok(deployed.map_or_else(|| admission.active(name), Ok)?)
}

fn describe(
    Deployed { deployment, version }: &Deployed,
    cluster: &Cluster,
    traffic: Gathered<Traffic>,
) -> Graph {
    // A node counts values and their bytes together, so its restart leaves their ratio right.
    let mut passed: HashMap<[&str; 2], (u64, u64)> = HashMap::new();
    for edge in traffic.answers.iter().flat_map(|(_, traffic)| &traffic.edges) {
        let (values, bytes) = passed.entry([&edge.from, &edge.to]).or_default();
        *values += edge.values;
        *bytes += edge.bytes;
    }
    let groups = deployment.plan.groups.iter();
    let group_of: HashMap<&str, _> =
        groups.flat_map(|group| group.steps.iter().map(move |step| (&**step, group))).collect();
    let Outline { vertices, edges, reads } = version.workflow.outline();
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
        let counts = counted_as.iter().filter_map(|labels| passed.get(labels));
        let averages = counts.filter_map(|(values, bytes)| bytes.checked_div(*values));
        let bytes = averages.reduce(|sum, average| sum + average);
        GraphEdge { from, to, bytes, only_reads: reads.contains(&(from, to)) }
    });
    Graph {
        version: version.loaded.id.clone(),
        steps: vertices.into_iter().map(step).collect(),
        edges: edges.collect(),
        input_schema: version.workflow.input_schema.as_ref().map(|it| it.source.clone()),
        missing_nodes: traffic.missing_nodes.clone(),
    }
}
