//! `step` durability: a call's value goes to the home's disk before any reader sees it, and a replay
//! asks the home before it makes a call.

use std::fmt::Write;

use levada_proto::peer::{News, Receipt};
use levada_proto::{OpId, Value};

use crate::calls::{OpenCall, Stage};
use crate::{Action, CallId, Engine, Notice, Place};

impl Engine {
    pub(crate) fn record(&mut self, call: OpenCall, value: Value) {
        let Place { op, scope, .. } = call.place.clone();
        let receipt =
            self.await_home(OpenCall { stage: Stage::Recording, kept: value.clone(), ..call });
        self.send(receipt.epoch.home, News::Record { receipt, op, scope }, value);
    }

    pub(crate) fn recall(&mut self, place: Place, arguments: Value) {
        let Place { op, scope, .. } = place.clone();
        let call = OpenCall { place, kept: arguments, attempt: 1, stage: Stage::Recalling };
        let receipt = self.await_home(call);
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

    pub(crate) fn hear_home(&mut self, receipt: Receipt, recalled: Option<Value>) {
        let id = CallId(receipt.call);
        // Since a restart, the id may be another call's.
        let is_awaited = |call: &OpenCall| {
            call.place.epoch == receipt.epoch
                && matches!(call.stage, Stage::Recording | Stage::Recalling)
        };
        if !self.calls.get(&id).is_some_and(is_awaited) {
            return;
        }
        let Some(OpenCall { place, kept, stage, .. }) = self.close_call(id) else { return };
        let routes = self.runs[&place.epoch].routes.clone();
        match (stage, recalled) {
            (Stage::Recalling, None) => self.begin_call(&routes, place, kept, 1),
            (_, recalled) => self.end_op(&routes, place, recalled.unwrap_or(kept)),
        }
    }

    fn await_home(&mut self, call: OpenCall) -> Receipt {
        let epoch = call.place.epoch;
        let (plan, node) = (self.runs[&epoch].ticket.plan, self.node());
        Receipt { epoch, plan, node, call: self.open_call(call).0 }
    }
}
