//! What each workflow has lately used of the nodes.

use std::collections::HashMap;
use std::time::Duration;

use levada_proto::NodeId;
use levada_proto::cluster::Cluster;
use parking_lot::Mutex;

use super::counters::Growth;

/// The weight of the latest round in the moving average of busy instances.
const WEIGHT: f64 = 0.1;

#[derive(Default)]
pub(crate) struct Usage {
    /// The most memory that a call has used, by workflow and function.
    peaks: Mutex<HashMap<(String, String), u64>>,
    /// The average number of busy instances, by node and workflow.
    busy: Mutex<HashMap<(NodeId, String), f64>>,
}

impl Usage {
    pub fn peak_bytes(&self, workflow: &str, function: &str) -> Option<u64> {
        let peak = self.peaks.lock().get(&(workflow.to_owned(), function.to_owned())).copied();
        peak.filter(|peak| *peak > 0)
    }

    /// Returns how many instances all other workflows keep busy on a node.
    pub fn busy_with_others(&self, node: NodeId, workflow: &str) -> f64 {
        let busy = self.busy.lock();
        let others = busy.iter().filter(|((at, other), _)| *at == node && other != workflow);
        others.map(|(_, busy)| busy).sum()
    }

    pub(super) fn set_peaks(&self, peaks: HashMap<(String, String), u64>) {
        *self.peaks.lock() = peaks;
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
