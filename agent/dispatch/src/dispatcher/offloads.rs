//! Which calls go to other nodes, and which of other nodes' calls are taken here.

use std::time::Duration;

use levada_engine::{Call, CallId, CallSource, Event, Time};
use levada_proto::ShardId;
use levada_proto::offload::{Balance, BalanceKind};
use levada_workflow::Function;

use super::Dispatcher;
use crate::calls::Entry;
use crate::ids::{PoolId, Version};
use crate::interface::{Effect, GUEST_PATIENCE, OFFLOAD_DELAY};

/// How long a stranded call looks for a node with room, before it joins the queue of a full one.
const STRANDED_PATIENCE: Duration = Duration::from_millis(300);
/// A call is offloaded only if its arguments would take less time than the call at this rate.
const BYTES_A_SECOND: f64 = 100e6;
/// How far into a queue a call to offload is looked for.
const SEARCH_DEPTH: usize = 64;

impl<V: Version> Dispatcher<V> {
    /// True if any call is queued for an instance, or for a node that can run it.
    pub fn has_queue(&self) -> bool {
        self.scaler.queues().next().is_some() || self.stranded.values().any(|it| !it.is_empty())
    }

    /// Lists the pools with calls of that shard for another node, each with the request to send.
    /// For a queue, only the shard with the next call to go asks, or each would be promised the same
    /// room.
    pub fn backlogs(&self, shard: ShardId, now: Time) -> Vec<(PoolId, Balance)> {
        let pools = self.stranded.keys().copied().chain(self.scaler.queues());
        let backlog = |pool| {
            let next = self.next_to_offload(pool, shard, |_| true, now);
            let (first, calls) = next.filter(|(first, _)| first.shard() == shard)?;
            let Entry { call, queued_at, .. } = &self.calls[&first];
            let is_overdue =
                self.stranded.contains_key(&pool) && now > *queued_at + STRANDED_PATIENCE;
            let kind = if is_overdue { BalanceKind::Stranded } else { BalanceKind::Queued };
            let Call { plan, function, .. } = **call;
            Some((pool, Balance { plan, function, calls, kind }))
        };
        pools.filter_map(backlog).collect()
    }

    /// Takes a shard's call out of a pool's queue for another node. Unless it is stranded, it must be worth
    /// that, and be one for which `may_go` holds.
    pub fn take_to_offload(
        &mut self,
        pool: PoolId,
        shard: ShardId,
        may_go: impl Fn(&Call) -> bool,
        now: Time,
    ) -> Option<Call> {
        let is_its_own = |call: &Call| call.id.shard() == shard && may_go(call);
        let (id, _) = self.next_to_offload(pool, shard, is_its_own, now)?;
        let entry = self.calls.remove(&id).expect("queues have only calls of the table");
        self.stranded.entry(pool).and_modify(|calls| _ = calls.remove(&(shard, id)));
        self.scaler.cancel(pool, None, id, now);
        let (version, function) = (entry.version, entry.call.function);
        self.effects.push_back(Effect::CallOffloaded { version, function });
        Some(Call { queued_for: now - entry.queued_at, ..Call::clone(&entry.call) })
    }

    /// Returns how many calls of another node's backlog this node can take.
    pub fn room_for(&mut self, version: &V, backlog: Balance, now: Time) -> u32 {
        let pool = PoolId::of(version, backlog.function);
        if self.stranded.contains_key(&pool) {
            return 0;
        }
        // Stranded calls get their turn even on a node that is always full.
        let is_guest = |call| self.calls[&call].call.source != CallSource::Own;
        let is_owed = backlog.kind == BalanceKind::Stranded
            && !self.scaler.queue(pool).rev().take(SEARCH_DEPTH).any(is_guest);
        let entries =
            self.awaiting_lease.iter().rev().take(SEARCH_DEPTH).filter_map(|id| self.calls.get(id));
        let coming = entries.filter(|entry| entry.pool() == pool).count() as u32;
        let room = self.scaler.room(pool, backlog.calls.saturating_add(coming), now);
        room.max(is_owed.into()).saturating_sub(coming)
    }

    /// Returns the call to offload next, and how many could go. A stranded call is of that shard.
    fn next_to_offload(
        &self,
        pool: PoolId,
        shard: ShardId,
        may_go: impl Fn(&Call) -> bool,
        now: Time,
    ) -> Option<(CallId, u32)> {
        if let Some(stranded) = self.stranded.get(&pool) {
            let first = stranded.range((shard, CallId(0))..=(shard, CallId(u64::MAX))).next();
            return first.map(|first| (first.1, stranded.len() as u32));
        }
        let overflow =
            Some(self.scaler.overflow(pool, OFFLOAD_DELAY)).filter(|calls| *calls > 0)?;
        let usual = self.scaler.usual_call_time(pool).unwrap_or_default();
        let is_worth_it = |id: &CallId| {
            let entry = &self.calls[id];
            let (call, waited) = (&entry.call, now - entry.queued_at);
            let moving = call.arguments.weight().total_bytes() as f64 / BYTES_A_SECOND;
            call.source == CallSource::Own
                && can_overflow(entry.function())
                && waited >= OFFLOAD_DELAY
                && moving < usual.max(waited).as_secs_f64()
                && may_go(call)
        };
        Some((self.scaler.queue(pool).take(SEARCH_DEPTH).find(is_worth_it)?, overflow))
    }

    /// Gives back the calls that were taken for room which is gone.
    pub(super) fn give_back_guests(&mut self, now: Time) {
        while let Some(&(due, call)) = self.guests.first()
            && due <= now
        {
            self.guests.pop_first();
            let Some(pool) = self.calls.get(&call).map(|entry| entry.pool()) else { continue };
            if self.scaler.is_queued(pool, call) && !self.scaler.is_starting(pool) {
                self.scaler.cancel(pool, None, call, now);
                self.give_back(call);
            } else {
                self.guests.insert((now + GUEST_PATIENCE, call));
            }
        }
    }

    /// Gives back a call that is in no queue or instance.
    pub(super) fn give_back(&mut self, call: CallId) {
        self.calls.remove(&call);
        self.events.push_back(Event::CallGivenBack(call));
    }
}

/// False if the function must stay on the nodes of its plan, or would gain nothing from others.
fn can_overflow(function: &Function) -> bool {
    function.avoid.is_empty() && function.spacing.is_none()
}
