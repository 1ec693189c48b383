use std::collections::BTreeMap;

use levada_proto::{Group, NodeId, OpId};
use levada_workflow::{Graph, OpKind};

/// Returns a random plan's groups. Some calls get several nodes, and some `foreach` blocks are
/// spread.
pub fn random_groups(graph: &Graph, nodes: u16, seed: u64) -> Vec<Group> {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let spread_blocks: Vec<bool> = graph.ops().map(|_| rng.u32(..3) == 0).collect();
    let mut groups: BTreeMap<OpId, Group> = BTreeMap::new();
    for (call, op) in graph.ops().filter(|(_, op)| matches!(op.kind, OpKind::Call(_))) {
        let blocks =
            (0..).map_while(|depth| Some((graph.foreach_at(call, depth as usize)?, depth)));
        let spread = blocks.into_iter().find(|(block, _)| spread_blocks[block.index()]);
        let count = if spread.is_some() || rng.bool() { rng.usize(1..=nodes.into()) } else { 1 };
        let nodes = rng.choose_multiple((0..nodes).map(NodeId), count);
        let group = Group { steps: Vec::new(), nodes, spread: spread.map(|spread| spread.1) };
        let group = groups.entry(spread.map_or(call, |spread| spread.0)).or_insert(group);
        group.steps.push(op.label.clone());
    }
    groups.into_values().collect()
}
