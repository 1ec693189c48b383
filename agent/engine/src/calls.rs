//! Calls of functions: their timeouts and retries.

use std::time::Duration;

use levada_proto::peer::Ticket;
use levada_proto::{Durability, Failure, FailureKind, OpId, Value};
use levada_workflow::{OpKind, Retry};

use crate::routes::Routes;
use crate::{Action, Call, CallId, Engine, Outcome, Place, Time, Timer};

pub(crate) struct OpenCall {
    pub place: Place,
    /// Its arguments while another attempt may follow, and its value while that is being recorded.
    pub kept: Value,
    pub attempt: u32,
    pub stage: Stage,
}

#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Recalling,
    Queued,
    Running { until: Time },
    BackingOff { until: Time },
    Recording,
}

impl Engine {
    pub(crate) fn begin_call(
        &mut self,
        routes: &Routes,
        place: Place,
        arguments: Value,
        attempt: u32,
    ) {
        let &levada_workflow::Call { function, timeout, ref retry, .. } =
            settings(routes, place.op);
        let kept = if attempt < retry.attempts { arguments.clone() } else { Value::Null };
        let id =
            self.open_call(OpenCall { place: place.clone(), kept, attempt, stage: Stage::Queued });
        let Ticket { run, round, plan, .. } = self.runs[&place.epoch].ticket;
        let call = Call { id, run, round, plan, function, place, attempt, timeout, arguments };
        self.actions.push_back(Action::Call(call));
    }

    pub(crate) fn call_started(&mut self, id: CallId) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let timeout = settings(&self.runs[&call.place.epoch].routes, call.place.op).timeout;
        let until = self.now.saturating_add(timeout);
        call.stage = Stage::Running { until };
        self.timers.insert((until, Timer::Call(id)));
    }

    pub(crate) fn call_requeued(&mut self, id: CallId) {
        let stage =
            self.calls.get_mut(&id).map(|call| std::mem::replace(&mut call.stage, Stage::Queued));
        if let Some(Stage::Running { until }) = stage {
            self.timers.remove(&(until, Timer::Call(id)));
        }
    }

    pub(crate) fn call_ended(&mut self, id: CallId, outcome: Outcome) {
        let Some(call) = self.close_call(id) else { return };
        let routes = self.runs[&call.place.epoch].routes.clone();
        let mut failure = match outcome {
            Ok(value) if routes.workflow.durability == Durability::Step => {
                return self.record(call, value);
            }
            Ok(value) => return self.end_op(&routes, call.place, value),
            Err(failure) => failure,
        };
        let retry = &settings(&routes, call.place.op).retry;
        if call.attempt < retry.attempts && covers(retry, &failure) {
            let until = self.now.saturating_add(backoff(retry, call.attempt, self.jitter.f64()));
            let id = self.open_call(OpenCall { stage: Stage::BackingOff { until }, ..call });
            self.timers.insert((until, Timer::Call(id)));
        } else {
            failure.attempts = call.attempt;
            self.fail_step(&routes, &call.place, failure);
        }
    }

    pub(crate) fn call_timer(&mut self, id: CallId) {
        let Some(OpenCall { stage, place, .. }) = self.calls.get(&id) else { return };
        let routes = self.runs[&place.epoch].routes.clone();
        if let Stage::Running { .. } = stage {
            let timeout = settings(&routes, place.op).timeout;
            self.actions.push_back(Action::CancelCall(id));
            let message = format!("the call did not end within its `timeout` of {timeout:?}");
            self.call_ended(id, Err(Failure::new(FailureKind::Timeout, message)));
        } else if let Some(OpenCall { place, kept, attempt, .. }) = self.close_call(id) {
            self.begin_call(&routes, place, kept, attempt + 1);
        }
    }

    pub(crate) fn cancel_call(&mut self, id: CallId) {
        if let Some(OpenCall { stage: Stage::Queued | Stage::Running { .. }, .. }) =
            self.close_call(id)
        {
            self.actions.push_back(Action::CancelCall(id));
        }
    }

    pub(crate) fn open_call(&mut self, call: OpenCall) -> CallId {
        self.next_call += 1;
        let id = CallId(self.next_call);
        self.runs.get_mut(&call.place.epoch).expect("a call's run is live").calls.insert(id);
        self.calls.insert(id, call);
        id
    }

    pub(crate) fn close_call(&mut self, id: CallId) -> Option<OpenCall> {
        let call = self.calls.remove(&id)?;
        if let Stage::Running { until } | Stage::BackingOff { until } = call.stage {
            self.timers.remove(&(until, Timer::Call(id)));
        }
        if let Some(run) = self.runs.get_mut(&call.place.epoch) {
            run.calls.remove(&id);
        }
        Some(call)
    }
}

fn settings(routes: &Routes, op: OpId) -> &levada_workflow::Call {
    match &routes.graph().op(op).kind {
        OpKind::Call(call) => call,
        _ => unreachable!("only a call op makes calls"),
    }
}

fn covers(retry: &Retry, failure: &Failure) -> bool {
    let matches = |name: &String| name == failure.kind.name() || failure.types.contains(name);
    retry.errors.as_ref().is_none_or(|names| names.iter().any(matches))
}

/// From the doubled delay to half as much again, by `chance`.
fn backoff(retry: &Retry, attempts_made: u32, chance: f64) -> Duration {
    let doubled = retry.backoff.saturating_mul(2u32.saturating_pow(attempts_made - 1));
    let delay = doubled.min(retry.max_backoff);
    delay.saturating_add(delay.mul_f64(chance / 2.0)).min(retry.max_backoff)
}
