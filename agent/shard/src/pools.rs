//! Keeps the dispatcher's pools open and sized for the plans of all shards.

use std::collections::BTreeMap;
use std::sync::Arc;

use levada_dispatch::{Dispatcher, Version};
use levada_engine::Time;
use levada_proto::ShardId;

/// The versions that a shard has plans for, by their number.
pub(crate) type Wants<V> = BTreeMap<u32, Want<V>>;

pub(crate) struct Want<V> {
    pub version: Arc<V>,
    /// How many instances of each function stay when idle. One that no plan puts here has no entry.
    pub min_instances: BTreeMap<usize, u32>,
}

/// A node's dispatcher, with what each shard wants of it. Shards adopt plans one after another, so
/// a version's pools stay until the last has let go.
pub(crate) struct Pools<V> {
    pub dispatcher: Dispatcher<V>,
    wants: BTreeMap<ShardId, Wants<V>>,
    is_closed: bool,
}

impl<V: Version> Pools<V> {
    pub fn new(dispatcher: Dispatcher<V>) -> Self {
        Self { dispatcher, wants: BTreeMap::new(), is_closed: false }
    }

    /// Opens a version's pools, and keeps them until that shard's next `set_wants`.
    pub fn open(&mut self, shard: ShardId, version: &Arc<V>) {
        if !self.is_closed {
            self.dispatcher.add_version(version);
            let want = || Want { version: version.clone(), min_instances: BTreeMap::new() };
            self.wants.entry(shard).or_default().entry(version.number()).or_insert_with(want);
        }
    }

    /// Closes the pools that no shard wants any more, and sets the others' `min_instances`.
    pub fn set_wants(&mut self, shard: ShardId, new: Wants<V>, now: Time) {
        let Self { dispatcher, wants, is_closed: false } = self else { return };
        let old = wants.insert(shard, new).unwrap_or_default();
        let wants_of = |number| wants.values().filter_map(move |its| its.get(&number));
        dispatcher.retain_versions(|number| wants_of(number).next().is_some(), now);
        let dropped = old.keys().filter(|number| !wants[&shard].contains_key(number));
        for &number in wants[&shard].keys().chain(dropped) {
            let Some(Want { version, .. }) = wants_of(number).next() else { continue };
            for function in 0..version.workflow().functions.len() {
                let counts = wants_of(number).filter_map(|want| want.min_instances.get(&function));
                dispatcher.set_min_instances(version, function, counts.max().copied(), now);
            }
        }
    }

    /// Stops every instance, and opens no pool again.
    pub fn close(&mut self, now: Time) {
        self.is_closed = true;
        self.wants.clear();
        self.dispatcher.retain_versions(|_| false, now);
    }

    /// Returns the dispatcher, unless it takes no more calls.
    pub fn if_open(&mut self) -> Option<&mut Dispatcher<V>> {
        (!self.is_closed).then_some(&mut self.dispatcher)
    }

    /// Returns true after `close`, once every instance is gone.
    pub fn are_gone(&self) -> bool {
        self.is_closed && self.dispatcher.resources_used().slots == 0
    }
}
