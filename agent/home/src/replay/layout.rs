//! What a walk works out about a graph before it begins.

use std::ops::RangeInclusive;
use std::sync::Arc;

use levada_proto::OpId;
use levada_workflow::{BodyId, Graph, OpKind, Source};
use rustc_hash::FxHashMap;

/// Returns the ops of a body, with those of the bodies inside it.
pub(super) fn ops_in(graph: &Graph, body: BodyId) -> RangeInclusive<OpId> {
    graph.body(body).start()..=graph.body(body).finish()
}

/// Returns the last op inside a block, or `op` itself if it is no block.
fn last_in(graph: &Graph, op: OpId) -> OpId {
    graph.op(op).kind.bodies().last().map_or(op, |body| graph.body(*body).finish())
}

/// Returns each body's ops, each after all that it reads. A block may read the values of a
/// `parallel` through an op that was made after the block itself.
pub(super) fn orders(graph: &Graph) -> Vec<Arc<[OpId]>> {
    let sorted = |mut ops: Vec<OpId>| {
        ops.sort_by_cached_key(|op| last_in(graph, *op));
        ops.into()
    };
    graph.bodies().iter().map(|body| sorted(body.ops.clone())).collect()
}

/// Returns, for each op, whether its value decides which steps run, or whether a handler ends well.
/// A walk that compares no arguments reads no other value, except those from which the arguments
/// of `inspected` are made.
pub(super) fn control_flow_ops(graph: &Graph, inspected: Option<OpId>) -> Vec<bool> {
    let mut decides = vec![false; graph.ops().len()];
    let is_handler = |body: BodyId| {
        let block = graph.body(body).owner.map(|block| &graph.op(block).kind);
        matches!(block, Some(OpKind::Try(parts)) if parts.body != body)
    };
    for id in (0..decides.len() as u32).rev().map(OpId) {
        let op = graph.op(id);
        let gives_a_steering_value = |block: OpId| {
            decides[block.index()] || matches!(graph.op(block).kind, OpKind::Loop { .. })
        };
        let is_evaluated = match op.kind {
            OpKind::Switch(_) | OpKind::Foreach { .. } | OpKind::Loop { .. } => true,
            OpKind::Compute(_) | OpKind::Finish(_) => {
                let block = graph.body(op.body).owner;
                let ends_block = matches!(op.kind, OpKind::Finish(_))
                    && block.is_some_and(gives_a_steering_value);
                decides[id.index()] |= ends_block || graph.guards(id).any(is_handler);
                decides[id.index()]
            }
            _ => Some(id) == inspected,
        };
        let formulas = op.kind.formulas().into_iter().filter(|_| is_evaluated);
        for source in formulas.flat_map(|formula| formula.sources()) {
            if let Source::Op(read) = source {
                decides[read.index()] = true;
            }
        }
    }
    decides
}

/// Returns, for each op, a name that its step is likely to have in another version too. The label
/// of a step with no id has its line in it, so such a step goes by what it does, and by its place
/// among those like it.
pub(super) fn names(graph: &Graph) -> Vec<Arc<str>> {
    let mut counts: FxHashMap<String, u32> = FxHashMap::default();
    let names = graph.ops().map(|(id, op)| {
        let Some((keyword, _)) = op.label.split_once('@') else { return op.label.as_str().into() };
        let what = match &op.kind {
            OpKind::Child { workflow, .. } => workflow.to_string(),
            OpKind::Wait { signal, .. } => signal.form(),
            OpKind::Sleep(_) | OpKind::Try(_) | OpKind::Foreach { .. } => {
                let mut inside = (id.0..=last_in(graph, id).0).map(|op| graph.op(OpId(op)));
                let call = inside.find(|op| matches!(op.kind, OpKind::Call(_)));
                call.map(|call| call.label.clone()).unwrap_or_default()
            }
            _ => return Arc::default(),
        };
        let name = format!("{keyword}@{what}");
        let count = counts.entry(name.clone()).and_modify(|count| *count += 1).or_default();
        format!("{name}#{count}").into()
    });
    names.collect()
}
