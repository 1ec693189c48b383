//! Offloading, at a call's owner: another node runs one attempt, and the op stays here.
//!
//! A helper is first enlisted with the run's home, so that it is told of an abort and takes its
//! lease like any node of the plan. It answers each call once. If the link to it breaks before
//! that, so does the epoch. A helper that has no call can be lost at no cost.

use std::sync::Arc;

use levada_proto::offload::{
    Balance, Enlistment, GuestEnd, GuestProgress, OffloadId, OffloadedCall,
};
use levada_proto::peer::MessageKind;
use levada_proto::{Epoch, Failure, FailureKind, NodeId, Value};

use crate::actions::{Action, Call};
use crate::state::{Engine, Offload, OpenCall};
use crate::types::{CallId, Time};

impl Engine {
    pub fn send_balance(&mut self, to: NodeId, balance: Balance) {
        self.tell(to, MessageKind::Balance(balance));
    }

    /// Returns false if the helper is known to take no call of that epoch.
    pub fn may_offload(&self, epoch: Epoch, helper: NodeId) -> bool {
        let helpers = self.runs.get(&epoch).map(|run| &run.helpers);
        helpers.is_some_and(|helpers| helpers.get(&helper) != Some(&Some(Enlistment::Refused)))
    }

    /// Counts the calls of a function that are on their way to a helper, and will take of its room.
    pub fn calls_in_transit(&mut self, helper: NodeId, function: usize) -> u32 {
        let Some(calls) = self.in_transit.get_mut(&helper) else { return 0 };
        let offload = |id: &CallId| self.calls.get(id)?.offload.as_deref();
        calls.retain(|id| offload(id).is_some_and(|it| it.helper == helper && it.heard == 0));
        calls.iter().filter_map(offload).filter(|it| it.call.function == function).count() as u32
    }

    /// Has a helper run a call, which the caller has taken from its queue. If the helper does not,
    /// the call comes in another `Action::Call`.
    pub fn offload(&mut self, call: Call, helper: NodeId, is_stranded: bool, now: Time) {
        self.now = now;
        let (own_id, epoch, serial) = (call.id, call.place.epoch, self.new_call_id().0);
        // For a call that is not wanted any more, an `Action::CancelCall` is on its way.
        let Some(open) = self.calls.get_mut(&own_id).filter(|open| !open.is_stopping()) else {
            return;
        };
        let (id, call) =
            (OffloadId { epoch, plan: call.plan, call: own_id.0, serial }, Arc::new(call));
        open.offload =
            Some(Box::new(Offload { id, helper, call, is_stranded, is_sent: false, heard: 0 }));
        self.in_transit.entry(helper).or_default().push(own_id);
        let run = self.runs.get_mut(&epoch).expect("a call's run is live");
        match run.helpers.get(&helper).copied() {
            _ if !self.links.is_up(helper) => self.take_back(own_id),
            Some(Some(answer)) => self.follow(own_id, answer),
            Some(None) => {}
            None if helper == epoch.home || run.routes.nodes.contains(&helper) => {
                self.send_offload(own_id)
            }
            None => {
                run.helpers.insert(helper, None);
                self.tell(epoch.home, MessageKind::Enlist { epoch, helper });
            }
        }
    }

    /// Answers an owner's `Enlist`. Called at the home.
    pub(crate) fn enlist(&mut self, owner: NodeId, epoch: Epoch, helper: NodeId) {
        let Some(run) = self.runs.get_mut(&epoch) else { return };
        let answer = if !self.links.is_up(helper) {
            Enlistment::Unreachable
        } else if self.leases.first_serials.get(&helper) > Some(&epoch.serial) {
            // A node that was lost since the epoch began gets no lease for it.
            Enlistment::Refused
        } else {
            run.enlisted.insert(helper);
            Enlistment::Allowed
        };
        self.tell(owner, MessageKind::Enlisted { epoch, helper, answer });
    }

    pub(crate) fn hear_enlisted(&mut self, epoch: Epoch, helper: NodeId, answer: Enlistment) {
        let Some(run) = self.runs.get_mut(&epoch) else { return };
        match answer {
            Enlistment::Unreachable => run.helpers.remove(&helper),
            _ => run.helpers.insert(helper, Some(answer)),
        };
        let is_waiting = |id: &CallId| {
            self.calls[id].offload.as_ref().is_some_and(|it| it.helper == helper && !it.is_sent)
        };
        for id in Vec::from_iter(run.calls.iter().map(|(_, id)| *id).filter(is_waiting)) {
            self.follow(id, answer);
        }
    }

    /// Goes on with a call as the home's answer for its helper says.
    fn follow(&mut self, id: CallId, answer: Enlistment) {
        match answer {
            Enlistment::Allowed => self.send_offload(id),
            Enlistment::Unreachable => self.take_back(id),
            Enlistment::Refused => self.helper_refused(id),
        }
    }

