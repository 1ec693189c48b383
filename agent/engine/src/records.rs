//! `step` durability: a call's value goes to the home's disk before any reader sees it, and a replay
//! asks the home before it makes a call.

use std::fmt::Write;

use levada_proto::peer::{Halt, News, Receipt};
use levada_proto::{Epoch, Failure, OpId, Value};
use levada_workflow::OpKind;

use crate::calls::{OpenCall, Stage};
use crate::{Action, CallId, Engine, Notice, Place};

impl Engine {
    pub(crate) fn record(&mut self, place: Place, value: Value) {
        let Place { op, scope, .. } = place.clone();
        let receipt = self.await_home(OpenCall::new(place, value.clone(), Stage::Recording));
        self.send(receipt.epoch.home, News::Record { receipt, op, scope }, value);
    }

    pub(crate) fn recall(&mut self, place: Place, arguments: Value) {
        let Place { op, scope, .. } = place.clone();
        let receipt = self.await_home(OpenCall::new(place, arguments, Stage::Recalling));
        self.tell(receipt.epoch.home, News::Recall { receipt, op, scope });
    }

    /// Only at the home, which takes no record from an epoch that is over.
    pub(crate) fn ask_home(
        &mut self,
        receipt: Receipt,
        op: OpId,
        scope: &[u32],
        notice: impl FnOnce(String) -> Notice,
    ) {
        let Some(run) = self.runs.get(&receipt.epoch) else { return };
        // By the step's id, which is stored, and not by its op, which another release may number otherwise.
        let mut step = run.routes.graph().op(op).label.clone();
        scope.iter().for_each(|item| _ = write!(step, ".{item}"));
        self.actions.push_back(Action::Notice(run.ticket.run, notice(step)));
    }

    pub(crate) fn answer(&mut self, receipt: Receipt, news: News, value: Option<Value>) {
        if self.runs.contains_key(&receipt.epoch) {
            self.send(receipt.node, news, value.unwrap_or_default());
        }
    }

    pub(crate) fn hear_home(
        &mut self,
        receipt: Receipt,
        recalled: Result<Option<Value>, Box<Failure>>,
    ) {
        let id = CallId(receipt.call);
        // Since a restart, the id may be another call's.
        let is_awaited = |call: &OpenCall| {
            call.place.epoch == receipt.epoch
                && matches!(call.stage, Stage::Recording | Stage::Recalling)
        };
        if !self.calls.get(&id).is_some_and(is_awaited) {
            return;
        }
        let Some(OpenCall { place, kept, stage, after, .. }) = self.close_call(id) else { return };
        // A value on record is that of an earlier execution, which then is the cause.
        let is_replayed = matches!(recalled, Ok(Some(_)));
        let routes = self.runs[&place.epoch].routes.clone();
        let is_try = matches!(routes.graph().op(place.op).kind, OpKind::Try(_));
        self.ready.cause = if is_replayed && !is_try { place.mark() } else { after };
        match (stage, recalled) {
            (_, recalled) if is_try => {
                self.resume_try(&routes, place, matches!(stage, Stage::Recalling), recalled)
            }
            (_, Err(refusal)) => self.fail_step(&routes, place, refusal),
            (Stage::Recalling, Ok(None)) => match self.runs[&place.epoch].alarm(&place) {
                Some(reason) => self.end_op(&routes, place, Err(Halt::Stopped(reason))),
                None => self.begin_call(&routes, place, kept, 1),
            },
            (_, Ok(recalled)) => self.end_op(&routes, place, Ok(recalled.unwrap_or(kept))),
        }
    }

    pub(crate) fn await_home(&mut self, call: OpenCall) -> Receipt {
        let (epoch, id) = (call.place.epoch, self.open_call(call));
        self.receipt(epoch, id)
    }

    pub(crate) fn receipt(&self, epoch: Epoch, CallId(call): CallId) -> Receipt {
        Receipt { epoch, plan: self.runs[&epoch].ticket.plan, node: self.node(), call }
    }
}
