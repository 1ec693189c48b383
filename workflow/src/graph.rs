//! A compiled workflow.
//!
//! Steps become ops in bodies. The workflow, each `foreach` and `loop`, each case of a `switch` and
//! each part of a `try` is one body: a DAG from a `Start` to a `Finish`, in which every op ends
//! exactly once each time the body is opened. `steps` and `parallel` leave only edges behind.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::{OpId, Scope, Value};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use crate::Retry;
use crate::expr::{Expression, TimeSlice};
use crate::tolerance::Tolerance;

#[derive(Debug, Default)]
pub struct Graph {
    pub(crate) dag: DiGraph<Op, Link>,
    pub(crate) bodies: Vec<Body>,
    pub(crate) outer_try: Option<OpId>,
    /// The ops that were made while each step was lowered, by the step's label.
    pub(crate) steps: HashMap<String, Range<OpId>>,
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
    /// The length of its scopes: the number of `foreach`, `loop` and `try` blocks around its ops.
    pub depth: usize,
    /// The innermost part of a `try` that is this body or contains it. It catches this body's
    /// failures.
    pub guard: Option<BodyId>,
    pub is_finally: bool,
    /// True if a `finally` lies somewhere inside it.
    pub holds_finally: bool,
    /// Its ops, from its `Start` to its `Finish`.
    pub ops: Vec<OpId>,
}

impl Body {
    pub fn start(&self) -> OpId {
        self.ops[0]
    }

    pub fn finish(&self) -> OpId {
        self.ops[self.ops.len() - 1]
    }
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
    /// Its name in errors and metrics.
    pub label: String,
    pub body: BodyId,
    /// Its place in its body's `ops`.
    pub position: usize,
    pub kind: OpKind,
}

#[derive(Debug)]
pub enum OpKind {
    /// Begins a body. Its value is the run's input, an item, a loop's state or `error`.
    Start,
    Call(Call),
    Compute(Formula),
    Fail(Formula),
    /// Raises a caught error again, as `fail: ${ error }` does.
    Raise(Formula),
    Switch(Vec<Case>),
    Foreach {
        list: Formula,
        concurrency: Option<u32>,
        tolerance: Option<Tolerance>,
        body: BodyId,
    },
    Loop {
        first: Formula,
        condition: Formula,
        body: BodyId,
    },
    Try(Try),
    Sleep(Formula),
    Wait {
        signal: Formula,
        timeout: Option<Formula>,
    },
    Child {
        workflow: Arc<str>,
        input: Formula,
    },
    /// Gives the body's value to its owner.
    Finish(Formula),
}

impl OpKind {
    pub fn formulas(&self) -> Vec<&Formula> {
        match self {
            Self::Start | Self::Try(_) => vec![],
            Self::Switch(cases) => cases.iter().filter_map(|case| case.when.as_ref()).collect(),
            Self::Loop { first, condition, .. } => vec![first, condition],
            Self::Wait { signal, timeout } => [signal].into_iter().chain(timeout).collect(),
            Self::Call(Call { arguments: formula, .. })
            | Self::Compute(formula)
            | Self::Fail(formula)
            | Self::Raise(formula)
            | Self::Foreach { list: formula, .. }
            | Self::Sleep(formula)
            | Self::Child { input: formula, .. }
            | Self::Finish(formula) => vec![formula],
        }
    }

    /// Returns the bodies that a block may open, in the order of their ops.
    pub fn bodies(&self) -> Vec<BodyId> {
        match self {
            Self::Switch(cases) => cases.iter().map(|case| case.body).collect(),
            Self::Foreach { body, .. } | Self::Loop { body, .. } => vec![*body],
            Self::Try(Try { body, catch, finally }) => {
                [Some(*body), *catch, *finally].into_iter().flatten().collect()
            }
            _ => Vec::new(),
        }
    }

