//! An op whose expressions are too costly for the engine's thread, on its way to another and back.

use std::fmt;
use std::sync::{Arc, Weak};

use levada_proto::{Mark, OpId, Value};
use levada_workflow::{Source, TimeSlice};
use rustc_hash::FxHashMap;

use crate::Place;
use crate::decide::{Decision, Surroundings, decide};
use crate::routes::Routes;

/// Work for another thread. A run has one at a time on each node.
pub struct Evaluation {
    routes: Arc<Routes>,
    surroundings: Surroundings,
    values: FxHashMap<OpId, Value>,
    origin: Origin,
}

/// The result of an [`Evaluation`].
pub struct Evaluated {
    pub(crate) decision: Decision,
    pub(crate) origin: Origin,
}

pub(crate) struct Origin {
    pub place: Place,
    /// The step whose end made the op ready.
    pub cause: Mark,
    /// The run's state holds this for as long as it waits for the result.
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
        Self { values: values.collect(), routes: routes.clone(), surroundings, origin }
    }

    /// Does the work, which blocks. Returns None if its run no longer waits for it.
    pub fn run(self) -> Option<Box<Evaluated>> {
        let Self { routes, surroundings, values, origin } = self;
        if origin.waiter.strong_count() == 0 {
            return None;
        }
        let kind = &routes.graph().op(origin.place.op).kind;
        let value_of = |op| values[&op].clone();
        let decision = decide(kind, &surroundings, &value_of, &TimeSlice::unlimited());
        Some(Box::new(Evaluated { decision, origin }))
    }
}

impl fmt::Debug for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.origin.place.fmt(f)
    }
}

impl fmt::Debug for Evaluated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.origin.place.fmt(f)
    }
}
