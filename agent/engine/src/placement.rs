//! The node of each op in one epoch. Every node works this out alike, from the plan and the run
//! context.

use levada_proto::{Group, NodeId, OpId};
use levada_workflow::{BodyId, Graph, OpKind};
use rustc_hash::FxHashMap;

/// How a body is divided among nodes. The bodies inside a spread `foreach` have one partition for
/// each of its nodes; others have one partition.
#[derive(Clone, Copy)]
pub(crate) struct Partitions {
    pub count: usize,
    /// The index of the scope's entry that picks the partition.
    pub depth: usize,
}

pub(crate) struct Placement {
    /// The node that runs each op, indexed by op and then by partition.
    pub owners: Vec<Vec<NodeId>>,
    /// The partitions of each body.
    pub partitions: Vec<Partitions>,
}

impl Placement {
    pub fn new(graph: &Graph, groups: &[Group], home: NodeId, rotation: usize) -> Self {
        let by_step: FxHashMap<&str, &Group> = groups
            .iter()
            .flat_map(|group| group.steps.iter().map(move |step| (&**step, group)))
            .collect();
        let group_of = |call: OpId| by_step.get(&*graph.op(call).label).copied();
        let node_of = |group: &Group, partition: usize| {
            group.nodes[(rotation + partition) % group.nodes.len()]
        };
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
                    .map(|partition| node_of(group, if with_block { 0 } else { partition }))
                    .collect()
            }
        });
        let partitions = spreads.iter().map(|spread| match spread {
            Some((_, group, depth)) => Partitions { count: group.nodes.len(), depth: *depth },
            None => Partitions { count: 1, depth: 0 },
        });
        Self { owners: owners.collect(), partitions: partitions.collect() }
    }
}
