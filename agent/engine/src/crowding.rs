//! Bounds the items of all `foreach` blocks on a node. Past a bound, each goes one item at a time.

use std::time::Duration;

use levada_proto::Epoch;

use crate::state::{Engine, Run};

/// The most open items in one run. Without it, nested windows would multiply.
const MAX_IN_A_RUN: u32 = 4096;
/// The most open items of the runs that have work to do in this shard.
const MAX_AT_WORK: u32 = 65_536;
/// The most open items on the node, with those of the runs that only wait.
const MAX_IN_ALL: u32 = 1 << 20;
/// How often the items of waiting runs are counted, while that could make a difference.
const COUNT_INTERVAL: Duration = Duration::from_millis(100);

impl Engine {
    pub(crate) fn is_crowded(&mut self, epoch: Epoch) -> bool {
        let own = self.runs.get(&epoch).map_or(0, |run| run.open_items);
        if own >= MAX_IN_A_RUN || self.counters.open_items_on_node() >= MAX_IN_ALL {
            return true;
        } else if self.counters.open_items() < MAX_AT_WORK {
            return false;
        }
        if self.now >= self.waiting_items.1 {
            let only_waits =
                |run: &&Run| run.ready.is_empty() && run.calls.len() == run.waits as usize;
            let count = self.runs.values().filter(only_waits).map(|run| run.open_items).sum();
            self.waiting_items = (count, self.now + COUNT_INTERVAL);
        }
        self.counters.open_items().saturating_sub(self.waiting_items.0) >= MAX_AT_WORK
    }
}
