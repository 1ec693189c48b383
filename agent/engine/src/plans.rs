//! A workflow with its plan, and a cache of the routes that follow from them.

use std::collections::BTreeSet;
use std::sync::Arc;

use levada_proto::peer::RunContext;
use levada_proto::{Group, NodeId, Plan};
use levada_workflow::Workflow;
use rustc_hash::FxHashMap;

use crate::placement::Placement;
use crate::routes::Routes;

/// The cache of routes starts over at this size, as any set of nodes may be missing.
const MAX_ROUTES: usize = 4096;

/// A workflow with its plan.
pub(crate) struct PlannedWorkflow {
    workflow: Arc<Workflow>,
    groups: Vec<Group>,
    pub nodes: BTreeSet<NodeId>,
    /// The number of rotations. Successive runs rotate over a group's nodes.
    rotations: u32,
    last_rotation: u32,
    /// The cached routes, by home, rotation and missing nodes.
    routes: FxHashMap<(NodeId, u32, Vec<NodeId>), Arc<Routes>>,
}

impl PlannedWorkflow {
    pub fn new(workflow: Arc<Workflow>, plan: &Plan) -> Self {
        let (groups, nodes) = (plan.groups.clone(), plan.nodes().collect());
        let rotations = groups.iter().map(|group| group.nodes.len() as u32).fold(1, u32::max);
        Self { workflow, groups, nodes, rotations, last_rotation: 0, routes: FxHashMap::default() }
    }

    pub fn next_rotation(&mut self) -> u32 {
        self.last_rotation = (self.last_rotation + 1) % self.rotations;
        self.last_rotation
    }

    pub fn routes(&mut self, context: &RunContext, here: NodeId) -> Arc<Routes> {
        let (home, rotation) = (context.epoch.home, context.rotation);
        let key = (home, rotation, context.without.clone());
        if let Some(routes) = self.routes.get(&key) {
            return routes.clone();
        }
        if self.routes.len() >= MAX_ROUTES {
            self.routes.clear();
        }
        let groups = self.groups_without(&context.without, home);
        let placement = Placement::new(&self.workflow.graph, &groups, home, rotation as usize);
        let routes = Arc::new(Routes::new(self.workflow.clone(), &placement, here));
        self.routes.entry(key).or_insert(routes).clone()
    }

    /// Returns the groups without the `missing` nodes. A group that has lost all its nodes goes to
    /// another node of the plan, or failing that to the home.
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
