//! The engine's whole state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use levada_proto::{Epoch, Mark, NodeId, PlanId, RunId, ShardId};
use rustc_hash::FxHashMap;

use super::calls::OpenCall;
use super::closings::Closings;
use super::counters::{Counters, NodeCounters};
use super::frame::Run;
use super::leases::{Grantor, Leases};
use super::links::Links;
use super::liveness::Liveness;
use super::offloads::Guest;
use super::outboxes::Outboxes;
use crate::actions::Action;
use crate::plans::PlannedWorkflow;
use crate::types::{CallId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Call(CallId),
    LiveEpochs,
    Leave,
    Renew(Grantor),
    Close(Epoch),
    Successes,
}

/// The state machine that runs this node's share of every run of one shard.
pub struct Engine {
    /// The next epoch to begin at this home.
    pub(crate) next_epoch: Epoch,
    pub(crate) counters: Counters,
    pub(crate) plans: FxHashMap<PlanId, PlannedWorkflow>,
    pub(crate) runs: FxHashMap<Epoch, Run>,
    /// The live epoch of each run whose home is here.
    pub(crate) home_epochs: FxHashMap<RunId, Epoch>,
    pub(crate) calls: FxHashMap<CallId, OpenCall>,
    /// The calls that were lately offloaded to each helper, some of which may not have reached it.
    pub(crate) in_transit: BTreeMap<NodeId, Vec<CallId>>,
    pub(crate) guests: BTreeMap<CallId, Guest>,
    /// How many open items belonged to runs that only wait, and when to count them again.
    pub(crate) waiting_items: (u32, Time),
    pub(crate) outboxes: Outboxes,
    pub(crate) closings: Closings,
    pub(crate) leases: Leases,
    pub(crate) links: Links,
    pub(crate) liveness: Liveness,
    /// Nodes that are connected, but get no new work until the given time.
    pub(crate) suspended: BTreeMap<NodeId, Time>,
    /// The homes that have released this node. None until it is leaving.
    pub(crate) released_by: Option<BTreeSet<NodeId>>,
    pub(crate) timers: BTreeSet<(Time, Timer)>,
    /// The runs with ops that are ready, in round-robin order.
    pub(crate) run_queue: VecDeque<Epoch>,
    /// The call or wait whose end led to what the engine is doing now. It decides nothing.
    pub(crate) cause: Mark,
    pub(crate) actions: VecDeque<Action>,
    pub(crate) jitter: fastrand::Rng,
    pub(crate) now: Time,
}

impl Engine {
    /// Creates the only engine of a node. `boot` must be higher each time this node starts.
    pub fn new(node: NodeId, boot: u64) -> Self {
        Self::of_shard(node, boot, ShardId::FIRST, Arc::default())
    }

    /// Creates one of a node's engines. It exchanges messages with the same shard of other nodes.
    pub fn of_shard(node: NodeId, boot: u64, shard: ShardId, counters: Arc<NodeCounters>) -> Self {
        Self {
            next_epoch: Epoch { home: node, shard, boot, serial: 0 },
            counters: Counters::new(counters),
            plans: FxHashMap::default(),
            runs: FxHashMap::default(),
            home_epochs: FxHashMap::default(),
            calls: FxHashMap::default(),
            in_transit: BTreeMap::new(),
            guests: BTreeMap::new(),
            waiting_items: (0, Time::ZERO),
            outboxes: Outboxes::default(),
            closings: Closings::default(),
            leases: Leases::default(),
            links: Links::new(shard, boot),
            liveness: Liveness::default(),
            suspended: BTreeMap::new(),
            released_by: None,
            timers: BTreeSet::new(),
            run_queue: VecDeque::new(),
            cause: Mark::default(),
            actions: VecDeque::new(),
            jitter: fastrand::Rng::with_seed(boot ^ u64::from(node.0) ^ u64::from(shard.0) << 16),
            now: Time::ZERO,
        }
    }

    /// Returns how many things the engine remembers about runs. This is zero soon after the last
    /// run has ended.
    pub fn live_entries(&self) -> usize {
        let frames = self.runs.values().map(|run| 1 + run.frame_count()).sum::<usize>();
        let others = self.home_epochs.len()
            + self.counters.open_items() as usize
            + self.liveness.tombstones();
        let timers = self.timers.len() - self.leases.count();
        let calls = self.calls.len() + self.guests.len();
        frames + calls + self.outboxes.count() + self.closings.count() + timers + others
    }

    /// Counts the open calls, waits and guests.
    pub fn call_count(&self) -> usize {
        self.calls.len() + self.guests.len()
    }

    /// Counts the epochs that have state here.
    pub fn run_count(&self) -> usize {
        self.runs.len()
    }

    /// Lists the nodes to which there is a link, in the order of their ids.
    pub fn peers(&self) -> Vec<NodeId> {
        self.links.up()
    }

    pub(crate) fn new_call_id(&mut self) -> CallId {
        self.counters.new_call_id(self.next_epoch.shard)
    }

    pub(crate) fn node(&self) -> NodeId {
        self.next_epoch.home
    }
}
