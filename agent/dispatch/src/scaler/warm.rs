//! The scaler's part in getting a new deployment ready.

use levada_engine::Time;

use super::{EVICTABLE_AFTER, Instance, Scaler, State};
use crate::affinity::Queued;
use crate::ids::{InstanceId, PoolId};

impl<C: Queued> Scaler<C> {
    /// Asks for the given number of instances in each pool.
    pub fn warm(&mut self, pools: &[(PoolId, u32)], now: Time) {
        for &(id, count) in pools {
            self.pool(id).warming = count;
            self.growing.insert(id);
        }
        self.grow_pools(now);
    }

    /// Ends a pool's warming and returns true, once its handler is known to load and it has the
    /// instances that it asked for, or all that fit.
    pub fn finish_warming(&mut self, id: PoolId) -> bool {
        let is_warm =
            self.pools.get(&id).is_none_or(|pool| pool.start_time.is_some() && pool.starting == 0);
        if is_warm {
            self.abandon_warming(id);
        }
        is_warm
    }

    pub fn abandon_warming(&mut self, id: PoolId) {
        self.pools.entry(id).and_modify(|pool| pool.warming = 0);
    }

    pub fn starting_pool(&self, id: InstanceId) -> Option<PoolId> {
        let Instance { pool, state, .. } = self.instances.get(&id)?;
        matches!(state, State::Starting).then_some(*pool)
    }

    pub fn in_use(&self, id: PoolId, now: Time) -> u32 {
        let Some(pool) = self.pools.get(&id) else { return 0 };
        let lately_idle = pool.idle.iter().filter(|(since, _)| now < *since + EVICTABLE_AFTER);
        (pool.busy.len() + lately_idle.count()) as u32
    }
}
