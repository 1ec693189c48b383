//! The node of each op in one epoch. Every node works this out alike, from the plan and the run context.

use std::collections::BTreeSet;
use std::sync::Arc;

use levada_proto::peer::RunContext;
use levada_proto::{Group, NodeId, OpId, Plan};
use levada_workflow::{BodyId, Graph, OpKind, Workflow};
use rustc_hash::FxHashMap;

use crate::routes::Routes;

/// The cache of routes starts over at this size, as any set of nodes may be missing.
const MAX_ROUTES: usize = 4096;

/// A workflow with its plan.
pub(crate) struct Placed {
    workflow: Arc<Workflow>,
    groups: Vec<Group>,
    pub nodes: BTreeSet<NodeId>,
    /// Runs take turns over a group's nodes.
    turns: u32,
    last_turn: u32,
    /// By home, turn and missing nodes.
    routes: FxHashMap<(NodeId, u32, Vec<NodeId>), Arc<Routes>>,
}

impl Placed {
    pub fn new(workflow: Arc<Workflow>, plan: &Plan) -> Self {
        let (groups, nodes) = (plan.groups.clone(), plan.nodes().collect());
        let turns = groups.iter().map(|group| group.nodes.len() as u32).fold(1, u32::max);
        Self { workflow, groups, nodes, turns, last_turn: 0, routes: FxHashMap::default() }
    }

    pub fn next_turn(&mut self) -> u32 {
        self.last_turn = (self.last_turn + 1) % self.turns;
        self.last_turn
    }

    pub fn routes(&mut self, context: &RunContext, here: NodeId) -> Arc<Routes> {
        let (home, turn) = (context.epoch.home, context.turn);
        let key = (home, turn, context.without.clone());
        if let Some(routes) = self.routes.get(&key) {
            return routes.clone();
        }
        if self.routes.len() >= MAX_ROUTES {
            self.routes.clear();
        }
        let groups = self.groups_without(&context.without, home);
        let placement = Placement::new(&self.workflow.graph, &groups, home, turn as usize);
        let routes = Arc::new(Routes::new(self.workflow.clone(), &placement, here));
        self.routes.entry(key).or_insert(routes).clone()
    }

    /// A group that has lost all its nodes goes to another of the plan's, or failing that to the home.
    fn groups_without(&self, missing: &[NodeId], home: NodeId) -> Vec<Group> {
        let is_left = |node: &NodeId| !missing.contains(node);
        let mut stand_ins = self.nodes.iter().copied().filter(is_left).cycle();
        let mut groups = self.groups.clone();
        for Group { nodes, .. } in &mut groups {
            nodes.retain(is_left);
            if nodes.is_empty() {
                nodes.push(stand_ins.next().unwrap_or(home));
            }
        }
        groups
    }
}

/// The bodies inside a spread `foreach` have one lane for each of its nodes; others have one lane.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    pub count: usize,
    /// The entry of a scope that picks the lane.
    pub depth: usize,
}

pub(crate) struct Placement {
    /// By op, and then by lane.
    pub owners: Vec<Vec<NodeId>>,
    /// By body.
    pub lanes: Vec<Lanes>,
}

impl Placement {
    fn new(graph: &Graph, groups: &[Group], home: NodeId, turn: usize) -> Self {
        let by_step: FxHashMap<&str, &Group> = groups
            .iter()
            .flat_map(|group| group.steps.iter().map(move |step| (&**step, group)))
            .collect();
        let group_of = |call: OpId| by_step.get(&*graph.op(call).label).copied();
        let node_of = |group: &Group, lane: usize| group.nodes[(turn + lane) % group.nodes.len()];
        let anchors = graph.anchors();
        let spread_at = |block: OpId| {
            let call = anchors[block.index()]?;
            let (group, depth) =
                group_of(call).and_then(|group| Some((group, group.spread? as usize)))?;
            (graph.foreach_at(call, depth) == Some(block)).then_some((
                block,
                group,
                graph.depth(block),
            ))
        };

        let spreads: Vec<_> = (0..graph.bodies().len() as u32)
            .map(|body| {
                graph.blocks_around(graph.body(BodyId(body)).start()).filter_map(spread_at).last()
            })
            .collect();
        let owners = graph.ops().map(|(id, op)| match spreads[op.body.0 as usize] {
            None => {
                vec![anchors[id.index()].and_then(group_of).map_or(home, |group| node_of(group, 0))]
            }
            Some((_, group, _)) if op.kind.waits_at_home() => vec![home; group.nodes.len()],
            Some((block, group, _)) => {
                let is_end = matches!(op.kind, OpKind::Start | OpKind::Finish(_));
                let with_block = is_end && graph.body(op.body).owner == Some(block);
                (0..group.nodes.len())
                    .map(|lane| node_of(group, if with_block { 0 } else { lane }))
                    .collect()
            }
        });
        let lanes = spreads.iter().map(|spread| match spread {
            Some((_, group, depth)) => Lanes { count: group.nodes.len(), depth: *depth },
            None => Lanes { count: 1, depth: 0 },
        });
        Self { owners: owners.collect(), lanes: lanes.collect() }
    }
}
