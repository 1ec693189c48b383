//! A compiled workflow.
//!
//! Steps become ops in bodies. The workflow, each `foreach` and each case of a `switch` is one
//! body: a DAG from a `Start` to a `Finish`, in which every op runs exactly once each time the
//! body is opened. `steps` and `parallel` leave only edges behind.

use std::time::Duration;

use levada_proto::{OpId, Value};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use crate::Retry;
use crate::expr::Expression;

#[derive(Debug, Default)]
pub struct Graph {
    pub(crate) dag: DiGraph<Op, Link>,
    pub(crate) bodies: Vec<Body>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BodyId(pub u32);

impl BodyId {
    pub const ROOT: Self = Self(0);
}

#[derive(Debug)]
pub struct Body {
    /// The block that opens it. None for the workflow itself.
    pub owner: Option<OpId>,
    /// The length of its scopes: the number of `foreach` blocks around its ops.
    pub depth: usize,
    /// `Start` first.
    pub ops: Vec<OpId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// Waits for an op of the same body.
    Order,
    /// Waits for and reads an op of the same body, or of a body around it.
    Data,
}

#[derive(Debug)]
pub struct Op {
    /// What errors and metrics call it.
    pub label: String,
    pub body: BodyId,
    /// Its place in its body's `ops`.
    pub position: usize,
    pub kind: OpKind,
}

#[derive(Debug)]
pub enum OpKind {
    /// Its value is the run's input or the `foreach`'s item.
    Start,
    Call(Call),
    Compute(Formula),
    Fail(Formula),
    Switch(Vec<Case>),
    Foreach {
        list: Formula,
        concurrency: Option<u32>,
        body: BodyId,
    },
    /// Gives the body's value to its owner.
    Finish(Formula),
}

#[derive(Debug)]
pub struct Call {
    /// An index into the workflow's functions.
    pub function: usize,
    pub arguments: Formula,
    pub timeout: Duration,
    pub retry: Retry,
}

#[derive(Debug)]
pub struct Case {
    pub when: Option<Formula>,
    pub body: BodyId,
}

/// An expression whose names are resolved.
#[derive(Debug)]
pub struct Formula {
    pub(crate) expression: Expression,
    pub(crate) sources: Vec<Source>,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Op(OpId),
    /// That entry of the scope.
    Index(usize),
    /// The map `run`.
    Run,
    /// A block with no steps.
    Null,
}

impl Formula {
    /// An error is a sentence for the workflow's author.
    pub fn evaluate(&self, read: &dyn Fn(Source) -> Value) -> Result<Value, String> {
        self.expression.evaluate(&|slot| read(self.sources[slot]))
    }
}

impl Graph {
    pub fn op(&self, id: OpId) -> &Op {
        &self.dag[NodeIndex::new(id.index())]
    }

    pub fn ops(&self) -> impl ExactSizeIterator<Item = (OpId, &Op)> {
        self.dag.node_indices().map(|index| (op_id(index), &self.dag[index]))
    }

    pub fn calls(&self) -> impl Iterator<Item = (&Op, &Call)> {
        self.dag.node_weights().filter_map(|op| match &op.kind {
            OpKind::Call(call) => Some((op, call)),
            _ => None,
        })
    }

    pub fn body(&self, id: BodyId) -> &Body {
        &self.bodies[id.0 as usize]
    }

    pub fn bodies(&self) -> &[Body] {
        &self.bodies
    }

    /// Each of these has a lower id than `id`, so ids are a topological order.
    pub fn predecessors(&self, id: OpId) -> impl Iterator<Item = (OpId, Link)> {
        let edges = self.dag.edges_directed(NodeIndex::new(id.index()), petgraph::Incoming);
        edges.map(|edge| (op_id(edge.source()), *edge.weight()))
    }

    /// The op of `body` that is `op` or a block around it.
    pub fn enclosing(&self, mut op: OpId, body: BodyId) -> OpId {
        while self.op(op).body != body {
            op = self.body(self.op(op).body).owner.expect("`body` is around `op`");
        }
        op
    }

    /// The blocks around an op, innermost first.
    pub fn blocks_around(&self, op: OpId) -> impl Iterator<Item = OpId> {
        let owner = |op: &OpId| self.body(self.op(*op).body).owner;
        std::iter::successors(owner(&op), owner)
    }

    /// The `foreach` around an op that has `depth` others around it.
    pub fn foreach_at(&self, op: OpId, depth: usize) -> Option<OpId> {
        self.blocks_around(op).find(|block| {
            let Op { kind, body, .. } = self.op(*block);
            matches!(kind, OpKind::Foreach { .. }) && self.body(*body).depth == depth
        })
    }

    /// For each op, the call on whose node it runs; None for the run's home.
    ///
    /// A plan places only calls. A block goes with the first call inside it, the workflow's two
    /// ends to the home, and any other op to where its data is.
    pub fn anchors(&self) -> Vec<Option<OpId>> {
        let mut anchors = vec![None; self.ops().len()];
        for (call, _) in self.ops().filter(|(_, op)| matches!(op.kind, OpKind::Call(_))) {
            for op in [call].into_iter().chain(self.blocks_around(call)) {
                anchors[op.index()].get_or_insert(call);
            }
        }
        for (id, op) in self.ops() {
            let beside = match op.kind {
                OpKind::Start | OpKind::Finish(_) => self.body(op.body).owner,
                _ => self.predecessors(id).max_by_key(|&(from, link)| (link, from)).map(|e| e.0),
            };
            anchors[id.index()] = anchors[id.index()].or(beside.and_then(|op| anchors[op.index()]));
        }
        anchors
    }
}

pub(crate) fn op_id(index: NodeIndex) -> OpId {
    OpId(index.index() as u32)
}
