//! Offloading, at a helper: it runs guest calls, and tells their owners how they go.

use levada_proto::offload::{
    Balance, BalanceKind, GuestEnd, GuestProgress, OffloadId, OffloadedCall,
};
use levada_proto::peer::{MessageKind, RunContext};
use levada_proto::{Epoch, Failure, FailureKind, NodeId, Value};

use crate::actions::{Action, Call, CallSource};
use crate::state::{Engine, Guest, Run, call_settings};
use crate::types::{CallId, Outcome, Place};

/// The most room that is offered when a guest call has ended.
const UNASKED_ROOM: u32 = 64;

impl Engine {
    pub fn guest_count(&self) -> usize {
        self.guests.len()
    }

    pub(crate) fn is_guest(&self, call: CallId) -> bool {
        self.guests.contains_key(&call)
    }

    pub(crate) fn take_guest(
        &mut self,
        owner: NodeId,
        context: RunContext,
        call: OffloadedCall,
        arguments: Value,
    ) {
        let OffloadedCall { id, op, scope, attempt, former_id, after, queued_for, .. } = call;
        // Without a link, the owner would never hear of the call, and could not cancel it.
        let is_possible = self.links.is_up(owner) && self.plans.contains_key(&id.plan);
        let routes = match call.arguments_error {
            Some(why) if call.is_stranded => {
                Err(GuestEnd::Failed(Failure::new(FailureKind::OutOfMemory, why)))
            }
            None if is_possible => self.join_run(context).ok_or(GuestEnd::Refused),
            _ => Err(GuestEnd::Refused),
        };
        let routes = match routes {
            Ok(routes) => routes,
            Err(end) => return self.tell(owner, MessageKind::GuestEnded { id, end }),
        };
        let (own_id, function) = (self.new_call_id(), call_settings(&routes, op).function);
        let is_in_try = routes.graph().guards(op).next().is_some();
        self.guests.insert(own_id, Guest { owner, id, reports: 0, function, is_in_try });
        let run = self.runs.get_mut(&id.epoch).expect("it has been joined");
        run.guests.insert((owner, id.serial), own_id);
        self.cause = after;
        let source = if call.is_stranded { CallSource::Stranded } else { CallSource::Overflow };
        let new = self.new_call(&routes, own_id, Place { epoch: id.epoch, op, scope }, arguments);
        self.actions.push_back(Action::Call(Call {
            attempt,
            former_id,
            queued_for,
            source,
            ..new
        }));
        self.report_guest(own_id, GuestProgress::Queued);
    }

    pub(crate) fn report_guest(&mut self, call: CallId, progress: GuestProgress) {
        let Some(guest) = self.guests.get_mut(&call) else { return };
        guest.reports += 1;
        let Guest { owner, id, reports: number, .. } = *guest;
        self.tell(owner, MessageKind::GuestProgress { id, number, progress });
    }

    /// Tells an owner its call's outcome, or with None gives the call back.
    pub(crate) fn guest_ended(&mut self, call: CallId, outcome: Option<Outcome>) {
        let Some(Guest { owner, id, function, .. }) = self.guests.remove(&call) else { return };
        self.runs.entry(id.epoch).and_modify(|run| _ = run.guests.remove(&(owner, id.serial)));
        self.forget_if_done(id.epoch);
        if outcome.is_some() {
            // Its instance is free again, so the owner is offered room without having to ask.
            let (plan, kind) = (id.plan, BalanceKind::Queued);
            let backlog = Balance { plan, function, calls: UNASKED_ROOM, kind };
            self.actions.push_back(Action::Balance(owner, backlog));
        }
        let (end, value) = match outcome {
            None => (GuestEnd::GivenBack, Value::Null),
            Some(Ok(value)) => (GuestEnd::Succeeded, value),
            Some(Err(mut failure)) => {
                let data = std::mem::take(&mut failure.data);
                (GuestEnd::Failed(failure), data)
            }
        };
        self.send(owner, MessageKind::GuestEnded { id, end }, value);
    }

    pub(crate) fn cancel_guest(&mut self, owner: NodeId, id: OffloadId) {
        let call = self.runs.get(&id.epoch).and_then(|run| run.guests.get(&(owner, id.serial)));
        self.actions.extend(call.copied().map(Action::CancelCall));
    }

    /// Cancels the guest calls of a node that is lost.
    pub(crate) fn owner_lost(&mut self, owner: NodeId) {
        let its = self.guests.iter().filter(|(_, guest)| guest.owner == owner);
        self.actions.extend(its.map(|(call, _)| Action::CancelCall(*call)));
    }

    /// Tells the owners of an epoch's guest calls that this node is about to give it up.
    pub(crate) fn warn_owners(&mut self, epoch: Epoch) {
        let calls = self.runs.get(&epoch).into_iter().flat_map(|run| run.guests.values());
        let guests = calls.map(|call| &self.guests[call]);
        for (owner, id) in Vec::from_iter(guests.map(|guest| (guest.owner, guest.id))) {
            self.tell(owner, MessageKind::GuestEnded { id, end: GuestEnd::Dropped });
        }
    }

    /// Cancels the guest calls of an epoch that is over.
    pub(crate) fn drop_guests(&mut self, run: &Run) {
        for call in run.guests.values() {
            self.actions.push_back(Action::CancelCall(*call));
            if self.guests.remove(call).is_some_and(|guest| guest.is_in_try) {
                self.closings.note_stopping(*call, run.context.epoch);
            }
        }
    }
}
