//! An aborted epoch closes before its home hears that it is over.
//!
//! Each other node answers the abort with its last records, or is lost and its lease runs out. So
//! whatever the run does next, no call of the old epoch begins beside it.

use levada_proto::peer::MessageKind;
use levada_proto::{Epoch, NodeId};

use crate::actions::{Action, Notice};
use crate::state::{Closing, Engine, Run, Timer};
use crate::types::CallId;

impl Engine {
    /// Aborts one of this home's epochs, and emits `notice` once it has closed. Does nothing if the
    /// epoch is over already.
    pub(crate) fn abort(&mut self, epoch: Epoch, notice: Notice) {
        self.hand_over_records(epoch);
        let Some(mut run) = self.drop_run(epoch) else { return };
        run.drop_frames();
        let others: Vec<NodeId> = run
            .routes
            .nodes
            .union(&run.enlisted)
            .copied()
            .filter(|node| *node != epoch.home)
            .collect();
        let answers = others.iter().map(|node| (*node, None)).collect();
        let lost = others.iter().copied().filter(|node| !self.links.is_up(*node)).collect();
        let closing = Closing { run, notice, answers, lost };
        let is_awaited = closing.awaits_calls();
        self.closings.home_epochs.insert(epoch, closing);
        others
            .into_iter()
            .for_each(|node| self.tell(node, MessageKind::Abort { epoch, is_awaited }));
        self.close_if_done(epoch);
    }

    pub(crate) fn hear_abort(&mut self, epoch: Epoch, is_awaited: bool) {
        let records = self.hand_over_records(epoch);
        self.abandon_run(epoch);
        if is_awaited && self.closings.stopping_by_epoch.contains_key(&epoch) {
            self.closings.unanswered.insert(epoch, records);
        } else {
            self.tell(epoch.home, MessageKind::Aborted { epoch, records });
        }
    }

    pub(crate) fn hear_aborted(&mut self, from: NodeId, epoch: Epoch, records: u64) {
        if let Some(closing) = self.closings.home_epochs.get_mut(&epoch) {
            closing.answers.entry(from).and_modify(|answer| *answer = Some(records));
            self.close_if_done(epoch);
        }
    }

    /// Handles the end of a call that the engine had given up.
    pub(crate) fn call_stopped(&mut self, call: CallId) {
        let Some(epoch) = self.closings.stopping.remove(&call) else { return };
        let left = self.closings.stopping_by_epoch.get_mut(&epoch).expect("the call was counted");
        *left -= 1;
        if *left > 0 {
            return;
        }
        self.closings.stopping_by_epoch.remove(&epoch);
        match self.closings.unanswered.remove(&epoch) {
            Some(records) => self.tell(epoch.home, MessageKind::Aborted { epoch, records }),
            None => self.close_if_done(epoch),
        }
    }

    /// Updates the closing epochs that use `node`, after its link has gone down or come back.
    pub(crate) fn review_closings(&mut self, node: NodeId) {
        for epoch in Vec::from_iter(self.closings.epochs()) {
            let closing = self.closings.home_epochs.get_mut(&epoch).expect("each closes by itself");
            if closing.answers.contains_key(&node) {
                closing.lost.insert(node);
                let is_awaited = closing.awaits_calls();
                self.tell(node, MessageKind::Abort { epoch, is_awaited });
                self.close_if_done(epoch);
            }
        }
    }

    /// Returns the state of a live or closing epoch. The home still takes records for a closing
    /// one.
    pub(crate) fn run_or_closing(&mut self, epoch: Epoch) -> Option<&mut Run> {
        let closing = self.closings.home_epochs.get_mut(&epoch).map(|closing| &mut closing.run);
        self.runs.get_mut(&epoch).or(closing)
    }

    pub(crate) fn close_if_done(&mut self, epoch: Epoch) {
        let Some(closing) = self.closings.home_epochs.get(&epoch) else { return };
        if closing.awaits_calls() && self.closings.stopping_by_epoch.contains_key(&epoch) {
            return;
        }
        let mut leased_until = self.now;
        for (node, answer) in &closing.answers {
            let heard = closing.run.records_heard.get(node).copied().unwrap_or(0);
            match answer {
                Some(sent) if heard >= *sent || closing.lost.contains(node) => {}
                None if !self.links.is_up(*node) => {
                    leased_until = leased_until.max(self.leases.granted_until(*node));
                }
                _ => return,
            }
        }
        if leased_until > self.now {
            self.timers.insert((leased_until, Timer::Close(epoch)));
            return;
        }
        let Closing { run, notice, answers, .. } =
            self.closings.home_epochs.remove(&epoch).expect("it is there");
        answers.into_keys().for_each(|node| self.schedule_live_epochs(node));
        self.actions.push_back(Action::Notice(run.context.run, notice));
    }
}
