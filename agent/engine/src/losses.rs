//! Nodes that are lost, cut off or leaving.
//!
//! A message is lost only with its link, whose ends both notice. A node may have forgotten the run
//! by then, so it tells each home which link broke, and the home breaks off every epoch that used
//! it.

use std::collections::BTreeSet;
use std::time::Duration;

use levada_proto::peer::{MessageKind, RunContext};
use levada_proto::{Durability, Epoch, NodeId, PlanId};

use crate::actions::Notice;
use crate::state::{Engine, Stage, Timer};
use crate::types::Time;

/// How long new runs keep off a node that another could not reach, or that is leaving.
const SUSPENSION: Duration = Duration::from_secs(5);
const LEAVE_INTERVAL: Duration = Duration::from_millis(100);

impl Engine {
    /// Asks the other homes to give this node no new work.
    pub fn leave(&mut self, now: Time) {
        self.now = now;
        if self.released_by.is_none() {
            self.released_by = Some(BTreeSet::new());
            self.ask_to_leave();
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.released_by.is_some()
    }

    /// True if this node may stop after `leave`: it has no call, and no other home that it can
    /// reach has a run that needs it.
    pub fn is_released(&self) -> bool {
        let by_all = |nodes: &BTreeSet<_>| self.links.up().iter().all(|node| nodes.contains(node));
        self.released_by.as_ref().is_some_and(by_all)
            && self.guests.is_empty()
            && self.calls.values().all(|call| matches!(call.stage, Stage::Waiting))
    }

    pub(crate) fn ask_to_leave(&mut self) {
        self.links.up().into_iter().for_each(|node| self.tell(node, MessageKind::Leaving));
        self.timers.insert((self.now + LEAVE_INTERVAL, Timer::Leave));
    }

    /// Keeps new runs off a node that is leaving, and releases it once no run here needs it.
    pub(crate) fn handle_leaving(&mut self, node: NodeId) {
        self.suspended.insert(node, self.now + SUSPENSION);
        let with_it = self.runs_where(|run| {
            run.context.epoch.home == self.node() && run.routes.nodes.contains(&node)
        });
        // A run that waits may do so for days, and is recovered instead.
        let (waiting, working): (Vec<_>, Vec<_>) =
            with_it.iter().map(|epoch| &self.runs[epoch]).partition(|run| run.waits > 0);
        let is_needed = !working.is_empty() || self.closings.awaits(node);
        let waiting: Vec<_> = waiting.iter().map(|run| run.context.run).collect();
        waiting.into_iter().for_each(|run| self.collect(run));
        if !is_needed {
            self.tell(node, MessageKind::Released);
        }
    }

    /// Makes the runs that wait leave a plan, so that they hold up no node of it that is draining.
    pub(crate) fn vacate(&mut self, plan: PlanId) {
        let waiting = self.runs_where(|run| {
            let RunContext { epoch, plan: own, term, durability, .. } = run.context;
            let is_in_database = term.is_some() && durability != Durability::None;
            epoch.home == self.node() && own == plan && is_in_database && run.waits > 0
        });
        waiting.into_iter().for_each(|epoch| self.abort(epoch, Notice::Broken(None)));
    }

    pub(crate) fn node_lost(&mut self, node: NodeId) {
        if !self.links.set_up(node, false) {
            return;
        }
        self.end_leases(node);
        self.liveness.give_up(node);
        self.drop_those_over();
        self.review_closings(node);
        self.hear_of_cut([self.node(), node], self.next_epoch);
        for upto in self.liveness.latest_epochs() {
            self.tell(upto.home, MessageKind::LinkLost { other: node, upto });
        }
        self.helper_lost(node);
        self.owner_lost(node);
    }

    pub(crate) fn node_back(&mut self, node: NodeId) {
        self.links.set_up(node, true);
        self.suspended.remove(&node);
        self.schedule_live_epochs(node);
        self.review_closings(node);
        // That home may have begun the given-up epochs after it had found this node again, and not
        // know that they are lost.
        if let Some(upto) = self.liveness.given_up(node) {
            self.tell(node, MessageKind::LinkLost { other: node, upto });
        }
    }

    /// Aborts this home's epochs, up to `upto`, that use both ends of a broken link.
    pub(crate) fn hear_of_cut(&mut self, ends: [NodeId; 2], upto: Epoch) {
        let node = self.node();
        let broken = self.runs_where(|run| {
            let (epoch, nodes) = (run.context.epoch, &run.routes.nodes);
            epoch.home == node && epoch <= upto && ends.iter().all(|end| nodes.contains(end))
        });
        broken.into_iter().for_each(|epoch| self.abort(epoch, Notice::Broken(None)));
        // A lost message may have been the last that a node awaited of a run that has succeeded.
        if self.next_epoch.serial > 0 {
            self.owe_beat_to_all();
        }
    }

    /// Breaks off an epoch because `node` cannot be reached from here, or cannot do its part.
    pub(crate) fn break_epoch(&mut self, epoch: Epoch, node: NodeId) {
        if epoch.home != self.node() {
            self.warn_owners(epoch);
            self.abandon_run(epoch);
            self.tell(epoch.home, MessageKind::NodeUnreachable { epoch, node });
        } else if self.runs.contains_key(&epoch) {
            self.suspended.insert(node, self.now + SUSPENSION);
            self.abort(epoch, Notice::Broken(Some(node)));
        } else {
            // The epoch may have succeeded meanwhile, with nodes still awaiting messages from the
            // stuck one.
            self.owe_beat_to_all();
        }
    }

    fn owe_beat_to_all(&mut self) {
        self.links.up().into_iter().for_each(|node| self.schedule_live_epochs(node));
    }
}
