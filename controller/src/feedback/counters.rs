//! Computes how much the agents' counters have grown, and turns that growth into measurements.

use std::collections::{BTreeMap, HashMap};

use levada_partition::{Measurements, StepMeasurements};
use levada_proto::NodeId;
use levada_proto::control::{HIGHEST_MEMORY, Series, WAITING};

use super::source::Readings;

/// The bytes that must have crossed the network before its speed is estimated.
const ENOUGH_TRANSFERRED_BYTES: f64 = 16e6;

/// How much each series of each node has grown.
#[derive(Default)]
pub(crate) struct Growth(HashMap<(NodeId, Series), f64>);

/// Each node's counters at the last reading.
#[derive(Default)]
pub(super) struct Counters(HashMap<NodeId, HashMap<Series, f64>>);

impl Counters {
    /// Takes new readings, and returns each workflow's growth since the last ones.
    pub fn advance(&mut self, readings: Readings) -> HashMap<String, Growth> {
        let mut grown: HashMap<String, Growth> = HashMap::new();
        for (node, samples) in readings {
            let mut now: HashMap<Series, f64> = HashMap::new();
            samples
                .into_iter()
                .for_each(|(series, value)| *now.entry(series).or_default() += value);
            let before = self.0.remove(&node).unwrap_or_default();
            for (series, value) in now.iter_mut().filter(|(series, _)| {
                !series.workflow.is_empty() && ![HIGHEST_MEMORY, WAITING].contains(&&*series.name)
            }) {
                // A counter that has fallen by half was reset by its agent's restart. A smaller dip
                // is an older sample, as a Prometheus with replicas or two jobs may give.
                let last =
                    *before.get(series).filter(|last| **last <= 2.0 * *value).unwrap_or(&0.0);
                *value = value.max(last);
                let growth = *value - last;
                if growth > 0.0 {
                    grown
                        .entry(series.workflow.clone())
                        .or_default()
                        .0
                        .insert((node, series.clone()), growth);
                }
            }
            self.0.insert(node, now);
        }
        grown
    }

    /// Estimates the network's speed. Returns `None` until enough bytes have crossed it.
    pub fn bytes_per_second(&self) -> Option<f64> {
        let total = |name: &str| -> f64 {
            self.0
                .values()
                .flatten()
                .filter(|(series, _)| series.name == name)
                .map(|(_, value)| value)
                .sum()
        };
        let (bytes, seconds) =
            (total("peer_transfer_bytes_total"), total("peer_transfer_seconds_total"));
        (bytes > ENOUGH_TRANSFERRED_BYTES && seconds > 0.0).then(|| bytes / seconds)
    }
}

/// Returns a gauge's highest value on any node, by workflow and function.
pub(super) fn highest(readings: &Readings, gauge: &str) -> HashMap<(String, String), u64> {
    let mut peaks: HashMap<_, u64> = HashMap::new();
    for (series, value) in readings.values().flatten().filter(|(series, _)| series.name == gauge) {
        let peak = peaks.entry((series.workflow.clone(), series.function.clone())).or_default();
        *peak = (*peak).max(*value as u64);
    }
    peaks
}

impl Growth {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, more: Self) {
        more.0
            .into_iter()
            .for_each(|(series, growth)| *self.0.entry(series).or_default() += growth);
    }

    pub fn runs(&self) -> f64 {
        self.sums("run_duration_seconds_count", |_, _| ()).values().sum()
    }

    pub fn busy_seconds(&self) -> BTreeMap<NodeId, f64> {
        self.sums("step_duration_seconds_sum", |node, _| node)
    }

    /// Averages the growth over its runs, of which there must be some.
    pub fn measurements(&self, seconds: f64, bytes_per_second: Option<f64>) -> Measurements {
        let runs = self.runs();
        let by_step = |name| self.sums(name, |_, series| series.step.clone());
        let (running, queued) =
            (by_step("step_duration_seconds_sum"), by_step("step_queue_seconds_sum"));
        let steps = by_step("step_duration_seconds_count").into_iter().map(|(step, calls)| {
            let mean =
                |sums: &BTreeMap<String, f64>| sums.get(&step).map_or(0.0, |sum| sum / calls);
            let measured = StepMeasurements {
                seconds: mean(&running),
                queue_seconds: mean(&queued),
                calls: calls / runs,
            };
            (step, measured)
        });
        let edges =
            self.sums("edge_bytes_total", |_, series| (series.from.clone(), series.to.clone()));
        let homes = self.sums("run_duration_seconds_count", |node, _| node);
        Measurements {
            runs_per_second: runs / seconds,
            run_seconds: self.sums("run_duration_seconds_sum", |_, _| ()).values().sum::<f64>()
                / runs,
            steps: steps.collect(),
            edges: edges.into_iter().map(|(edge, bytes)| (edge, bytes / runs)).collect(),
            homes: homes.into_iter().map(|(node, accepted)| (node, accepted / runs)).collect(),
            bytes_per_second,
            peak_bytes: BTreeMap::new(),
        }
    }

    fn sums<K: Ord>(&self, name: &str, key: impl Fn(NodeId, &Series) -> K) -> BTreeMap<K, f64> {
        let mut sums = BTreeMap::new();
        for ((node, series), growth) in self.0.iter().filter(|((_, series), _)| series.name == name)
        {
            *sums.entry(key(*node, series)).or_default() += growth;
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_does_not_count_backwards_and_a_dip_is_no_restart() {
        let series = Series::new("levada_run_duration_seconds_count", |key| {
            (key == "workflow").then(|| "w".into())
        });
        let mut counters = Counters::default();
        let runs = [30.0, 50.0, 48.0, 50.0, 53.0, 4.0].map(|count| {
            let grown = counters.advance([(NodeId(0), vec![(series.clone(), count)])].into());
            grown.get("w").map_or(0.0, Growth::runs)
        });
        assert_eq!(runs, [30.0, 20.0, 0.0, 0.0, 3.0, 4.0]);
    }
}
