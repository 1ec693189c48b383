//! Sends messages to other nodes, and dispatches those that arrive.

use std::sync::Arc;

use levada_proto::peer::{FailureToken, Message, MessageKind, RunContext};
use levada_proto::{Failure, NodeId, Value};

use crate::actions::{Action, Notice};
use crate::routes::Routes;
use crate::state::{Engine, Run};
use crate::types::{Place, Recall};

impl Engine {
    /// Sends a message. One for this node itself is handled at once, and one for a lost node is
    /// dropped.
    pub(crate) fn send(&mut self, to: NodeId, kind: MessageKind, value: Value) {
        if to == self.node() {
            self.receive(to, kind, value);
        } else if let Some(sequence) = self.links.sequence(to) {
            self.actions.push_back(Action::Send(to, Message { sequence, kind, value }));
        }
    }

    /// Sends a message that has no value.
    pub(crate) fn tell(&mut self, to: NodeId, kind: MessageKind) {
        self.send(to, kind, Value::Null);
    }

    pub(crate) fn receive(&mut self, from: NodeId, kind: MessageKind, value: Value) {
        match kind {
            MessageKind::Ended { context, op, scope, failure_token, cause } => {
                self.cause = cause;
                let epoch = context.epoch;
                let end = match failure_token {
                    None => Ok(value),
                    Some(FailureToken::Failed(failure)) => {
                        Err(FailureToken::Failed(with_data(failure, value)))
                    }
                    Some(stopped) => Err(stopped),
                };
                if let Some(routes) = self.join_run(context) {
                    self.observe_end(&routes, Place { epoch, op, scope }, end);
                }
            }
            MessageKind::Raised { epoch, finish, scope, failure } => {
                self.hear_of_failure(Place { epoch, op: finish, scope }, with_data(failure, value))
            }
            MessageKind::CancelScope { context, finish, scope, reason } => {
                let epoch = context.epoch;
                if let Some(routes) = self.join_run(context) {
                    self.hear_cancellation(&routes, Place { epoch, op: finish, scope }, reason);
                }
            }
            MessageKind::Failed { epoch, mut failure } => {
                failure.data = value;
                self.fail_epoch(epoch, failure);
            }
            MessageKind::NodeUnreachable { epoch, node } => self.break_epoch(epoch, node),
            MessageKind::LinkLost { other, upto } => self.hear_of_cut([from, other], upto),
            MessageKind::Abort { epoch, is_awaited } => self.hear_abort(epoch, is_awaited),
            MessageKind::Aborted { epoch, records } => self.hear_aborted(from, epoch, records),
            MessageKind::Collect { epoch } => self.hear_collect(epoch),
            MessageKind::Finished { epoch, op, scope, kept, .. } => {
                self.hear_finished(from, Place { epoch, op, scope }, kept, value)
            }
            MessageKind::Succeeded { epochs } => {
                epochs.into_iter().for_each(|epoch| self.outboxes.forget(epoch))
            }
            MessageKind::Renew { asked_at, term } => self.grant_lease(from, asked_at, term),
            MessageKind::Renewed { asked_at, term, length, first } => {
                self.extend_lease(asked_at, term, length, first)
            }
            MessageKind::Live { beat, next, serials } => self.hear_live_epochs(beat, next, serials),
            MessageKind::Record { request, op, scope } => {
                self.ask_home(request, op, &scope, |step| Notice::Record { request, step, value })
            }
            MessageKind::Recall { request, op, scope } => {
                self.ask_home(request, op, &scope, |step| Notice::Recall { request, step })
            }
            MessageKind::Recorded { request, refusal } => {
                self.hear_home(request, refusal.map_or(Ok(Recall::Missing(None)), Err))
            }
            MessageKind::Recalled { request, found, former_id } => {
                let recall = if found { Recall::Found(value) } else { Recall::Missing(former_id) };
                self.hear_home(request, Ok(recall))
            }
            MessageKind::Balance(balance) => self.actions.push_back(Action::Balance(from, balance)),
            MessageKind::Enlist { epoch, helper } => self.enlist(from, epoch, helper),
            MessageKind::Enlisted { epoch, helper, answer } => {
                self.hear_enlisted(epoch, helper, answer)
            }
            MessageKind::Offload { context, call } => self.take_guest(from, context, *call, value),
            MessageKind::CancelGuest(id) => self.cancel_guest(from, id),
            MessageKind::GuestProgress { id, number, progress } => {
                self.hear_guest_progress(from, id, number, progress)
            }
            MessageKind::GuestEnded { id, end } => self.hear_guest_end(id, end, value),
            MessageKind::Leaving => self.handle_leaving(from),
            MessageKind::Released => {
                self.released_by.iter_mut().for_each(|nodes| _ = nodes.insert(from))
            }
        }
    }

    /// Returns the epoch's routes, and creates its state if the epoch is new to this node. Returns
    /// None if the epoch is over, or its plan is unknown here.
    pub(crate) fn join_run(&mut self, context: RunContext) -> Option<Arc<Routes>> {
        let (epoch, node) = (context.epoch, self.node());
        if let Some(run) = self.runs.get(&epoch) {
            return Some(run.routes.clone());
        }
        if epoch.home == node || !self.liveness.admits(epoch, self.links.is_up(epoch.home)) {
            return None;
        }
        let Some(planned) = self.plans.get_mut(&context.plan) else {
            self.break_epoch(epoch, node);
            return None;
        };
        let routes = planned.routes(&context, node);
        self.runs.insert(epoch, Run::new(context, routes.clone()));
        Some(routes)
    }
}

/// Puts a failure's data back in, which has travelled as the message's value.
fn with_data(failure: Arc<Failure>, data: Value) -> Arc<Failure> {
    Arc::new(Failure { data, ..Arc::unwrap_or_clone(failure) })
}
