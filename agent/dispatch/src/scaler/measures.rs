//! What instances tell the scaler of their memory and of their use of the cores.

use std::time::Duration;

use levada_engine::Time;

use super::{Instance, Order, Scaler, State};
use crate::affinity::Queued;
use crate::holdings::Resources;
use crate::ids::{InstanceId, PoolId};

/// The most instances of a pool that are sampled at once.
const SAMPLED_AT_ONCE: usize = 8;

impl<C: Queued> Scaler<C> {
    pub fn is_paused(&self, id: InstanceId) -> bool {
        self.paused.contains_key(&id)
    }

    /// Returns the call that an instance is running, unless it is shared.
    pub fn running_call(&self, id: InstanceId) -> Option<C> {
        let State::Busy { call, .. } = self.instances.get(&id)?.state else { return None };
        call
    }

    /// Notes an instance's memory limit, and whether it waits for a higher one.
    pub fn memory_changed(&mut self, id: InstanceId, limit_bytes: u64, is_paused: bool, now: Time) {
        let instance = self.instances.get_mut(&id);
        let Some(instance) = instance.filter(|it| !matches!(it.state, State::Stopping)) else {
            return;
        };
        let pool = self.pools.get_mut(&instance.pool).expect("a pool outlives its instances");
        let before = std::mem::replace(&mut instance.limit_bytes, limit_bytes);
        pool.latest_limit_bytes = Some(limit_bytes);
        self.holdings.remove(&pool.settings.workflow, Resources::of_one(before));
        self.holdings.add(&pool.settings.workflow, Resources::of_one(limit_bytes));
        match is_paused {
            true => _ = self.paused.entry(id).or_insert(now),
            false => _ = self.paused.remove(&id),
        }
        self.grow_pools(now);
    }

    /// Has a pool's busy instances sampled, if it is time to.
    pub(super) fn sample(&mut self, id: PoolId, now: Time) {
        let pool = self.pools.get_mut(&id).expect("it is being served");
        if pool.take_due_sample(now) {
            // A paused instance would look as if its function waited.
            let busy = pool.busy.iter().filter(|(_, id)| !self.paused.contains_key(id));
            let stride = pool.busy.len().div_ceil(SAMPLED_AT_ONCE);
            self.orders.extend(busy.step_by(stride).map(|&(_, id)| Order::Sample(id)));
        }
    }

    pub fn sampled(&mut self, id: InstanceId, computing: Duration, of: Duration, now: Time) {
        if let Some(&Instance { pool, .. }) =
            self.instances.get(&id).filter(|_| !self.is_paused(id))
        {
            self.pool(pool).note_sample(computing, of);
            self.serve(pool, now);
        }
    }
}
