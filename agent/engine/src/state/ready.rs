//! The ops of one run that are ready, each with the step whose end led to it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use levada_proto::Mark;

use crate::types::Place;

#[derive(Default)]
pub(crate) struct Ready {
    queue: VecDeque<(Place, Mark)>,
    /// Costly ops that wait for the evaluation under way.
    deferred: VecDeque<(Place, Mark)>,
    /// Set while another thread evaluates one of the run's ops.
    evaluation: Option<Arc<()>>,
    /// True if the run is in `Engine::run_queue`.
    is_scheduled: bool,
}

impl Ready {
    pub fn push(&mut self, place: Place, cause: Mark) {
        self.queue.push_back((place, cause));
    }

    /// True if no op is ready or being evaluated.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.deferred.is_empty() && self.evaluation.is_none()
    }

    /// Takes the next op. The run has then left the run queue.
    pub fn pop(&mut self) -> Option<(Place, Mark)> {
        self.is_scheduled = false;
        let deferred = self.deferred.pop_front_if(|_| self.evaluation.is_none());
        deferred.or_else(|| self.queue.pop_front())
    }

    /// Returns true if the caller must now add the run to the run queue.
    pub fn schedule(&mut self) -> bool {
        let has_work =
            !self.queue.is_empty() || self.evaluation.is_none() && !self.deferred.is_empty();
        has_work && !std::mem::replace(&mut self.is_scheduled, true)
    }

    /// Returns the token that ties an evaluation to this run, or defers the op if one is under way.
    pub fn begin_evaluation(&mut self, place: &Place, cause: Mark) -> Option<Weak<()>> {
        if self.evaluation.is_some() {
            self.deferred.push_back((place.clone(), cause));
            return None;
        }
        Some(Arc::downgrade(self.evaluation.insert(Arc::default())))
    }

    /// Ends the evaluation under way. Returns false if the run was not waiting for the one that
    /// `waiter` belongs to.
    pub fn end_evaluation(&mut self, waiter: &Weak<()>) -> bool {
        self.evaluation.take_if(|own| Arc::as_ptr(own) == waiter.as_ptr()).is_some()
    }
}
