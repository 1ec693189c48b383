//! A workflow's graph as one DAG, weighted by measurements.

use levada_proto::OpId;
use levada_proto::limits::INLINE_BYTES;
use levada_workflow::{Function, Link, OpKind, Workflow};
use petgraph::graph::{DiGraph, NodeIndex};

use crate::fitness::Fitness;
use crate::{Contention, Measurements, Node};

/// The latency of a message between nodes, without the time for its bytes.
pub(crate) const HOP_SECONDS: f64 = 100e-6;
const DEFAULT_BYTES_PER_SECOND: f64 = 500e6;

/// The number of busy instances that one core carries. It is over one because functions also wait.
const BUSY_A_CORE: f64 = 1.5;

pub(crate) struct WeightedGraph<'a> {
    pub workflow: &'a Workflow,
    pub contention: &'a dyn Contention,
    pub nodes: &'a [Node],
    /// The fitness of each function.
    pub fitness: Vec<Fitness>,
    pub steps: Vec<Step<'a>>,
    /// Each op, and the end of each block, in topological order.
    pub vertices: Vec<Vertex>,
    /// The edges, ordered by `to`.
    pub edges: Vec<Edge>,
    /// For each step, the edges between it and another step or the home.
    pub incident: Vec<Vec<usize>>,
    /// For each node, the share of runs that it accepts.
    pub homes: Vec<f64>,
}

/// A `call` step with its measurements.
pub(crate) struct Step<'a> {
    pub op: OpId,
    pub label: &'a str,
    pub function: usize,
    pub seconds: f64,
    pub calls: f64,
    /// The most calls at once that `concurrency` allows.
    pub window: f64,
    /// The number of instances that one run uses while it is under way.
    pub burst: f64,
    /// The average number of instances in use, over all runs.
    pub busy: f64,
    /// The average number of instances wanted: `busy`, and up to as many again if calls queue.
    pub wanted: f64,
}

pub(crate) struct Vertex {
    pub op: OpId,
    /// The step on whose node the op runs, or `None` for the run's home.
    pub anchor: Option<usize>,
    pub is_call: bool,
    /// The indexes of its incoming edges.
    pub edges: std::ops::Range<usize>,
}

pub(crate) struct Edge {
    pub from: usize,
    pub to: usize,
    pub bytes: f64,
    /// The time that the edge takes if its ends are on different nodes.
    pub seconds: f64,
}

impl Edge {
    /// Returns the bytes that the edge's value takes in the store, which is 0 for a small value.
    pub fn stored_bytes(&self) -> f64 {
        if self.bytes > INLINE_BYTES as f64 { self.bytes } else { 0.0 }
    }
}

impl Node {
    pub(crate) fn free_slots(&self) -> f64 {
        (f64::from(self.capacity.slots) - self.busy.floor()).max(1.0)
    }

    /// Returns how many busy instances, at one `cpu` each, the node carries without slowing them.
    pub(crate) fn width(&self) -> f64 {
        f64::from(self.capacity.cores) * BUSY_A_CORE
    }
}

impl<'a> WeightedGraph<'a> {
    pub fn new(
        workflow: &'a Workflow,
        contention: &'a dyn Contention,
        measured: &Measurements,
        nodes: &'a [Node],
    ) -> Self {
        let steps = steps(workflow, measured);
        let (vertices, edges) = flatten(workflow, &steps, measured);
        let mut incident = vec![Vec::new(); steps.len()];
        for (index, edge) in edges.iter().enumerate() {
            let ends = [vertices[edge.from].anchor, vertices[edge.to].anchor];
            if ends[0] != ends[1] {
                ends.into_iter().flatten().for_each(|step| incident[step].push(index));
            }
        }
        let homes = nodes.iter().map(|node| measured.homes.get(&node.id).copied().unwrap_or(0.0));
        let fitness =
            workflow.functions.iter().map(|it| Fitness::new(workflow, it, measured, nodes));
        Self {
            workflow,
            contention,
            nodes,
            fitness: fitness.collect(),
            steps,
            vertices,
            edges,
            incident,
            homes: homes.collect(),
        }
    }

