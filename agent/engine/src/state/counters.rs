//! What the engines of one node count together.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use levada_proto::ShardId;

use crate::types::CallId;

/// An engine adds its open items to the node's in steps of this many, as each addition takes a
/// cache line from the other engines.
const ITEMS_A_STEP: u32 = 1024;

/// The counters that all engines of a node share.
#[derive(Default)]
pub struct NodeCounters {
    calls: AtomicU64,
    open_items: AtomicU32,
}

/// One engine's view of the counters.
pub(crate) struct Counters {
    node: Arc<NodeCounters>,
    /// The sum of `Run::open_items` over this engine's runs.
    open_items: u32,
    /// How many of those the node's counter includes.
    added_items: u32,
}

impl Counters {
    pub fn new(node: Arc<NodeCounters>) -> Self {
        Self { node, open_items: 0, added_items: 0 }
    }

    /// Returns an id above all earlier ones on this node, since calls are served in that order.
    pub fn new_call_id(&self, shard: ShardId) -> CallId {
        CallId::new(self.node.calls.fetch_add(1, Relaxed) + 1, shard)
    }

    pub fn open_items(&self) -> u32 {
        self.open_items
    }

    pub fn open_items_on_node(&self) -> u32 {
        self.node.open_items.load(Relaxed) - self.added_items + self.open_items
    }

    pub fn open_item(&mut self) {
        self.set_open_items(self.open_items + 1);
    }

    pub fn close_items(&mut self, count: u32) {
        self.set_open_items(self.open_items - count);
    }

    fn set_open_items(&mut self, count: u32) {
        self.open_items = count;
        if count.abs_diff(self.added_items) >= ITEMS_A_STEP {
            self.node.open_items.fetch_add(count.wrapping_sub(self.added_items), Relaxed);
            self.added_items = count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engine_sees_about_how_many_items_the_others_have_open() {
        let node = Arc::<NodeCounters>::default();
        let [mut busy, mut other] = [node.clone(), node].map(Counters::new);
        other.open_item();
        (0..5000).for_each(|_| busy.open_item());
        assert_eq!((busy.open_items_on_node(), other.open_items_on_node()), (5000, 4097));
        busy.close_items(5000);
        assert_eq!((busy.open_items_on_node(), other.open_items_on_node()), (0, 1));
    }
}