    fn send_offload(&mut self, own_id: CallId) {
        let Some(offload) = self.offload_of(own_id) else { return };
        offload.is_sent = true;
        let Offload { id, helper, is_stranded, .. } = *offload;
        let Call { place, attempt, former_id, lineage, queued_for, arguments, .. } =
            Call::clone(&offload.call);
        let call = Box::new(OffloadedCall {
            id,
            op: place.op,
            scope: place.scope,
            attempt,
            former_id,
            after: lineage.after,
            queued_for,
            is_stranded,
            arguments_error: None,
        });
        let context = self.runs[&id.epoch].context.clone();
        self.send(helper, MessageKind::Offload { context, call }, arguments);
    }

    /// Stops an attempt wherever it is. Its end is reported as usual.
    pub(crate) fn cancel_attempt(&mut self, own_id: CallId) {
        let Some(OpenCall { offload, .. }) = self.calls.get_mut(&own_id) else { return };
        offload.take_if(|offload| !offload.is_sent);
        match offload.as_deref() {
            Some(&Offload { id, helper, .. }) => self.tell(helper, MessageKind::CancelGuest(id)),
            None => self.actions.push_back(Action::CancelCall(own_id)),
        }
    }

    pub(crate) fn hear_guest_progress(
        &mut self,
        helper: NodeId,
        id: OffloadId,
        number: u32,
        progress: GuestProgress,
    ) {
        let call = CallId(id.call);
        // A cancel may have overtaken the call, so it is sent again.
        let Some(open) = self.offloaded(id).filter(|open| !open.is_stopping()) else {
            return self.tell(helper, MessageKind::CancelGuest(id));
        };
        let heard = &mut open.offload.as_mut().expect("it is offloaded").heard;
        match progress {
            GuestProgress::Located(trace) => open.trace = Some(trace.into()),
            _ if number < *heard => {}
            progress => {
                *heard = number;
                self.call_requeued(call);
                if matches!(progress, GuestProgress::Started) {
                    self.call_started(call);
                }
            }
        }
    }

    pub(crate) fn hear_guest_end(&mut self, id: OffloadId, end: GuestEnd, value: Value) {
        let call = CallId(id.call);
        match end {
            _ if self.offloaded(id).is_none() => {}
            GuestEnd::Succeeded => self.call_ended(call, Ok(value)),
            GuestEnd::Failed(failure) => {
                self.call_ended(call, Err(Box::new(Failure { data: value, ..*failure })))
            }
            GuestEnd::GivenBack => self.take_back(call),
            GuestEnd::Refused => self.helper_refused(call),
            GuestEnd::Dropped => self.start_over(id.epoch),
        }
    }

    /// Deals with the calls that were offloaded to a node that is lost. It must be enlisted anew.
    pub(crate) fn helper_lost(&mut self, helper: NodeId) {
        self.in_transit.remove(&helper);
        self.runs.values_mut().for_each(|run| _ = run.helpers.remove(&helper));
        let offloads = self.calls.values().filter_map(|open| open.offload.as_deref());
        let its = offloads.filter(|offload| offload.helper == helper);
        let mut its = Vec::from_iter(its.map(|it| (it.call.id, it.is_sent, it.id.epoch)));
        its.sort_unstable();
        for (id, is_sent, epoch) in its {
            if is_sent { self.start_over(epoch) } else { self.take_back(id) }
        }
    }

    /// Notes that a call's helper takes none of its epoch. It may take those of a new epoch, which
    /// is worth starting only for a call that cannot run here.
    fn helper_refused(&mut self, own_id: CallId) {
        let Some(&mut Offload { id, helper, is_stranded, .. }) = self.offload_of(own_id) else {
            return;
        };
        let run = self.runs.get_mut(&id.epoch).expect("a call's run is live");
        run.helpers.insert(helper, Some(Enlistment::Refused));
        if is_stranded { self.start_over(id.epoch) } else { self.take_back(own_id) }
    }

    /// Queues a call here again, which its helper is not running.
    fn take_back(&mut self, id: CallId) {
        let Some(open) = self.calls.get_mut(&id) else { return };
        let Some(offload) = open.offload.take() else { return };
        if open.is_stopping() {
            return self.call_ended(id, Err(Failure::new(FailureKind::Cancelled, "")));
        }
        self.call_requeued(id);
        self.actions.push_back(Action::Call(Arc::unwrap_or_clone(offload.call)));
    }

    /// Breaks off an epoch if it is live. It blames the home, which no later epoch does without.
    fn start_over(&mut self, epoch: Epoch) {
        if self.runs.contains_key(&epoch) {
            self.break_epoch(epoch, epoch.home);
        }
    }

    fn offload_of(&mut self, id: CallId) -> Option<&mut Offload> {
        self.calls.get_mut(&id)?.offload.as_deref_mut()
    }

    /// Returns a call, unless that offload of it is over.
    fn offloaded(&mut self, id: OffloadId) -> Option<&mut OpenCall> {
        let open = self.calls.get_mut(&CallId(id.call))?;
        open.offload.as_ref().is_some_and(|offload| offload.id == id).then_some(open)
    }
}
