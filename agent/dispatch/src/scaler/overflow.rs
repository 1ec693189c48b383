//! Which queued calls would be better off on another node, and how many of another's fit here.

use std::time::Duration;

use levada_engine::Time;

use super::{EVICTABLE_AFTER, Scaler};
use crate::affinity::Queued;
use crate::holdings::Resources;
use crate::ids::PoolId;
use crate::pool::Pool;

impl<C: Queued> Scaler<C> {
    /// Lists the pools that have queued calls.
    pub fn queues(&self) -> impl Iterator<Item = PoolId> {
        self.pools.iter().filter(|(_, pool)| !pool.queue.is_empty()).map(|(id, _)| *id)
    }

    /// Lists a pool's queued calls, oldest first.
    pub fn queue(&self, id: PoolId) -> impl DoubleEndedIterator<Item = C> {
        self.pools.get(&id).into_iter().flat_map(|pool| pool.queue.iter().copied())
    }

    /// Returns how many of a pool's queued calls would begin sooner elsewhere, even after `delay`.
    pub fn overflow(&self, id: PoolId, delay: Duration) -> u32 {
        self.pools.get(&id).map_or(0, |pool| pool.overflow(delay))
    }

    pub fn usual_call_time(&self, id: PoolId) -> Option<Duration> {
        self.pools.get(&id)?.call_time.recent()
    }

    pub fn is_queued(&self, id: PoolId, call: C) -> bool {
        self.pools.get(&id).is_some_and(|pool| pool.queue.contains(&call))
    }

    pub fn is_starting(&self, id: PoolId) -> bool {
        self.pools.get(&id).is_some_and(|pool| pool.starting > 0)
    }

    /// Returns how many more calls, up to `wanted`, a pool could begin as soon as instances have
    /// started.
    pub fn room(&mut self, id: PoolId, wanted: u32, now: Time) -> u32 {
        let fits = |pool: &Pool<C>| self.holdings.fits(pool.settings.memory_bytes);
        if !self.pools.get(&id).is_some_and(fits) || !self.paused.is_empty() {
            return 0;
        }
        // The asker's calls count as a queue, or the pool would never learn that it can grow.
        self.sample(id, now);
        let mut holdings = self.holdings.once_ended();
        for (_, other) in self.pools.iter().filter(|(other, _)| **other != id) {
            // Another workflow's function keeps its last instance.
            let last = u32::from(other.settings.workflow != self.pools[&id].settings.workflow);
            let spare = other.size().saturating_sub(other.min_instances.unwrap_or(0).max(last));
            let unused = other.idle.iter().filter(|(since, _)| now >= *since + EVICTABLE_AFTER);
            for (_, instance) in unused.take(spare as usize) {
                let taken = Resources::of_one(self.instances[instance].limit_bytes);
                holdings.remove(&other.settings.workflow, taken);
            }
        }
        let (pool, mut need) = (&self.pools[&id], self.need(id, self.most_growth()));
        let new =
            holdings.fill(&mut need, pool.headroom(now).min(self.device_room(id)).min(wanted));
        let idle = if pool.has_core_to_spare() { pool.idle.len() as u32 } else { 0 };
        let places = (idle + pool.starting + new).saturating_mul(pool.settings.calls_at_once);
        places.saturating_sub(pool.queue.len() as u32).min(wanted)
    }
}
