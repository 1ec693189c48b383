//! The node of each op in one run. Every node works this out alike, from the plan, the run's home
//! and its turn.

use std::sync::Arc;

use levada_proto::{Group, NodeId, OpId, Plan, PlanId};
use levada_workflow::{BodyId, Graph, OpKind, Workflow};
use rustc_hash::FxHashMap;

use crate::routes::Routes;

/// A workflow with its plan.
pub(crate) struct Placed {
    id: PlanId,
    workflow: Arc<Workflow>,
    groups: Vec<Group>,
    /// Runs take turns over a group's nodes.
    turns: u32,
    last_turn: u32,
    /// By home and turn.
    routes: FxHashMap<(NodeId, u32), Arc<Routes>>,
}

impl Placed {
    pub fn new(id: PlanId, workflow: Arc<Workflow>, plan: &Plan) -> Self {
        let groups = plan.groups.clone();
        let turns = groups.iter().map(|group| group.nodes.len() as u32).fold(1, u32::max);
        Self { id, workflow, groups, turns, last_turn: 0, routes: FxHashMap::default() }
    }

    /// For a run that starts here.
    pub fn next_routes(&mut self, here: NodeId) -> Arc<Routes> {
        self.last_turn = (self.last_turn + 1) % self.turns;
        self.routes(here, self.last_turn, here)
    }

    pub fn routes(&mut self, home: NodeId, turn: u32, here: NodeId) -> Arc<Routes> {
        let routes = self.routes.entry((home, turn)).or_insert_with(|| {
            let placement = Placement::new(&self.workflow.graph, &self.groups, home, turn as usize);
            Arc::new(Routes::new(self.id, turn, self.workflow.clone(), &placement, here))
        });
        routes.clone()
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
            (graph.foreach_at(call, depth) == Some(block)).then_some((block, group, depth))
        };

        let spreads: Vec<_> = (0..graph.bodies().len() as u32)
            .map(|body| {
                graph.blocks_around(graph.body(BodyId(body)).ops[0]).filter_map(spread_at).last()
            })
            .collect();
        let owners = graph.ops().map(|(id, op)| match spreads[op.body.0 as usize] {
            None => {
                vec![anchors[id.index()].and_then(group_of).map_or(home, |group| node_of(group, 0))]
            }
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
