//! Calls of functions: their timeouts and retries.

use std::sync::Arc;
use std::time::Duration;

use levada_proto::peer::{FailureToken, RunContext};
use levada_proto::{Durability, Failure, FailureKind, Value};
use levada_workflow::Retry;

use crate::actions::{Action, Call, CallSource};
use crate::failures::locate;
use crate::routes::Routes;
use crate::state::{Engine, OpenCall, Stage, Timer, call_settings};
use crate::types::{CallId, Cancelled, Lineage, Outcome, Place};

impl Engine {
    /// Begins one attempt of a call, with `call.kept` as its arguments.
    pub(crate) fn begin_call(&mut self, routes: &Routes, call: OpenCall) {
        let OpenCall { place, kept: arguments, attempt, former_id, .. } = call;
        let may_retry = attempt < call_settings(routes, place.op).retry.attempts;
        let kept = if may_retry { arguments.clone() } else { Value::Null };
        let queued = OpenCall::new(place.clone(), kept, Stage::Queued);
        let id = self.open_call(OpenCall { attempt, former_id: former_id.clone(), ..queued });
        let call = Call { attempt, former_id, ..self.new_call(routes, id, place, arguments) };
        self.actions.push_back(Action::Call(call));
    }

    /// Describes the first attempt at a call, with this node's lease for its run.
    pub(crate) fn new_call(
        &mut self,
        routes: &Routes,
        id: CallId,
        place: Place,
        arguments: Value,
    ) -> Call {
        let &levada_workflow::Call { function, timeout, .. } = call_settings(routes, place.op);
        let RunContext { run, redrives, id_redrives, plan, span, term, .. } =
            self.runs[&place.epoch].context;
        Call {
            id,
            run,
            id_redrives,
            former_id: None,
            plan,
            function,
            attempt: 1,
            timeout,
            arguments,
            lineage: Lineage { after: self.cause, span, redrives },
            lease: self.lease_from((place.epoch.home, term)),
            place,
            queued_for: Duration::ZERO,
            source: CallSource::Own,
            cancelled: Cancelled::default(),
        }
    }

    pub(crate) fn call_started(&mut self, id: CallId) {
        let Some(call) = self.calls.get_mut(&id).filter(|call| !call.is_stopping()) else { return };
        let timeout = call_settings(&self.runs[&call.place.epoch].routes, call.place.op).timeout;
        let until = self.now.saturating_add(timeout);
        call.stage = Stage::Running { until };
        self.timers.insert((until, Timer::Call(id)));
    }

    pub(crate) fn call_requeued(&mut self, id: CallId) {
        if self.calls.get(&id).is_some_and(|call| !call.is_stopping()) {
            self.set_stage(id, Stage::Queued);
        }
    }

    /// Ends the call's op with its value, or retries or fails the call. Under `step` durability the
    /// op ends only once the home has recorded the value.
    pub(crate) fn call_ended(&mut self, id: CallId, outcome: Outcome) {
        let Some(call) = self.close_call(id) else { return self.call_stopped(id) };
        self.cause = call.place.mark();
        let run = &self.runs[&call.place.epoch];
        let (routes, durability) = (run.routes.clone(), run.context.durability);
        if let Some(failure_token) = call.failure_token.clone() {
            return self.end_op(&routes, call.place, Err(failure_token));
        }
        let mut failure = match outcome {
            _ if call.is_stopping() => timed_out(&routes, &call),
            Ok(value) if durability == Durability::Step => return self.record(call.place, value),
            Ok(value) => {
                if durability == Durability::Run {
                    let took = call.time_running(&routes, self.now);
                    self.record_behind(&routes, &call.place, &value, took);
                }
                return self.end_op(&routes, call.place, Ok(value));
            }
            Err(failure) => failure,
        };
        let retry = &call_settings(&routes, call.place.op).retry;
        if should_retry(retry, call.attempt, &failure) {
            let until = self.now.saturating_add(backoff(retry, call.attempt, self.jitter.f64()));
            self.cause = call.after;
            let stage = Stage::BackingOff { until };
            let id = self.open_call(OpenCall { stage, offload: None, ..call });
            self.timers.insert((until, Timer::Call(id)));
        } else {
            failure.attempts = call.attempt;
            self.fail_step(&routes, call.place, failure);
        }
    }

    pub(crate) fn call_timer(&mut self, id: CallId) {
        let Some(OpenCall { stage, place, .. }) = self.calls.get(&id) else { return };
        let routes = self.runs[&place.epoch].routes.clone();
        if let Stage::Running { .. } = stage {
            self.time_out(&routes, id);
        } else if let Some(call) = self.close_call(id) {
            self.cause = call.after;
            self.begin_call(&routes, OpenCall { attempt: call.attempt + 1, ..call });
        }
    }

