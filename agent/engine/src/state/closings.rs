//! The state of aborted epochs that have not yet stopped everywhere.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::{Epoch, NodeId};
use rustc_hash::FxHashMap;

use super::frame::Run;
use crate::actions::Notice;
use crate::types::CallId;

#[derive(Default)]
pub(crate) struct Closings {
    /// This home's epochs that are closing.
    pub home_epochs: BTreeMap<Epoch, Closing>,
    /// Other homes' epochs whose abort will be answered when their calls have stopped, each with
    /// its count of records.
    pub unanswered: BTreeMap<Epoch, u64>,
    /// The calls inside `try` blocks that were cancelled with their epochs, and may still be
    /// running.
    pub stopping: FxHashMap<CallId, Epoch>,
    pub stopping_by_epoch: FxHashMap<Epoch, u32>,
}

impl Closings {
    pub fn count(&self) -> usize {
        self.home_epochs.len() + self.unanswered.len() + self.stopping.len()
    }

    pub fn epochs(&self) -> impl Iterator<Item = Epoch> {
        self.home_epochs.keys().copied()
    }

    pub fn awaits(&self, node: NodeId) -> bool {
        self.home_epochs.values().any(|closing| closing.answers.contains_key(&node))
    }

    pub fn note_stopping(&mut self, call: CallId, epoch: Epoch) {
        self.stopping.insert(call, epoch);
        *self.stopping_by_epoch.entry(epoch).or_default() += 1;
    }
}

/// An aborted epoch at its home, which waits for the other nodes to answer.
pub(crate) struct Closing {
    pub run: Run,
    /// What the home will be told.
    pub notice: Notice,
    /// The other nodes, each with its count of records once it has answered.
    pub answers: BTreeMap<NodeId, Option<u64>>,
    /// The nodes whose records may have been lost on the way.
    pub lost: BTreeSet<NodeId>,
}

impl Closing {
    /// True if the epoch closes only once its cancelled calls have stopped. Another epoch then
    /// follows, whose handlers must not run beside a call that they clean up after.
    pub(crate) fn awaits_calls(&self) -> bool {
        matches!(self.notice, Notice::Broken(_) | Notice::Unwind(_))
    }
}
