//! Goes through a graph as far as a run's records reach, and lists those that the rule keeps.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use levada_engine::run_value;
use levada_proto::{OpId, Scope, Value};
use levada_workflow::{BodyId, Formula, Graph, OpKind, Source, TimeSlice};

use super::digest::Digests;
use super::focus::Focus;
use super::stored::{Content, Stored};
use super::subject::{Read, Subject};
use super::survey::{Address, Past, Survey};
use crate::host::Host;
use crate::pacing::Pacer;
use crate::replay::layout;

/// The number of ops with no record after which the walk leaves a loop, since a loop may go on for
/// ever without a call.
const MAX_IDLE_OPS: u64 = 30_000_000;

pub(super) enum Purpose<'a> {
    Recovery,
    Redrive,
    /// Like `Redrive`, but also takes note of each step's arguments.
    Survey,
    /// A redrive that finds its records through a survey, and does the ops in `from` again.
    Match {
        earlier: &'a Survey,
        from: Option<Range<OpId>>,
    },
}

#[derive(Clone)]
pub(super) enum State {
    Unfinished,
    /// The op has finished with this value, which is null if the walk has no use for it.
    Done(Value),
    /// A call that has finished, whose value was left out.
    Omitted,
}

/// Where in the run a body is.
#[derive(Clone)]
pub(super) struct Position {
    pub scope: Scope,
    /// The enclosing items and iterations, as a survey numbers them. None inside an item that is
    /// new.
    pub path: Option<Scope>,
    /// True inside an item that has taken the place of one with another value.
    pub is_replacement: bool,
    /// The innermost enclosing `try` whose handler has begun. A survey's steps match only inside
    /// the same block.
    pub handled_by: Option<Arc<str>>,
    /// True inside a part of a `try` that is over, so none of it will be done again.
    pub is_settled: bool,
    /// The `try` of a `foreach` with `tolerate`, if the items that it has caught begin anew.
    pub retried: Option<OpId>,
}

/// One pass through a graph over a run's records, which calls nothing.
pub(super) struct Walk<'a, H: Host> {
    pub subject: &'a Subject<'a, H>,
    pub graph: &'a Graph,
    pub stored: &'a Stored,
    pub purpose: Purpose<'a>,
    /// The state of each op in the bodies that are open.
    pub states: Vec<State>,
    /// The records to keep, each under the key that it will have.
    pub wanted: Vec<(String, Content)>,
    /// The calls of open bodies whose records are of use only if their readers' are.
    pub omitted: Vec<Omitted>,
    pub survey: Survey,
    pub digests: Digests,
    /// The sum of a hash of each step met. It tells whether two walks met the same in a block.
    pub signature: u64,
    /// The number of steps met that may have been under way.
    pub interrupted: usize,
    pub failed_expressions: AtomicUsize,
    /// True if the `try` that the walk left last had begun a handler.
    pub was_handled: bool,
    /// The number of ops walked since the last record.
    pub idle_ops: u64,
    /// The name of each op, from `layout::names`. Empty unless the walk compares arguments.
    pub names: Vec<Arc<str>>,
    pub pacer: Pacer,
    /// The step that an inspection looks for. The walk ends there.
    pub focus: Option<Focus<'a>>,
    decides: Vec<bool>,
    orders: Vec<Arc<[OpId]>>,
}

impl<'a, H: Host> Walk<'a, H> {
    pub fn new(subject: &'a Subject<'a, H>, stored: &'a Stored, purpose: Purpose<'a>) -> Self {
        let graph = subject.graph();
        let compares = matches!(purpose, Purpose::Survey | Purpose::Match { .. });
        Self {
            subject,
            graph,
            stored,
            purpose,
            states: vec![State::Unfinished; graph.ops().len()],
            wanted: Vec::new(),
            omitted: Vec::new(),
            survey: Survey::default(),
            digests: Digests::default(),
            signature: 0,
            interrupted: 0,
            failed_expressions: 0.into(),
            was_handled: false,
            idle_ops: 0,
            names: if compares { layout::names(graph) } else { Vec::new() },
            pacer: Pacer::new(),
            focus: None,
            decides: layout::control_flow_ops(graph, None),
            orders: layout::orders(graph),
        }
    }

    pub fn focused_on(self, focus: Focus<'a>) -> Self {
        let decides = layout::control_flow_ops(self.graph, Some(focus.op));
        Self { decides, focus: Some(focus), ..self }
    }

    pub async fn finish(mut self) -> Read<(Vec<(String, Content)>, Survey)> {
        self.walk().await?;
        Ok((self.wanted, self.survey))
    }

    pub async fn walk(&mut self) -> Read<()> {
        let (scope, path) = (Scope::new(), Some(Scope::new()));
        let position = Position {
            scope,
            path,
            is_replacement: false,
            handled_by: None,
            is_settled: false,
            retried: None,
        };
        self.body(BodyId::ROOT, &position, self.subject.input.clone()).await.map(drop)
    }

