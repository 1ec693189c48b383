//! What each workflow has lately used of the nodes.

use std::collections::HashMap;
use std::time::Duration;

use levada_proto::NodeId;
use levada_proto::cluster::Cluster;
use levada_proto::control::{HIGHEST_MEMORY, WAITING};
use parking_lot::Mutex;

use super::counters::{Growth, highest};
use super::source::Readings;

/// The weight of the latest round in the moving average of busy instances.
const WEIGHT: f64 = 0.1;

#[derive(Default)]
pub(crate) struct Usage {
    /// The most memory that a call has used, by workflow and function.
    peaks: Mutex<HashMap<(String, String), u64>>,
    /// The percentage of its slow calls that a function spends waiting, by the same.
    waiting: Mutex<HashMap<(String, String), u64>>,
    /// The average number of busy instances, by node and workflow.
    busy: Mutex<HashMap<(NodeId, String), f64>>,
}

impl Usage {
    pub fn peak_bytes(&self, workflow: &str, function: &str) -> Option<u64> {
        let peak = self.peaks.lock().get(&(workflow.to_owned(), function.to_owned())).copied();
        peak.filter(|peak| *peak > 0)
    }

    /// Returns how many calls of a function would keep one core busy, if it mostly waits.
    pub fn calls_for_a_core(&self, workflow: &str, function: &str) -> Option<u64> {
        let percent = *self.waiting.lock().get(&(workflow.to_owned(), function.to_owned()))?;
        (percent >= 80).then(|| 100 / (100 - percent.min(99)))
    }

    /// Returns how many instances all other workflows keep busy on a node.
    pub fn busy_with_others(&self, node: NodeId, workflow: &str) -> f64 {
        let busy = self.busy.lock();
        let others = busy.iter().filter(|((at, other), _)| *at == node && other != workflow);
        others.map(|(_, busy)| busy).sum()
    }

    pub(super) fn set_gauges(&self, readings: &Readings) {
        *self.peaks.lock() = highest(readings, HIGHEST_MEMORY);
        *self.waiting.lock() = highest(readings, WAITING);
    }

    /// Adds a round that lasted `time` to the average of busy instances.
    pub(super) fn add_round(
        &self,
        cluster: &Cluster,
        grown: &HashMap<String, Growth>,
        time: Duration,
    ) {
        let mut busy = self.busy.lock();
        busy.values_mut().for_each(|busy| *busy *= 1.0 - WEIGHT);
        for (workflow, growth) in grown {
            for (node, seconds) in growth.busy_seconds() {
                // A long call is counted all at once, when it ends.
                let slots = cluster.member(node).map_or(0, |member| member.capacity.slots);
                *busy.entry((node, workflow.clone())).or_default() +=
                    (seconds / time.as_secs_f64()).min(slots.into()) * WEIGHT;
            }
        }
        busy.retain(|_, busy| *busy > 0.01);
    }
}
