//! An op whose expressions are too costly for the engine's thread, on its way to another and back.

use std::fmt;
use std::sync::{Arc, Weak};

use levada_proto::peer::RequestId;
use levada_proto::{Mark, OpId, Value};
use levada_workflow::{Source, TimeSlice};
use rustc_hash::FxHashMap;

use crate::decide::{Decision, Surroundings, decide};
use crate::routes::Routes;
use crate::types::Place;

/// Work for another thread. Each node evaluates at most one op of a run in this way at a time.
pub struct Evaluation(Work);

enum Work {
    Decide(Box<Op>),
    /// Parses the record of a `try`, which the home has found.
    Unpack(RequestId, Value),
}

/// An op, with all that its expressions read.
struct Op {
    routes: Arc<Routes>,
    surroundings: Surroundings,
    values: FxHashMap<OpId, Value>,
    origin: Origin,
}

/// The result of an [`Evaluation`].
pub struct Evaluated(pub(crate) Finding);

pub(crate) enum Finding {
    Decided(Decision, Origin),
    Unpacked(RequestId, Value),
}

pub(crate) struct Origin {
    pub place: Place,
    /// The step whose end made the op ready.
    pub cause: Mark,
    /// A token that the run's state keeps alive for as long as it waits for the result.
    pub waiter: Weak<()>,
}

impl Evaluation {
    pub(crate) fn new(
        routes: &Arc<Routes>,
        surroundings: Surroundings,
        value_of: impl Fn(OpId) -> Value,
        origin: Origin,
    ) -> Self {
        let formulas = routes.graph().op(origin.place.op).kind.formulas();
        let sources = formulas.into_iter().flat_map(|formula| formula.sources());
        let values = sources.filter_map(|source| match *source {
            Source::Op(op) => Some((op, value_of(op))),
            _ => None,
        });
        let op = Op { values: values.collect(), routes: routes.clone(), surroundings, origin };
        Self(Work::Decide(Box::new(op)))
    }

    pub(crate) fn unpack(request: RequestId, record: Value) -> Self {
        Self(Work::Unpack(request, record))
    }

    /// Does the work, which blocks. Returns None if its run no longer waits for it.
    pub fn run(self) -> Option<Box<Evaluated>> {
        let finding = match self.0 {
            Work::Decide(op) if op.origin.waiter.strong_count() == 0 => return None,
            Work::Decide(op) => {
                let kind = &op.routes.graph().op(op.origin.place.op).kind;
                let value_of = |read| op.values[&read].clone();
                let decision = decide(kind, &op.surroundings, &value_of, &TimeSlice::unlimited());
                Finding::Decided(decision, op.origin)
            }
            Work::Unpack(request, record) => {
                Finding::Unpacked(request, record.unpacked().cloned().unwrap_or_default())
            }
        };
        Some(Box::new(Evaluated(finding)))
    }
}

impl fmt::Debug for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Work::Decide(op) => op.origin.place.fmt(f),
            Work::Unpack(request, _) => request.fmt(f),
        }
    }
}

impl fmt::Debug for Evaluated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Finding::Decided(_, origin) => origin.place.fmt(f),
            Finding::Unpacked(request, _) => request.fmt(f),
        }
    }
}
