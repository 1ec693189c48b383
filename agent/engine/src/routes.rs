//! What one node does in the runs of one placement, worked out once.
//!
//! Every node derives the same placement, so each knows which ends it will hear of. That is why a
//! run that succeeds needs no message to clear its state away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_proto::{NodeId, OpId};
use levada_workflow::{BodyId, Graph, Link, Workflow};

use crate::placement::{Partitions, Placement};

pub(crate) struct Routes {
    pub workflow: Arc<Workflow>,
    /// Every node that takes part.
    pub nodes: BTreeSet<NodeId>,
    /// The route of each op, indexed by op and then by partition.
    ops: Vec<Vec<Route>>,
    /// For each body and partition, how many of its ops' ends this node sees.
    bodies: Vec<(Partitions, Vec<u32>)>,
}

/// Where one op runs, whom its end concerns, and what it waits for.
#[derive(Default)]
pub(crate) struct Route {
    pub owner: NodeId,
    /// The other nodes that hear of the op's end, and whether each needs its value.
    pub subscribers: BTreeMap<NodeId, bool>,
    /// All the op's readers, each with whether the value is sent to another node for that reader's
    /// sake.
    pub edges: Vec<(OpId, bool)>,
    /// This node's ops of the same body that wait for the op.
    pub successors: Vec<OpId>,
    /// The number of ops in the same body that the op waits for.
    pub waits: u32,
    /// The ops in the same body that the op reads.
    pub reads: Vec<OpId>,
    /// The ops in enclosing bodies that the op reads.
    pub captures: Vec<OpId>,
    /// The number of this node's ops, and blocks with such ops inside, that read the op.
    pub readers: u32,
    /// The values that this node keeps for the ops inside, until the block has ended. Empty unless
    /// the op is a block.
    pub keeps: BTreeSet<OpId>,
}

impl Routes {
    pub fn new(workflow: Arc<Workflow>, placement: &Placement, here: NodeId) -> Self {
        let (graph, owners) = (&workflow.graph, &placement.owners);
        let route = |&owner| Route { owner, ..Route::default() };
        let mut ops: Vec<Vec<Route>> =
            owners.iter().map(|partitions| partitions.iter().map(route).collect()).collect();
        // Each node with ops in a part of a `try` hears of the part's cancellation, and keeps it
        // until the part's `Finish`.
        for (op, _) in graph.ops() {
            for finish in graph.guards(op).map(|guard| graph.body(guard).finish()) {
                for (partition, &node) in owners[op.index()].iter().enumerate() {
                    let route = &mut ops[finish.index()][partition % owners[finish.index()].len()];
                    route.subscribers.extend((route.owner != node).then_some((node, false)));
                }
            }
        }
        for (from, to, link) in links(graph) {
            let (block, is_data) = (graph.enclosing(to, graph.op(from).body), link == Link::Data);
            for (partition, &reader) in owners[to.index()].iter().enumerate() {
                // `from` and `block` share a body, which has this partition or only one.
                let outer = partition % owners[from.index()].len();
                let mut hear = |op: OpId, with_value: bool| {
                    let remote = owners[op.index()][outer] != reader;
                    let wanted = remote
                        .then(|| ops[op.index()][outer].subscribers.entry(reader).or_default());
                    wanted.is_some_and(|wanted| with_value && !std::mem::replace(wanted, true))
                };
                if block != to {
                    hear(block, false);
                }
                let pushed = hear(from, is_data);
                let counts = is_data && (pushed || partition == outer);
                ops[from.index()][outer].edges.extend(counts.then_some((to, pushed)));
                if reader != here {
                    continue;
                }
                let is_new_reader = if block == to {
                    ops[from.index()][outer].successors.push(to);
                    ops[to.index()][partition].waits += 1;
                    ops[to.index()][partition].reads.extend(is_data.then_some(from));
                    is_data
                } else {
                    ops[to.index()][partition].captures.push(from);
                    ops[block.index()][outer].keeps.insert(from)
                };
                ops[from.index()][outer].readers += u32::from(is_new_reader);
            }
        }
        let bodies = graph.bodies().iter().zip(&placement.partitions).map(|(body, &partitions)| {
            let seen = |op: &OpId, partition: usize| {
                owners[op.index()][partition] == here
                    || ops[op.index()][partition].subscribers.contains_key(&here)
            };
            let ends_seen =
                |partition| body.ops.iter().filter(|op| seen(op, partition)).count() as u32;
            (partitions, (0..partitions.count).map(ends_seen).collect())
        });
        let (bodies, nodes) = (bodies.collect(), owners.iter().flatten().copied().collect());
        Self { nodes, ops, bodies, workflow }
    }

    pub fn graph(&self) -> &Graph {
        &self.workflow.graph
    }

    pub fn of(&self, op: OpId, scope: &[u32]) -> &Route {
        &self.ops[op.index()][self.partition(self.graph().op(op).body, scope)]
    }

    pub fn ends_seen(&self, body: BodyId, scope: &[u32]) -> u32 {
        self.bodies[body.0 as usize].1[self.partition(body, scope)]
    }

    fn partition(&self, body: BodyId, scope: &[u32]) -> usize {
        match self.bodies[body.0 as usize].0 {
            Partitions { count: 1, .. } => 0,
            Partitions { count, depth } => scope[depth] as usize % count,
        }
    }
}

/// Returns the graph's edges, plus one to a body's `Finish` from each op that nothing in that body
/// waits for. So when a body has ended, so has every op in it.
fn links(graph: &Graph) -> Vec<(OpId, OpId, Link)> {
    let mut links = Vec::new();
    let mut awaited = vec![false; graph.ops().len()];
    for (to, op) in graph.ops() {
        for (from, link) in graph.predecessors(to) {
            awaited[from.index()] |= graph.op(from).body == op.body;
            links.push((from, to, link));
        }
    }
    for body in graph.bodies() {
        let (finish, others) = body.ops.split_last().expect("a body has a start and a finish");
        let loose = others.iter().filter(|op| !awaited[op.index()]);
        links.extend(loose.map(|op| (*op, *finish, Link::Order)));
    }
    links
}
