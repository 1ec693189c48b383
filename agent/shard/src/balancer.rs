//! Looks for nodes with room for this node's backlogs, and offers room for theirs.
//!
//! No node knows the others' load. One with a backlog asks a few peers in each round, and offloads
//! as many calls as they say that they can begin. So nothing is sent while calls are quick or there
//! is room, and a call moves only to a place that is free.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use levada_dispatch::{Dispatcher, OFFLOAD_DELAY, PoolId, Version};
use levada_engine::{Call, Engine, Time};
use levada_proto::offload::{Balance, BalanceKind};
use levada_proto::{NodeId, ShardId};

use crate::interface::Balancing;

/// The time between two rounds of asking.
const ROUND: Duration = Duration::from_millis(50);
/// How many peers are asked in a round, besides those that had room lately.
const PEERS_A_ROUND: usize = 16;
/// For how long a peer that had room is asked in every round.
const MEMORY: Duration = Duration::from_secs(10);

/// It offloads only its own shard's calls.
pub(crate) struct Balancer {
    shard: ShardId,
    pub mode: Balancing,
    next_round: Option<Time>,
    /// Where the next round begins in the list of peers.
    rotation: usize,
    /// When each peer last had room for each pool.
    helpers: BTreeMap<(PoolId, NodeId), Time>,
}

impl Balancer {
    pub fn new(shard: ShardId) -> Self {
        let (mode, next_round, rotation, helpers) = Default::default();
        Self { shard, mode, next_round, rotation, helpers }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.next_round
    }

    /// Notes that a call has been queued. An urgent one does not wait for the next round.
    pub fn call_queued(&mut self, is_urgent: bool, now: Time) {
        if self.mode != Balancing::Off {
            let due = if is_urgent { now } else { now + OFFLOAD_DELAY };
            self.next_round = Some(self.next_round.map_or(due, |known| known.min(due)));
        }
    }

    /// Asks peers for room, if a round is due.
    pub fn tick<V: Version>(&mut self, engine: &mut Engine, dispatcher: &Dispatcher<V>, now: Time) {
        if self.mode == Balancing::Off || self.next_round.is_some_and(|due| now < due) {
            return;
        }
        self.helpers.retain(|_, had_room_at| now < *had_room_at + MEMORY);
        self.next_round = dispatcher.has_queue().then_some(now + ROUND);
        let (peers, backlogs) = (engine.peers(), dispatcher.backlogs(self.shard, now));
        if peers.is_empty() || backlogs.is_empty() {
            return;
        }
        self.rotation = (self.rotation + PEERS_A_ROUND) % peers.len();
        let next = peers.iter().cycle().skip(self.rotation).take(PEERS_A_ROUND);
        for (pool, backlog) in backlogs {
            let known = self.helpers.range((pool, NodeId(0))..=(pool, NodeId(u16::MAX)));
            for peer in BTreeSet::from_iter(known.map(|(key, _)| &key.1).chain(next.clone())) {
                engine.send_balance(*peer, backlog);
            }
        }
    }

    /// Answers a peer's backlog with room, or its room with calls.
    pub fn hear<V: Version>(
        &mut self,
        peer: NodeId,
        balance: Balance,
        version: &V,
        engine: &mut Engine,
        dispatcher: &mut Dispatcher<V>,
        now: Time,
    ) {
        if balance.kind != BalanceKind::Room {
            let is_open = self.mode == Balancing::Both;
            let calls = if is_open { dispatcher.room_for(version, balance, now) } else { 0 };
            if calls > 0 {
                engine.send_balance(peer, Balance { calls, kind: BalanceKind::Room, ..balance });
            }
            return;
        }
        let pool = PoolId::of(version, balance.function);
        let is_stranded = !dispatcher.can_run(version, balance.function);
        self.helpers.insert((pool, peer), now);
        for _ in engine.calls_in_transit(peer, balance.function)..balance.calls {
            let may_go = |call: &Call| engine.may_offload(call.place.epoch, peer);
            let Some(call) = dispatcher.take_to_offload(pool, self.shard, may_go, now) else {
                break;
            };
            engine.offload(call, peer, is_stranded, now);
        }
    }
}
