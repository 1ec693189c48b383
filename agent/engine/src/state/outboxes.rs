//! The records of finished calls that this node has yet to send to their homes.

use std::collections::BTreeMap;

use levada_proto::peer::Kept;
use levada_proto::{Epoch, NodeId, OpId, PlanId, Scope, Value};
use rustc_hash::FxHashMap;

/// The bytes that an epoch may write on each node before its calls have earned any.
const FIRST_BYTES: i64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Outboxes {
    pub epochs: FxHashMap<Epoch, Outbox>,
    /// For each node, the epochs of this home whose success that node has yet to hear of.
    pub succeeded: BTreeMap<NodeId, Vec<Epoch>>,
}

impl Outboxes {
    pub fn count(&self) -> usize {
        self.epochs.len() + self.succeeded.len()
    }

    pub fn retain(&mut self, is_wanted: impl Fn(Epoch) -> bool) {
        self.epochs.retain(|epoch, _| is_wanted(*epoch));
    }

    pub fn forget(&mut self, epoch: Epoch) {
        self.epochs.remove(&epoch);
    }
}

/// One epoch's records on this node.
pub(crate) struct Outbox {
    pub held: Vec<Record>,
    pub is_collected: bool,
    pub sent: u64,
    /// The bytes that the epoch's calls have earned the right to write, and have not used.
    pub balance: i64,
}

impl Default for Outbox {
    fn default() -> Self {
        Self { held: Vec::new(), is_collected: false, sent: 0, balance: FIRST_BYTES }
    }
}

pub(crate) struct Record {
    pub plan: PlanId,
    pub op: OpId,
    pub scope: Scope,
    pub kept: Kept,
    pub value: Value,
}
