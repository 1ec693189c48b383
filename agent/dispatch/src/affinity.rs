//! On which shards' threads a function's instances are.
//!
//! Any instance can take any shard's call, but a call that crosses to another thread wakes that
//! thread, and its answer wakes the first again. That matters only if calls are quick.

use std::collections::BTreeMap;

use levada_engine::CallId;
use levada_proto::ShardId;

/// This many crossings take about as long as the start of an instance.
const CROSSINGS_A_START: u32 = 2000;

/// A call in a pool's queue. Calls are served in their order.
pub(crate) trait Queued: Copy + Ord {
    fn shard(self) -> ShardId;
}

impl Queued for CallId {
    fn shard(self) -> ShardId {
        self.shard()
    }
}

#[derive(Default)]
pub(crate) struct Affinity {
    /// The number of instances on each shard that has any.
    instances: BTreeMap<ShardId, u32>,
    /// For each other shard, how many of its calls have crossed.
    crossings: BTreeMap<ShardId, u32>,
}

impl Affinity {
    pub fn has(&self, shard: ShardId) -> bool {
        self.instances.contains_key(&shard)
    }

    /// Counts the shards that have an instance.
    pub fn shards(&self) -> usize {
        self.instances.len()
    }

    pub fn note_crossing(&mut self, shard: ShardId) {
        let count = self.crossings.entry(shard).or_default();
        *count = count.saturating_add(1);
    }

    /// Returns a shard whose calls have crossed so often that an instance of its own would pay.
    pub fn lacking(&self) -> Option<ShardId> {
        self.crossings.iter().find(|(_, count)| **count >= CROSSINGS_A_START).map(|it| *it.0)
    }

    /// Chooses a new instance's shard. `caller` is that of the newest queued call. A function's first
    /// instance is on the first shard, which has all runs while the load is light.
    pub fn place(&mut self, caller: Option<ShardId>) -> ShardId {
        let wanted = self.lacking().or(caller).filter(|_| !self.instances.is_empty());
        let shard = wanted.unwrap_or(ShardId::FIRST);
        self.crossings.remove(&shard);
        *self.instances.entry(shard).or_default() += 1;
        shard
    }

    pub fn remove(&mut self, shard: ShardId) {
        self.instances.entry(shard).and_modify(|count| *count -= 1);
        self.instances.retain(|_, count| *count > 0);
        // Otherwise an instance that has idled out could come straight back.
        self.forget_crossings();
    }

    pub fn forget_crossings(&mut self) {
        self.crossings.clear();
    }
}

#[cfg(test)]
impl Queued for usize {
    fn shard(self) -> ShardId {
        ShardId::FIRST
    }
}
