//! Where a call stands in its workflow, as its author would say it.

use levada_model::CallKey;
use levada_proto::OpId;
use levada_workflow::{BodyId, Graph, OpKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Try,
    Catch,
    Finally,
}

#[derive(Clone, Debug)]
pub(crate) struct Position {
    pub key: CallKey,
    /// The `try` blocks around it, innermost first, each with the part that it is in.
    pub tries: Vec<(CallKey, Part)>,
}

impl Position {
    pub fn of(graph: &Graph, op: OpId, scope: &[u32]) -> Self {
        let tries = own_guards(graph, op).map(|(guard, block, parts)| {
            let part = match guard {
                _ if guard == parts.body => Part::Try,
                _ if Some(guard) == parts.catch => Part::Catch,
                _ => Part::Finally,
            };
            (call_key(graph, block, scope), part)
        });
        Self { key: call_key(graph, op, scope), tries: tries.collect() }
    }
}

/// A step's id, and its item or turn in each `foreach` and `loop` around it.
pub fn call_key(graph: &Graph, op: OpId, scope: &[u32]) -> CallKey {
    let counts = |block: &OpId| {
        matches!(graph.op(*block).kind, OpKind::Foreach { .. } | OpKind::Loop { .. })
    };
    let blocks: Vec<OpId> = graph.blocks_around(op).filter(counts).collect();
    let entries = blocks.iter().rev().map(|block| scope[graph.depth(*block)]);
    (graph.op(op).label.clone(), entries.collect())
}

/// The first call, with its scope, of each `finally` that must follow this op.
pub fn cleanups_around<'a>(graph: &Graph, op: OpId, scope: &'a [u32]) -> Vec<(String, &'a [u32])> {
    let due = own_guards(graph, op)
        .filter(|(guard, _, parts)| parts.finally.is_some_and(|f| f != *guard));
    let cleanup = |(guard, block, _)| {
        (format!("{}_cleanup", graph.op(block).label), &scope[..graph.body(guard).depth])
    };
    due.map(cleanup).collect()
}

/// Whether a failure of this op would surely fail the run: each `catch` on its way raises again.
pub(crate) fn fails_the_run(graph: &Graph, op: OpId) -> bool {
    let raises = |catch: BodyId| {
        graph.body(catch).ops.iter().any(|op| matches!(graph.op(*op).kind, OpKind::Raise(_)))
    };
    own_guards(graph, op)
        .all(|(guard, _, parts)| guard != parts.body || parts.catch.is_none_or(raises))
}

/// The parts around an op of the `try` blocks that its author wrote.
fn own_guards(
    graph: &Graph,
    op: OpId,
) -> impl Iterator<Item = (BodyId, OpId, levada_workflow::Try)> {
    graph.guards(op).filter_map(|guard| {
        let block = graph.body(guard).owner.filter(|block| Some(*block) != graph.outer_try())?;
        let OpKind::Try(parts) = graph.op(block).kind else { return None };
        Some((guard, block, parts))
    })
}
