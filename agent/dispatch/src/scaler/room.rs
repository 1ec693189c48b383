//! Which pool gets the next instance, and which instances give way to it.

use std::time::Duration;

use levada_engine::Time;

use super::devices::competes;
use super::{EVICTABLE_AFTER, Instance, Scaler, State};
use crate::affinity::Queued;
use crate::holdings::{Need, Resources};
use crate::ids::{InstanceId, PoolId};
use crate::pool::SPARE_IDLE_TIMEOUT;

/// How long a function waits for room before that is kept even from other functions' first
/// instances.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// The part of the node that functions' last warm instances may keep from pools that could grow.
const WARM_SHARE: f64 = 0.25;

/// An instance that could give way. The least of these goes first.
#[derive(PartialEq, PartialOrd)]
struct Candidate {
    /// True if it is one of its function's `min_instances`.
    is_promised: bool,
    is_in_use: bool,
    is_last: bool,
    /// The part of the node that its workflow does not hold.
    modesty: f64,
    is_busy: bool,
    since: Time,
    id: InstanceId,
}

impl<C: Queued> Scaler<C> {
    /// Lets other pools have an instance's place before it takes its next call.
    pub(super) fn offer_room(&mut self, pool: PoolId, now: Time) {
        if self.may_have_to_give_way(pool) {
            self.grow_pools(now);
        }
    }

    /// Returns false if nothing that waits for room could take it from this pool.
    pub(super) fn may_have_to_give_way(&self, id: PoolId) -> bool {
        let has_claim = |other: &PoolId| {
            let (own, Some(other)) = (&self.pools[&id], self.pools.get(other)) else {
                return false;
            };
            let [ours, theirs] = [own, other].map(|it| self.holdings.share(&it.settings.workflow));
            let is_smaller = other.size() < own.size();
            other.size() == 0
                || theirs < ours
                || is_smaller && (theirs == ours || competes(own, other))
        };
        !self.paused.is_empty() || self.growing.iter().any(has_claim)
    }

    /// Starts instances for the pools that want one, and makes room where that is fair.
    pub(super) fn grow_pools(&mut self, now: Time) {
        if !self.paused.is_empty() {
            return self.serve_paused(now);
        }
        while !self.growing.is_empty() && self.grow_one(now) {}
    }

    /// Starts one instance, or returns false. A pool that cannot grow holds up no other, except
    /// while room is being freed for it.
    fn grow_one(&mut self, now: Time) -> bool {
        self.growing.retain(|id| {
            let Some(pool) = self.pools.get_mut(id) else { return false };
            let wants_another = pool.wants_another(now);
            pool.refused_since.take_if(|_| !wants_another);
            wants_another
        });
        let rank = |id: &PoolId| {
            let pool = &self.pools[id];
            let (share, since) =
                (self.holdings.share(&pool.settings.workflow), pool.refused_since.unwrap_or(now));
            let is_starving = pool.size() == 0 && now > since + PATIENCE;
            let share = if is_starving { 0 } else { share.to_bits() };
            (
                !pool.has_demand(),
                pool.size() > 0,
                share,
                pool.size(),
                since,
                pool.queue.first().copied(),
            )
        };
        let mut pools = Vec::from_iter(self.growing.iter().copied());
        pools.sort_by_cached_key(rank);
        let (mut is_kept, growth_bytes) = (false, self.most_growth());
        for id in pools {
            let need = self.need(id, growth_bytes);
            if is_kept && !self.pools[&id].lacks_first_instance() {
                break;
            }
            let has_devices = self.has_devices(id);
            if has_devices && self.holdings.has_room(&need) {
                self.start(id);
                return true;
            }
            // To spare its calls a crossing, a pool takes only room that is free.
            self.pool(id).affinity.forget_crossings();
            if !self.pools[&id].wants_another(now) {
                self.growing.remove(&id);
                continue;
            }
            let waited = now - *self.pool(id).refused_since.get_or_insert(now);
            if !has_devices {
                self.free_devices_for(id, waited, now);
                continue;
            }
            is_kept = is_kept || self.make_room(id, &need, waited, now);
            if is_kept && waited > PATIENCE {
                break;
            }
        }
        false
    }

    /// Starts the first instances of the functions that have none, where there is room already.
    pub(super) fn start_first_instances(&mut self, now: Time) {
        for id in Vec::from_iter(self.growing.iter().copied()) {
            let Some(pool) = self.pools.get_mut(&id) else { continue };
            let is_wanted = pool.lacks_first_instance() && pool.wants_another(now);
            if is_wanted && self.has_devices(id) && self.holdings.has_room(&self.need(id, 0)) {
                self.start(id);
            }
        }
    }

    pub(super) fn need(&self, id: PoolId, growth_bytes: u64) -> Need {
        let pool = &self.pools[&id];
        let full_bytes = pool.settings.memory_bytes;
        let likely_bytes =
            pool.latest_limit_bytes.filter(|_| pool.size() > 0).unwrap_or(full_bytes);
        Need {
            workflow: pool.settings.workflow.clone(),
            full_bytes,
            likely_bytes,
            growth_bytes: growth_bytes.max(full_bytes - likely_bytes),
            is_basic: pool.size() < pool.min_instances.unwrap_or(0).max(1),
        }
    }