    pub fn function(&self, index: usize) -> &'a Function {
        &self.workflow.functions[index]
    }

    /// Returns the step on whose node each end of an edge runs, or `None` for the run's home.
    pub fn ends(&self, edge: usize) -> [Option<usize>; 2] {
        let Edge { from, to, .. } = self.edges[edge];
        [self.vertices[from].anchor, self.vertices[to].anchor]
    }

    /// Returns true if an edge would leave or enter the partitions of this `foreach`, were it
    /// spread.
    pub fn crosses(&self, edge: &Edge, block: OpId) -> bool {
        let graph = &self.workflow.graph;
        let is_partitioned = |vertex: usize| {
            let op = self.vertices[vertex].op;
            let is_end = matches!(graph.op(op).kind, OpKind::Start | OpKind::Finish(_));
            graph.blocks_around(op).skip(is_end.into()).any(|around| around == block)
        };
        is_partitioned(edge.from) != is_partitioned(edge.to)
    }

    /// Returns how long a step's calls take in one run, on `partitions` nodes like `node`.
    pub fn span(&self, step: usize, node: &Node, partitions: usize) -> f64 {
        let Step { seconds, calls, window, function, .. } = self.steps[step];
        let (function, fitness) = (self.function(function), &self.fitness[function]);
        let allowed = fitness.max_instances.map_or(f64::MAX, f64::from).min(node.free_slots());
        let at_once =
            ((node.width() / function.cpu).clamp(1.0, allowed) * partitions as f64).min(window);
        seconds * (calls / at_once).max(calls.min(1.0))
    }

    /// Returns the longest path's length, and its edges from last to first.
    pub fn critical_path(&self, step_seconds: &[f64], edge_seconds: &[f64]) -> (f64, Vec<usize>) {
        let mut ends_at = Vec::with_capacity(self.vertices.len());
        let arrival =
            |ends_at: &[f64], edge: usize| ends_at[self.edges[edge].from] + edge_seconds[edge];
        for vertex in &self.vertices {
            let start =
                vertex.edges.clone().map(|edge| arrival(&ends_at, edge)).fold(0.0, f64::max);
            let own =
                vertex.anchor.filter(|_| vertex.is_call).map_or(0.0, |step| step_seconds[step]);
            ends_at.push(start + own);
        }
        let latest = |vertex: usize| {
            let edges = self.vertices[vertex].edges.clone();
            edges.max_by(|a, b| arrival(&ends_at, *a).total_cmp(&arrival(&ends_at, *b)))
        };
        let last = self.vertices.len() - 1;
        let path = std::iter::successors(latest(last), |edge| latest(self.edges[*edge].from));
        (ends_at[last], path.collect())
    }
}

fn steps<'a>(workflow: &'a Workflow, measured: &Measurements) -> Vec<Step<'a>> {
    let graph = &workflow.graph;
    let step = |(id, op): (OpId, &'a levada_workflow::Op)| {
        let OpKind::Call(call) = &op.kind else { return None };
        let taken = measured.steps.get(&op.label).copied().unwrap_or_default();
        let windows = graph.blocks_around(id).map(|block| match graph.op(block).kind {
            OpKind::Foreach { concurrency, .. } => concurrency.map_or(f64::INFINITY, f64::from),
            _ => 1.0,
        });
        let work = taken.seconds * taken.calls;
        let queued = taken.queue_seconds.min(taken.seconds) * taken.calls;
        Some(Step {
            op: id,
            label: &op.label,
            function: call.function,
            seconds: taken.seconds,
            calls: taken.calls,
            window: windows.product(),
            burst: if work > 0.0 { work / measured.run_seconds.max(taken.seconds) } else { 0.0 },
            busy: work * measured.runs_per_second,
            wanted: (work + queued) * measured.runs_per_second,
        })
    };
    graph.ops().filter_map(step).collect()
}

/// Joins the bodies: a block leads to each of its `Start`s, and each `Finish` to the block's end.
fn flatten(
    workflow: &Workflow,
    steps: &[Step],
    measured: &Measurements,
) -> (Vec<Vertex>, Vec<Edge>) {
    let graph = &workflow.graph;
    let mut dag = DiGraph::<OpId, f64>::new();
    let begins: Vec<NodeIndex> = graph.ops().map(|(id, _)| dag.add_node(id)).collect();
    let mut ends = begins.clone();
    for (body, block) in graph.bodies().iter().filter_map(|body| Some((body, body.owner?))) {
        if ends[block.index()] == begins[block.index()] {
            ends[block.index()] = dag.add_node(block);
        }
        dag.add_edge(begins[block.index()], begins[body.ops[0].index()], 0.0);
        dag.add_edge(begins[body.ops[body.ops.len() - 1].index()], ends[block.index()], 0.0);
    }
    for (to, op) in graph.ops() {
        for (from, link) in graph.predecessors(to) {
            let labels = (graph.op(from).label.clone(), op.label.clone());
            let bytes = measured.edges.get(&labels).filter(|_| link == Link::Data);
            dag.add_edge(ends[from.index()], begins[to.index()], bytes.copied().unwrap_or(0.0));
        }
    }

    let mut order = petgraph::algo::toposort(&dag, None).expect("a workflow has no cycle");
    let output = begins[begins.len() - 1];
    order.sort_by_key(|vertex| *vertex == output);
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, vertex)| places[vertex.index()] = place);
    let rate = measured.bytes_per_second.unwrap_or(DEFAULT_BYTES_PER_SECOND);
    let (anchors, mut edges) = (graph.anchors(), Vec::new());
    let vertex = |(to, index): (usize, &NodeIndex)| {
        let first = edges.len();
        edges.extend(dag.edges_directed(*index, petgraph::Incoming).map(|edge| {
            let (from, bytes) =
                (places[petgraph::visit::EdgeRef::source(&edge).index()], *edge.weight());
            Edge { from, to, bytes, seconds: HOP_SECONDS + bytes / rate }
        }));
        let (op, call) = (dag[*index], anchors[dag[*index].index()]);
        let anchor = call.and_then(|call| steps.binary_search_by_key(&call, |step| step.op).ok());
        Vertex { op, anchor, is_call: call == Some(op), edges: first..edges.len() }
    };
    (order.iter().enumerate().map(vertex).collect(), edges)
}
