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

/// Returns a step's id, and its item or iteration in each `foreach` and `loop` around it.
pub fn call_key(graph: &Graph, op: OpId, scope: &[u32]) -> CallKey {
    let counts = |block: &OpId| {
        matches!(graph.op(*block).kind, OpKind::Foreach { .. } | OpKind::Loop { .. })
    };
    let blocks: Vec<OpId> = graph.blocks_around(op).filter(counts).collect();
    let entries = blocks.iter().rev().map(|block| scope[graph.depth(*block)]);
    (graph.op(op).label.clone(), entries.collect())
}

/// Returns the first call, with its scope, of each `finally` that must follow this op.
pub fn cleanups_around<'a>(graph: &Graph, op: OpId, scope: &'a [u32]) -> Vec<(String, &'a [u32])> {
    let due = own_guards(graph, op)
        .filter(|(guard, _, parts)| parts.finally.is_some_and(|f| f != *guard));
    let cleanup = |(guard, block, _)| {
        (format!("{}_cleanup", graph.op(block).label), &scope[..graph.body(guard).depth])
    };
    due.map(cleanup).collect()
}

/// Returns true if a failure of this op surely fails the run: each `catch` on its way raises again.
pub(crate) fn fails_the_run(graph: &Graph, op: OpId) -> bool {
    own_guards(graph, op).all(|(guard, _, parts)| {
        guard != parts.body || parts.catch.is_none_or(|catch| raises(graph, catch))
    })
}

/// Returns true if a failed call in a handler can still be made good. It cannot where a `fail` step
/// may cut it short in any case, or in a `catch` that would give its block a value after the
/// `finally`.
pub(crate) fn can_be_made_good(graph: &Graph, op: OpId) -> bool {
    own_guards(graph, op).filter(|(guard, _, parts)| *guard != parts.body).all(
        |(guard, _, parts)| {
            let body = graph.body(guard);
            let mut inside = (body.start().0..body.finish().0).map(|op| graph.op(OpId(op)));
            let fails_midway = inside.any(|op| {
                matches!(op.kind, OpKind::Fail(_) | OpKind::Raise(_))
                    && !op.label.ends_with("_raise")
            });
            let is_too_late =
                Some(guard) == parts.catch && parts.finally.is_some() && !raises(graph, guard);
            !fails_midway && !is_too_late
        },
    )
}

fn raises(graph: &Graph, catch: BodyId) -> bool {
    graph.body(catch).ops.iter().any(|op| matches!(graph.op(*op).kind, OpKind::Raise(_)))
}

pub(crate) fn is_in_a_catch(graph: &Graph, op: OpId) -> bool {
    own_guards(graph, op).any(|(guard, _, parts)| Some(guard) == parts.catch)
}

/// Lists the parts around an op of the `try` blocks that its author wrote.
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
