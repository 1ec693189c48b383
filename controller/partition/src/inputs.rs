//! What the partitioner is given: nodes, measurements, and which functions must be kept apart.

use std::collections::BTreeMap;
use std::sync::Arc;

use levada_proto::cluster::Capacity;
use levada_proto::limits::memory_margin_bytes;
use levada_proto::{NodeId, Offer};
use levada_workflow::{Function, Protocol};

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub id: NodeId,
    pub capacity: Capacity,
    pub offer: Arc<Offer>,
    /// The number of instances that other workflows keep busy on the node.
    pub busy: f64,
}

/// Averages over recent runs. What is missing counts as zero.
#[derive(Clone, Debug, Default)]
pub struct Measurements {
    pub runs_per_second: f64,
    pub run_seconds: f64,
    pub steps: BTreeMap<String, StepMeasurements>,
    /// The bytes that cross each edge in one run, by the labels of the two ends.
    pub edges: BTreeMap<(String, String), f64>,
    /// The share of runs that each node accepted.
    pub homes: BTreeMap<NodeId, f64>,
    /// The speed between nodes, if any large value has crossed.
    pub bytes_per_second: Option<f64>,
    /// The most memory that a call of each function has used.
    pub peak_bytes: BTreeMap<String, u64>,
}

/// Returns the memory that an instance takes of its node, once its limit has followed its peak.
pub fn counted_bytes(function: &Function, peak_bytes: Option<u64>) -> u64 {
    let makes_room = function.calls_per_instance == 1 && function.protocol != Protocol::Exec;
    let lowered = peak_bytes.filter(|_| makes_room).map(|peak| peak + memory_margin_bytes(peak));
    lowered.unwrap_or(u64::MAX).min(function.memory_bytes)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct StepMeasurements {
    /// How long one call runs.
    pub seconds: f64,
    pub queue_seconds: f64,
    /// How many calls the step makes in one run.
    pub calls: f64,
}

/// Says which functions must not share a node.
pub trait Contention {
    /// Returns the functions that this one must avoid, sorted. They must avoid it too.
    fn rivals(&self, function: usize) -> &[usize];
}

/// The contention that the workflow itself declares, with `avoid`.
impl Contention for Vec<Function> {
    fn rivals(&self, function: usize) -> &[usize] {
        &self[function].avoid
    }
}