    /// Returns true if it waits for something that the run's home keeps, and so runs there.
    pub fn waits_at_home(&self) -> bool {
        matches!(self, Self::Sleep(_) | Self::Wait { .. } | Self::Child { .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Try {
    pub body: BodyId,
    pub catch: Option<BodyId>,
    pub finally: Option<BodyId>,
}

#[derive(Debug)]
pub struct Call {
    /// An index into the workflow's functions.
    pub function: usize,
    pub arguments: Formula,
    pub timeout: Duration,
    pub retry: Retry,
    pub estimate: Option<Estimate>,
}

/// The author's estimate for a step, from which the first plan is made.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// The duration of one call.
    pub time: Duration,
    /// The size of one call's value.
    pub bytes: u64,
    /// The number of calls in one run.
    pub calls: u32,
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

/// Where a formula gets the value of one of its names.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Op(OpId),
    /// The scope's entry at this index, which is the index of a `foreach` item.
    Index(usize),
    /// A loop's state, as its `while` sees it.
    State,
    /// The map `run`.
    Run,
    /// The value of a block with no steps.
    Null,
}

impl Formula {
    /// Computes its value, however long that takes. An error is a sentence for the workflow's
    /// author.
    pub fn evaluate(&self, read: &dyn Fn(Source) -> Value) -> Result<Value, String> {
        self.evaluate_within(read, &TimeSlice::unlimited())
    }

    /// Computes its value, or fails when the slice is used up.
    pub fn evaluate_within(
        &self,
        read: &dyn Fn(Source) -> Value,
        slice: &TimeSlice,
    ) -> Result<Value, String> {
        self.expression.evaluate(&|slot| read(self.sources[slot]), slice)
    }

    /// Reads its sources now, and returns work that any thread can do to compute its value.
    pub fn bind(
        &self,
        read: &dyn Fn(Source) -> Value,
    ) -> impl FnOnce() -> Result<Value, String> + Send + use<> {
        let values: Vec<Value> = self.sources.iter().copied().map(read).collect();
        let expression = self.expression.clone();
        move || expression.evaluate(&|slot| values[slot].clone(), &TimeSlice::unlimited())
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Returns a text that is equal for two formulas of this process if they compute alike from
    /// their sources.
    pub fn form(&self) -> String {
        format!("{:?}", self.expression)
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

    /// Lists the ops that `id` waits for. Each has a lower id, so ids are a topological order.
    pub fn predecessors(&self, id: OpId) -> impl Iterator<Item = (OpId, Link)> {
        let edges = self.dag.edges_directed(NodeIndex::new(id.index()), petgraph::Incoming);
        edges.map(|edge| (op_id(edge.source()), *edge.weight()))
    }

    /// Returns the call that reads this op, if that is in the same body and nothing else waits for
    /// the op.
    pub fn sole_reader(&self, id: OpId) -> Option<OpId> {
        let mut edges = self.dag.edges_directed(NodeIndex::new(id.index()), petgraph::Outgoing);
        let only = edges.next().filter(|edge| *edge.weight() == Link::Data)?;
        let reader = &self.dag[only.target()];
        let is_near = reader.body == self.op(id).body && matches!(reader.kind, OpKind::Call(_));
        (is_near && edges.next().is_none()).then(|| op_id(only.target()))
    }

    /// Returns the ops of the step with this label, and of the steps inside it. Among them may be a
    /// `Compute` that gathers the values of an earlier `parallel`.
    pub fn ops_of_step(&self, label: &str) -> Option<Range<OpId>> {
        self.steps.get(label).cloned()
    }

    /// Returns the op of `body` that is `op` or a block around it.
    pub fn enclosing(&self, mut op: OpId, body: BodyId) -> OpId {
        while self.op(op).body != body {
            op = self.body(self.op(op).body).owner.expect("`body` is around `op`");
        }
        op
    }

    /// Lists the blocks around an op, innermost first.
    pub fn blocks_around(&self, op: OpId) -> impl Iterator<Item = OpId> {
        let owner = |op: &OpId| self.body(self.op(*op).body).owner;
        std::iter::successors(owner(&op), owner)
    }

    /// Lists the `foreach` blocks around an op, outermost first.
    pub fn foreach_blocks(&self, op: OpId) -> impl Iterator<Item = OpId> + use<> {
        let is_foreach = |block: &OpId| matches!(self.op(*block).kind, OpKind::Foreach { .. });
        self.blocks_around(op).filter(is_foreach).collect::<Vec<_>>().into_iter().rev()
    }

    /// Splits one of an op's scopes into the item of each `foreach` around it, and the iteration of
    /// each `loop`.
    pub fn items_and_iterations(&self, op: OpId, scope: &[u32]) -> (Scope, Scope) {
        let (mut items, mut iterations) = (Scope::new(), Scope::new());
        for block in self.blocks_around(op) {
            match self.op(block).kind {
                OpKind::Foreach { .. } => items.insert(0, scope[self.depth(block)]),
                OpKind::Loop { .. } => iterations.insert(0, scope[self.depth(block)]),
                _ => {}
            }
        }
        (items, iterations)
    }

    /// Returns the `foreach` around an op that has `depth` others around it.
    pub fn foreach_at(&self, op: OpId, depth: usize) -> Option<OpId> {
        self.foreach_blocks(op).nth(depth)
    }

    /// Returns the length of an op's scopes. For a block, that is also the index of the entry that
    /// it adds to those inside.
    pub fn depth(&self, op: OpId) -> usize {
        self.body(self.op(op).body).depth
    }

    /// Lists the parts of `try` blocks around an op, innermost first.
    pub fn guards(&self, op: OpId) -> impl Iterator<Item = BodyId> {
        let of = |op: OpId| self.body(self.op(op).body).guard;
        std::iter::successors(of(op), move |guard| of(self.body(*guard).owner?))
    }

    /// Returns the `try` around all the steps. A workflow with a `finally` or an `on_failure` has
    /// one, so that it can be unwound. The `finally` of that `try` is the workflow's `on_failure`.
    pub fn outer_try(&self) -> Option<OpId> {
        self.outer_try
    }

    /// Returns for each op the call on whose node it runs, or None for the run's home.
    ///
    /// A plan places only calls. A block goes with the first call inside it, the workflow's two
    /// ends and what waits to the home, and any other op to where its data is.
    pub fn anchors(&self) -> Vec<Option<OpId>> {
        let mut anchors = vec![None; self.ops().len()];
        for (call, _) in self.ops().filter(|(_, op)| matches!(op.kind, OpKind::Call(_))) {
            let blocks = self.blocks_around(call).filter(|block| Some(*block) != self.outer_try);
            for op in [call].into_iter().chain(blocks) {
                anchors[op.index()].get_or_insert(call);
            }
        }
        for (id, op) in self.ops() {
            let beside = match op.kind {
                OpKind::Start | OpKind::Finish(_) => self.body(op.body).owner,
                _ if op.kind.waits_at_home() => None,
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
