//! What one node does in the runs of one plan and one home, worked out once.
//!
//! Every node derives the same placement, so each knows which ends it will hear of. That is why a
//! run that succeeds needs no message to clear its state away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_proto::{NodeId, OpId, Plan, PlanId};
use levada_workflow::{BodyId, Graph, Link, OpKind, Workflow};
use rustc_hash::FxHashMap;

/// A workflow with its plan.
pub(crate) struct Placed {
    id: PlanId,
    workflow: Arc<Workflow>,
    calls: FxHashMap<String, NodeId>,
    by_home: FxHashMap<NodeId, Arc<Routes>>,
}

impl Placed {
    pub fn new(id: PlanId, workflow: Arc<Workflow>, plan: &Plan) -> Self {
        let groups = plan.groups.iter();
        let calls = groups.flat_map(|group| group.steps.iter().map(|s| (s.clone(), group.node)));
        Self { id, workflow, calls: calls.collect(), by_home: FxHashMap::default() }
    }

    pub fn routes(&mut self, home: NodeId, here: NodeId) -> Arc<Routes> {
        let routes = self.by_home.entry(home).or_insert_with(|| {
            let owners = place(&self.workflow.graph, &self.calls, home);
            Arc::new(Routes::new(self.id, self.workflow.clone(), &owners, here))
        });
        routes.clone()
    }
}

pub(crate) struct Routes {
    pub plan: PlanId,
    pub workflow: Arc<Workflow>,
    /// Every node that takes part.
    pub nodes: BTreeSet<NodeId>,
    ops: Vec<Route>,
    /// For each body, how many of its ops' ends this node sees.
    ends_seen: Vec<u32>,
}

#[derive(Default)]
pub(crate) struct Route {
    /// The other nodes that hear of its end, and whether each needs its value.
    pub hearers: BTreeMap<NodeId, bool>,
    /// All its readers, and whether the value is pushed for that one's sake.
    pub edges: Vec<(OpId, bool)>,
    /// This node's ops of the same body that wait for it.
    pub successors: Vec<OpId>,
    /// How many ops of its own body it waits for.
    pub waits: u32,
    /// The ops of its own body that it reads.
    pub reads: Vec<OpId>,
    /// The ops of bodies around its own that it reads.
    pub captures: Vec<OpId>,
    /// How many of this node's ops, and blocks with such ops inside, read it.
    pub readers: u32,
    /// For a block: the values that this node keeps for ops inside, until the block has ended.
    pub keeps: BTreeSet<OpId>,
}

impl Routes {
    fn new(plan: PlanId, workflow: Arc<Workflow>, owners: &[NodeId], here: NodeId) -> Self {
        let graph = &workflow.graph;
        let mut ops: Vec<Route> = owners.iter().map(|_| Route::default()).collect();
        for (from, to, link) in links(graph) {
            let reader = owners[to.index()];
            let is_data = link == Link::Data;
            let mut hear = |op: OpId, with_value: bool| {
                let remote = owners[op.index()] != reader;
                let wanted = remote.then(|| ops[op.index()].hearers.entry(reader).or_default());
                wanted.is_some_and(|wanted| with_value && !std::mem::replace(wanted, true))
            };
            let block = graph.enclosing(to, graph.op(from).body);
            if block != to {
                hear(block, false);
            }
            let pushed = hear(from, is_data);
            ops[from.index()].edges.extend(is_data.then_some((to, pushed)));
            if reader != here {
                continue;
            }
            if block == to {
                ops[from.index()].successors.push(to);
                ops[from.index()].readers += u32::from(is_data);
                ops[to.index()].waits += 1;
                ops[to.index()].reads.extend(is_data.then_some(from));
            } else {
                ops[to.index()].captures.push(from);
                ops[from.index()].readers += u32::from(ops[block.index()].keeps.insert(from));
            }
        }
        let seen =
            |op: &&OpId| owners[op.index()] == here || ops[op.index()].hearers.contains_key(&here);
        let ends_seen =
            graph.bodies().iter().map(|body| body.ops.iter().filter(seen).count() as u32).collect();
        Self { plan, nodes: owners.iter().copied().collect(), ops, ends_seen, workflow }
    }

    pub fn graph(&self) -> &Graph {
        &self.workflow.graph
    }

    pub fn of(&self, op: OpId) -> &Route {
        &self.ops[op.index()]
    }

    pub fn ends_seen(&self, body: BodyId) -> u32 {
        self.ends_seen[body.0 as usize]
    }
}

/// The graph's edges, and one to its `Finish` from each op that nothing in its body waits for:
/// when a body has ended, so has every op in it.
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

/// A plan places calls. A block goes with the first call inside it, the workflow's two ends to
/// the home, and any other op to where its data is.
fn place(graph: &Graph, calls: &FxHashMap<String, NodeId>, home: NodeId) -> Vec<NodeId> {
    let mut chosen: Vec<Option<NodeId>> = vec![None; graph.ops().len()];
    for (id, op) in graph.ops().filter(|(_, op)| matches!(op.kind, OpKind::Call(_))) {
        let node = calls.get(&op.label).copied().unwrap_or(home);
        let mut next = Some(id);
        while let Some(op) = next.filter(|op| chosen[op.index()].is_none()) {
            chosen[op.index()] = Some(node);
            next = graph.body(graph.op(op).body).owner;
        }
    }
    let mut owners: Vec<NodeId> = Vec::with_capacity(chosen.len());
    for (id, op) in graph.ops() {
        let beside = match op.kind {
            OpKind::Start | OpKind::Finish(_) => graph.body(op.body).owner,
            _ => graph.predecessors(id).max_by_key(|&(from, link)| (link, from)).map(|edge| edge.0),
        };
        owners.push(chosen[id.index()].or(beside.map(|op| owners[op.index()])).unwrap_or(home));
    }
    owners
}
