//! An aborted epoch closes before its home hears that it is over.
//!
//! Each other node answers the abort with its last records, or is lost and its lease runs out. So
//! whatever the run does next, no call of the old epoch begins beside it.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::peer::MessageKind;
use levada_proto::{Epoch, NodeId};
use rustc_hash::FxHashMap;

use crate::frame::Run;
use crate::{Action, CallId, Engine, Notice, Timer};

#[derive(Default)]
pub(crate) struct Closings {
    /// This home's epochs.
    own: BTreeMap<Epoch, Closing>,
    /// Other homes' epochs whose abort will be answered when their calls have stopped, each with
    /// its count of records.
    unanswered: BTreeMap<Epoch, u64>,
    /// The calls inside `try` blocks that were cancelled with their epochs, and may still be running.
    stopping: FxHashMap<CallId, Epoch>,
    stopping_by_epoch: FxHashMap<Epoch, u32>,
}

struct Closing {
    run: Run,
    /// What the home will be told.
    notice: Notice,
    /// The other nodes, each with its count of records once it has answered.
    answers: BTreeMap<NodeId, Option<u64>>,
    /// Those whose records may have been lost on the way.
    lost: BTreeSet<NodeId>,
}

impl Closing {
    /// Another epoch follows, and no handler of that may run beside a call that it cleans up after.
    fn awaits_calls(&self) -> bool {
        matches!(self.notice, Notice::Broken(_) | Notice::Unwind(_))
    }
}

impl Closings {
    pub fn count(&self) -> usize {
        self.own.len() + self.unanswered.len() + self.stopping.len()
    }

    pub fn epochs(&self) -> impl Iterator<Item = Epoch> {
        self.own.keys().copied()
    }

    pub fn awaits(&self, node: NodeId) -> bool {
        self.own.values().any(|closing| closing.answers.contains_key(&node))
    }

    pub fn note_stopping(&mut self, call: CallId, epoch: Epoch) {
        self.stopping.insert(call, epoch);
        *self.stopping_by_epoch.entry(epoch).or_default() += 1;
    }
}

impl Engine {
    /// At the home. It does nothing if the epoch is over already.
    pub(crate) fn abort(&mut self, epoch: Epoch, notice: Notice) {
        self.hand_over_records(epoch);
        let Some(mut run) = self.drop_run(epoch) else { return };
        run.drop_frames();
        let others: Vec<NodeId> =
            run.routes.nodes.iter().copied().filter(|node| *node != epoch.home).collect();
        let answers = others.iter().map(|node| (*node, None)).collect();
        let lost = others.iter().copied().filter(|node| !self.links.is_up(*node)).collect();
        let closing = Closing { run, notice, answers, lost };
        let is_awaited = closing.awaits_calls();
        self.closings.own.insert(epoch, closing);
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
        if let Some(closing) = self.closings.own.get_mut(&epoch) {
            closing.answers.entry(from).and_modify(|answer| *answer = Some(records));
            self.close_if_done(epoch);
        }
    }

    /// A call has ended that the engine had given up.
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

    /// After the link to a node has gone down or come back.
    pub(crate) fn review_closings(&mut self, node: NodeId) {
        for epoch in Vec::from_iter(self.closings.epochs()) {
            let closing = self.closings.own.get_mut(&epoch).expect("each closes by itself");
            if closing.answers.contains_key(&node) {
                closing.lost.insert(node);
                let is_awaited = closing.awaits_calls();
                self.tell(node, MessageKind::Abort { epoch, is_awaited });
                self.close_if_done(epoch);
            }
        }
    }

    /// At the home, where a closing epoch still takes records.
    pub(crate) fn run_or_closing(&mut self, epoch: Epoch) -> Option<&mut Run> {
        let closing = self.closings.own.get_mut(&epoch).map(|closing| &mut closing.run);
        self.runs.get_mut(&epoch).or(closing)
    }

    pub(crate) fn close_if_done(&mut self, epoch: Epoch) {
        let Some(closing) = self.closings.own.get(&epoch) else { return };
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
            self.closings.own.remove(&epoch).expect("it is there");
        answers.into_keys().for_each(|node| self.owe_beat(node));
        self.actions.push_back(Action::Notice(run.context.run, notice));
    }
}