    pub(super) fn most_growth(&self) -> u64 {
        let growth = |it: &Instance<C>| self.pools[&it.pool].settings.memory_bytes - it.limit_bytes;
        self.instances.values().map(growth).max().unwrap_or(0)
    }

    /// Stops the idle ones of the instances that should give way to a pool. Returns true if the
    /// pool will soon have room.
    fn make_room(&mut self, id: PoolId, need: &Need, waited: Duration, now: Time) -> bool {
        let (mut holdings, mut need) = (self.holdings.once_ended(), need.clone());
        let wanted = self.pools[&id].instances_wanted();
        let coming = holdings.fill(&mut need, wanted);
        if coming == wanted {
            return true;
        }
        let is_first = coming == 0 && self.pools[&id].lacks_first_instance();
        let may_break_promises = is_first && !self.has_room_beside_minimums(&need);
        let (mut victims, lone) = (Vec::<InstanceId>::new(), self.lone_idle_instances());
        // Calls that have run for long may run for long yet, so nothing is kept waiting for them.
        for candidate in self.candidates(id, (waited / 2).max(EVICTABLE_AFTER), now) {
            let &Instance { pool: pool_id, limit_bytes, .. } = &self.instances[&candidate.id];
            let (pool, taken) = (&self.pools[&pool_id], Resources::of_one(limit_bytes));
            let lost = victims.iter().filter(|it| self.instances[*it].pool == pool_id).count();
            let (workflow, size) = (&pool.settings.workflow, pool.size() - lost as u32);
            let (is_own, is_spare) =
                (*workflow == need.workflow, size > pool.min_instances.unwrap_or(0));
            let is_fair = match candidate {
                _ if is_first => is_spare || is_own || may_break_promises,
                _ if !is_spare => false,
                Candidate { is_in_use: false, since, .. } => {
                    let is_crowded = holdings.share_of(lone) > WARM_SHARE;
                    size > 1 || is_own || is_crowded || now >= since + SPARE_IDLE_TIMEOUT
                }
                _ if is_own => size > self.pools[&id].size() + coming + 1,
                _ => size > 1 && holdings.stays_ahead(workflow, taken, &need),
            };
            if is_fair {
                holdings.remove(workflow, taken);
                victims.push(candidate.id);
                if holdings.has_room(&need) {
                    victims.into_iter().for_each(|victim| self.give_way(victim, waited));
                    return true;
                }
            }
        }
        coming > 0
    }

    /// Sums the instances that are idle, and the only ones of their functions.
    fn lone_idle_instances(&self) -> Resources {
        let mut sum = Resources::default();
        for (_, id) in self.pools.values().filter(|it| it.size() == 1).flat_map(|it| &it.idle) {
            sum += Resources::of_one(self.instances[id].limit_bytes);
        }
        sum
    }

    /// Lists the instances of other pools that are idle, or have been busy for less than `young`.
    fn candidates(&self, for_pool: PoolId, young: Duration, now: Time) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (_, pool) in self.pools.iter().filter(|(id, pool)| **id != for_pool && pool.size() > 0)
        {
            let modesty = 1.0 - self.holdings.share(&pool.settings.workflow);
            let idle = pool.idle.iter().map(|idle| (false, idle));
            let busy = pool.busy.iter().filter(|&&(since, id)| now < self.began(id, since) + young);
            let all = idle.chain(busy.map(|busy| (true, busy)));
            candidates.extend(all.map(|(is_busy, &(since, id))| Candidate {
                is_promised: !pool.has_spare(),
                is_in_use: is_busy || now < since + EVICTABLE_AFTER,
                is_last: pool.size() == 1,
                modesty,
                is_busy,
                since,
                id,
            }));
        }
        candidates.sort_by(|a, b| a.partial_cmp(b).expect("a share is a number"));
        candidates
    }

    /// Returns when the oldest call of a busy instance began.
    pub(super) fn began(&self, id: InstanceId, since: Time) -> Time {
        self.shared.get(&id).and_then(|it| it.running.values().min().copied()).unwrap_or(since)
    }

    /// Stops an idle instance. A shared one may never be idle, so after a while it retires.
    pub(super) fn give_way(&mut self, id: InstanceId, waited: Duration) {
        match self.instances[&id].state {
            State::Idle => _ = self.stop(id),
            State::Sharing { .. } if waited > EVICTABLE_AFTER => self.retire(id),
            _ => {}
        }
    }

    /// True if the need could be met without the `min_instances` of other workflows.
    fn has_room_beside_minimums(&self, need: &Need) -> bool {
        let mut holdings = self.holdings.emptied();
        for pool in self.pools.values().filter(|pool| pool.settings.workflow != need.workflow) {
            let slots = pool.size().min(pool.min_instances.unwrap_or(0));
            let memory_bytes = u64::from(slots) * pool.settings.memory_bytes;
            holdings.add(&pool.settings.workflow, Resources { slots, memory_bytes });
        }
        holdings.has_room(need)
    }
}
