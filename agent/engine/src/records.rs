//! Records that a step waits for. Under `step` durability a call's value goes to the home's disk
//! before any reader sees it, and a replay asks the home before it makes a call. Which records a
//! replay may use is settled before its epoch begins, by the home.

use std::fmt::Write;

use levada_proto::limits::INLINE_BYTES;
use levada_proto::peer::{FailureToken, MessageKind, RequestId};
use levada_proto::{Epoch, Failure, OpId, Value};
use levada_workflow::{Graph, OpKind};

use crate::actions::{Action, Notice};
use crate::evaluation::Evaluation;
use crate::state::{Engine, OpenCall, Stage};
use crate::types::{CallId, Outcome, Place, Recall};

/// Returns the key of a step's record within its run. The key uses the step's label, and not its
/// op, which another release may number otherwise.
pub fn step_key(graph: &Graph, op: OpId, scope: &[u32]) -> String {
    let mut key = graph.op(op).label.clone();
    scope.iter().for_each(|entry| _ = write!(key, ".{entry}"));
    key
}

impl Engine {
    /// Sends a value to the home to be recorded. The op goes on when the home has answered.
    pub(crate) fn record(&mut self, place: Place, value: Value) {
        let Place { op, scope, .. } = place.clone();
        let request = self.await_home(OpenCall::new(place, value.clone(), Stage::Recording));
        self.send(request.epoch.home, MessageKind::Record { request, op, scope }, value);
    }

    /// Asks the home for a step's record. `arguments` may have failed for want of a value that was
    /// left out of its record. That is no failure if the call is on record itself.
    pub(crate) fn recall(&mut self, place: Place, arguments: Outcome) {
        let Place { op, scope, .. } = place.clone();
        let (arguments, failure_token) = match arguments {
            Ok(arguments) => (arguments, None),
            Err(failure) => (Value::Null, Some(FailureToken::Failed(failure.into()))),
        };
        let request = self.await_home(OpenCall {
            failure_token,
            ..OpenCall::new(place, arguments, Stage::Recalling)
        });
        self.tell(request.epoch.home, MessageKind::Recall { request, op, scope });
    }

    /// Passes a step's request to the run's task, as a notice. Called only at the home, which takes
    /// no record from an epoch that has closed.
    pub(crate) fn ask_home(
        &mut self,
        request: RequestId,
        op: OpId,
        scope: &[u32],
        notice: impl FnOnce(String) -> Notice,
    ) {
        let Some(run) = self.run_or_closing(request.epoch) else { return };
        let (id, step) = (run.context.run, step_key(run.routes.graph(), op, scope));
        self.actions.push_back(Action::Notice(id, notice(step)));
    }

    pub(crate) fn answer(&mut self, request: RequestId, kind: MessageKind, value: Option<Value>) {
        if self.runs.contains_key(&request.epoch) {
            self.send(request.node, kind, value.unwrap_or_default());
        }
    }

    /// Takes the answer to a recall, or to a record. A record that was written is answered
    /// `Missing`.
    pub(crate) fn hear_home(&mut self, request: RequestId, answer: Result<Recall, Box<Failure>>) {
        let id = CallId(request.call);
        // Since a restart, the id may be another call's.
        let is_awaited = |call: &OpenCall| {
            call.place.epoch == request.epoch
                && matches!(call.stage, Stage::Recording | Stage::Recalling)
        };
        let Some(call) = self.calls.get(&id).filter(|call| is_awaited(call)) else { return };
        let routes = self.runs[&call.place.epoch].routes.clone();
        let is_try = matches!(routes.graph().op(call.place.op).kind, OpKind::Try(_));
        if is_try
            && let Ok(Recall::Found(record)) = &answer
            && record.unpacking_cost() > INLINE_BYTES as u64
        {
            let evaluation = Evaluation::unpack(request, record.clone());
            return self.actions.push_back(Action::Evaluate(Box::new(evaluation)));
        }
        let Some(call) = self.close_call(id) else { return };
        let (place, was_recall) = (call.place.clone(), matches!(call.stage, Stage::Recalling));
        self.cause = call.after;
        if is_try {
            return self.resume_try(&routes, place, was_recall, answer);
        }
        match answer {
            Err(refusal) => self.fail_step(&routes, place, refusal),
            Ok(Recall::Found(value)) => {
                // A recorded value comes from an earlier execution, which then is the cause.
                self.cause = place.mark();
                self.end_op(&routes, place, Ok(value))
            }
            Ok(Recall::Missing(_)) if !was_recall => self.end_op(&routes, place, Ok(call.kept)),
            Ok(Recall::Missing(former_id)) => {
                match (self.runs[&place.epoch].cancellation(&place), &call.failure_token) {
                    (Some(reason), _) => {
                        self.end_op(&routes, place, Err(FailureToken::Stopped(reason)))
                    }
                    (None, Some(failure_token)) => self.fail_step(
                        &routes,
                        place,
                        Box::new(Failure::clone(failure_token.failure())),
                    ),
                    (None, None) => self.begin_call(&routes, OpenCall { former_id, ..call }),
                }
            }
        }
    }

    pub(crate) fn await_home(&mut self, call: OpenCall) -> RequestId {
        let (epoch, id) = (call.place.epoch, self.open_call(call));
        self.request(epoch, id)
    }

    pub(crate) fn request(&self, epoch: Epoch, CallId(call): CallId) -> RequestId {
        RequestId { epoch, plan: self.runs[&epoch].context.plan, node: self.node(), call }
    }
}