    /// Walks a body, and returns its value if the records finish it.
    pub fn body<'b>(
        &'b mut self,
        body: BodyId,
        position: &'b Position,
        start: Value,
    ) -> BoxFuture<'b, Read<Option<Value>>> {
        Box::pin(async move {
            let (ops, omitted_before) = (self.orders[body.0 as usize].clone(), self.omitted.len());
            self.states[ops[0].index()] = State::Done(start);
            for &op in &ops[1..] {
                self.pacer.pace().await;
                self.idle_ops += 1;
                if self.graph.predecessors(op).all(|(before, _)| self.is_finished(before)) {
                    self.states[op.index()] = self.op(op, position).await?;
                }
            }
            self.settle_omitted(omitted_before);
            let is_finished = ops.iter().all(|op| self.is_finished(*op));
            let value = self.value_of(self.graph.body(body).finish());
            ops.iter().for_each(|op| self.states[op.index()] = State::Unfinished);
            Ok(is_finished.then_some(value))
        })
    }

    async fn op(&mut self, op: OpId, position: &Position) -> Read<State> {
        if self.has_found() {
            return Ok(State::Unfinished);
        } else if self.is_done_again(op) {
            self.sign(op, position, "again");
            return Ok(State::Unfinished);
        }
        let value = match &self.graph.op(op).kind {
            OpKind::Call(_) | OpKind::Sleep(_) | OpKind::Wait { .. } | OpKind::Child { .. } => {
                self.inspect_step(op, position).await?;
                return self.step(op, position).await;
            }
            OpKind::Compute(formula) | OpKind::Finish(formula) if self.needs_value(op) => {
                self.evaluate(formula, position, &Value::Null, false).await
            }
            OpKind::Start | OpKind::Compute(_) | OpKind::Finish(_) => Some(Value::Null),
            OpKind::Fail(_) | OpKind::Raise(_) => None,
            OpKind::Switch(cases) => self.switch(cases, position).await?,
            OpKind::Foreach { list, .. } => self.foreach(op, list, position).await?,
            OpKind::Loop { first, condition, body } => {
                self.repeat(op, first, condition, *body, position).await?
            }
            OpKind::Try(parts) => self.attempt(op, *parts, position).await?,
        };
        Ok(value.map_or(State::Unfinished, State::Done))
    }

    /// Evaluates a formula, or returns None if that fails. With `unpacks`, the outermost layer of
    /// the value is parsed.
    pub async fn evaluate(
        &self,
        formula: &Formula,
        position: &Position,
        state: &Value,
        unpacks: bool,
    ) -> Option<Value> {
        let unpack = move |value: Value, slice: &TimeSlice| match unpacks {
            true => slice.pay_to_unpack(&value).ok().and_then(|()| value.unpacked().ok().cloned()),
            false => Some(value),
        };
        let quick = TimeSlice::try_short(|slice| {
            let read = |source| self.read(source, position, state);
            unpack(formula.evaluate_within(&read, slice).ok()?, slice)
        });
        let value = match quick {
            Some(value) => value,
            None => {
                let evaluate = formula.bind(&|source| self.read(source, position, state));
                H::evaluate(move || unpack(evaluate().ok()?, &TimeSlice::unlimited())).await
            }
        };
        self.failed_expressions.fetch_add(value.is_none().into(), Relaxed);
        value
    }

    pub fn read(&self, source: Source, position: &Position, state: &Value) -> Value {
        match source {
            Source::Op(op) => self.value_of(op),
            Source::Index(depth) => Value::Int(position.scope[depth].into()),
            Source::State => state.clone(),
            Source::Run => run_value(self.subject.id, self.subject.head.scheduled_at),
            Source::Null => Value::Null,
        }
    }

    fn value_of(&self, op: OpId) -> Value {
        match &self.states[op.index()] {
            State::Done(value) => value.clone(),
            // The op's label stands for the value in the hash of its reader's arguments.
            State::Omitted => self.graph.op(op).label.as_str().into(),
            State::Unfinished => Value::Null,
        }
    }

    pub fn is_finished(&self, op: OpId) -> bool {
        !matches!(self.states[op.index()], State::Unfinished)
    }

    fn is_done_again(&self, op: OpId) -> bool {
        let Purpose::Match { from: Some(from), .. } = &self.purpose else { return false };
        // An op that gathers an earlier `parallel` lies among the step's own, and has that one's
        // label.
        let is_its_own = |own: Range<OpId>| from.start <= own.start;
        from.contains(&op)
            && self.graph.ops_of_step(&self.graph.op(op).label).is_some_and(is_its_own)
    }

    pub fn is_done_again_in(&self, body: BodyId) -> bool {
        let Purpose::Match { from: Some(from), .. } = &self.purpose else { return false };
        layout::ops_in(self.graph, body).contains(&from.start)
    }

    pub fn compares(&self) -> bool {
        !self.names.is_empty()
    }

    pub fn needs_value(&self, op: OpId) -> bool {
        self.compares() || self.decides[op.index()]
    }

    pub fn earlier(&self) -> Option<&'a Survey> {
        if let Purpose::Match { earlier, .. } = self.purpose { Some(earlier) } else { None }
    }

    /// Returns the redrive of the epoch that this walk is for.
    pub fn redrives(&self) -> u32 {
        self.subject.head.redrives + u32::from(!matches!(self.purpose, Purpose::Recovery))
    }

    /// Returns the step's address in a survey. None unless the walk compares arguments, and the
    /// position has a counterpart in a survey.
    pub fn address(&self, op: OpId, position: &Position) -> Option<Address> {
        Some((self.names.get(op.index())?.clone(), position.path.clone()?))
    }

    /// Adds to the signature what has been met of a step.
    pub fn sign(&mut self, op: OpId, position: &Position, what: impl std::hash::Hash) {
        use std::hash::BuildHasher;
        let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new();
        self.signature =
            self.signature.wrapping_add(hasher.hash_one((self.address(op, position), what)));
    }

    pub fn has_idled_too_long(&self) -> bool {
        self.idle_ops > MAX_IDLE_OPS
    }
}

/// A call whose value was left out of its record.
pub(super) struct Omitted {
    pub op: OpId,
    pub key: String,
    pub past: Past,
}