    fn time_out(&mut self, routes: &Routes, id: CallId) {
        let OpenCall { ref place, attempt, .. } = self.calls[&id];
        let mut failure = timed_out(routes, &self.calls[&id]);
        if routes.graph().guards(place.op).next().is_none() {
            self.cancel_attempt(id);
            return self.call_ended(id, Err(failure));
        }
        // No handler may run beside the call, so its op ends only once it has stopped. Its siblings
        // can stop at once.
        if should_retry(&call_settings(routes, place.op).retry, attempt, &failure) {
            self.set_stage(id, Stage::Stopping);
            return self.cancel_attempt(id);
        }
        failure.attempts = attempt;
        let (failure, place) = (locate(routes, place, failure).into(), place.clone());
        self.stop_call(routes, id, FailureToken::Failed(Arc::clone(&failure)));
        self.raise(routes, &place, failure);
    }

    /// Stops a call. Its op ends with `failure_token` once nothing is running for it, unless it has
    /// its value already.
    pub(crate) fn stop_call(&mut self, routes: &Routes, id: CallId, failure_token: FailureToken) {
        let Some(call) = self.calls.get_mut(&id).filter(|call| call.failure_token.is_none()) else {
            return;
        };
        match call.stage {
            Stage::Queued | Stage::Running { .. } => {
                call.failure_token = Some(failure_token);
                self.set_stage(id, Stage::Stopping);
                self.cancel_attempt(id);
            }
            Stage::BackingOff { .. } => {
                let place = call.place.clone();
                self.close_call(id);
                self.end_op(routes, place, Err(failure_token));
            }
            Stage::Waiting => {
                call.failure_token = Some(failure_token);
                let epoch = call.place.epoch;
                self.withdraw(epoch, id);
            }
            Stage::Stopping => call.failure_token = Some(failure_token),
            Stage::Recalling | Stage::Recording => {}
        }
    }

    /// Moves a call to another stage, and removes its timeout if it was running.
    fn set_stage(&mut self, id: CallId, stage: Stage) {
        let before = self.calls.get_mut(&id).map(|call| std::mem::replace(&mut call.stage, stage));
        if let Some(Stage::Running { until }) = before {
            self.timers.remove(&(until, Timer::Call(id)));
        }
    }

    /// Cancels a call whose epoch is over.
    pub(crate) fn cancel_call(&mut self, routes: &Routes, id: CallId) {
        let Some(OpenCall { stage, place, offload, .. }) = self.close_call(id) else { return };
        match stage {
            // The helper hears of the epoch's end from the home, and answers for the call.
            _ if offload.is_some() => return,
            Stage::Queued | Stage::Running { .. } => self.actions.push_back(Action::CancelCall(id)),
            Stage::Stopping => {}
            _ => return,
        }
        if routes.graph().guards(place.op).next().is_some() {
            self.closings.note_stopping(id, place.epoch);
        }
    }

    /// Adds a call to the table of open calls, under a new id.
    pub(crate) fn open_call(&mut self, call: OpenCall) -> CallId {
        let id = self.new_call_id();
        let run = self.runs.get_mut(&call.place.epoch).expect("a call's run is live");
        run.calls.insert((call.place.scope.clone(), id));
        self.calls.insert(id, OpenCall { after: self.cause, ..call });
        id
    }

    /// Removes a call from the table of open calls, with its timer.
    pub(crate) fn close_call(&mut self, id: CallId) -> Option<OpenCall> {
        let call = self.calls.remove(&id)?;
        if let Stage::Running { until } | Stage::BackingOff { until } = call.stage {
            self.timers.remove(&(until, Timer::Call(id)));
        }
        if let Some(run) = self.runs.get_mut(&call.place.epoch) {
            run.calls.remove(&(call.place.scope.clone(), id));
        }
        Some(call)
    }
}

fn timed_out(routes: &Routes, call: &OpenCall) -> Box<Failure> {
    let message = format!(
        "the call did not end within its `timeout` of {:?}",
        call_settings(routes, call.place.op).timeout
    );
    let trace = call.trace.as_deref().map(String::from);
    Box::new(Failure { trace, ..*Failure::new(FailureKind::Timeout, message) })
}

/// True if the retry policy allows another attempt after this failure.
fn should_retry(retry: &Retry, attempts_made: u32, failure: &Failure) -> bool {
    let matches = |name: &String| name == failure.kind.name() || failure.types.contains(name);
    attempts_made < retry.attempts
        && retry.errors.as_ref().is_none_or(|names| names.iter().any(matches))
}

/// Returns the delay before the next attempt. It doubles with each attempt, and `chance` (0 to 1)
/// adds up to half as much again, within `max_backoff`.
fn backoff(retry: &Retry, attempts_made: u32, chance: f64) -> Duration {
    let doubled = retry.backoff.saturating_mul(2u32.saturating_pow(attempts_made - 1));
    let delay = doubled.min(retry.max_backoff);
    delay.saturating_add(delay.mul_f64(chance / 2.0)).min(retry.max_backoff)
}
