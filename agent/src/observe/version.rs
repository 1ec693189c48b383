//! The series that one version of a workflow counts in. Each is looked up once, not at each call.

use std::sync::{Arc, OnceLock};

use levada_proto::OpId;
use levada_workflow::Workflow;
use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter, IntCounterVec, IntGauge};
use rustc_hash::FxHashMap;

use super::series::{EdgeTraffic, Traffic, WorkflowSeries};

pub(crate) struct VersionMetrics {
    series: Arc<WorkflowSeries>,
    workflow: Arc<Workflow>,
    /// Each step's series, indexed by op. Only steps that run on this node get series.
    steps: Vec<OnceLock<StepMetrics>>,
    /// Each edge's counters, by its two ends and its path.
    edges: Mutex<FxHashMap<([OpId; 2], &'static str), EdgeCounters>>,
    pub succeeded: IntCounter,
    pub failed: IntCounter,
    pub cancelled: IntCounter,
    pub recoveries: IntCounter,
    pub run_duration: Histogram,
    pub active_runs: IntGauge,
}

struct EdgeCounters {
    /// The bytes of all the workflow's versions.
    series: IntCounter,
    /// How many values this version has passed.
    values: u64,
    /// The bytes of those.
    bytes: u64,
}

pub(crate) struct StepMetrics {
    pub duration: Histogram,
    pub queue: Histogram,
}

impl VersionMetrics {
    pub(super) fn new(series: Arc<WorkflowSeries>, workflow: &Arc<Workflow>) -> Self {
        Self {
            workflow: workflow.clone(),
            steps: workflow.graph.ops().map(|_| OnceLock::new()).collect(),
            edges: Mutex::default(),
            succeeded: series.runs.with_label_values(&["succeeded"]),
            failed: series.runs.with_label_values(&["failed"]),
            cancelled: series.runs.with_label_values(&["cancelled"]),
            recoveries: series.recoveries.with_label_values::<&str>(&[]),
            run_duration: series.run_duration.with_label_values::<&str>(&[]),
            active_runs: series.active_runs.with_label_values::<&str>(&[]),
            series,
        }
    }

    pub fn step(&self, op: OpId) -> &StepMetrics {
        self.steps[op.index()].get_or_init(|| {
            let labels = [&self.workflow.graph.op(op).label];
            StepMetrics {
                duration: self.series.step_duration.with_label_values(&labels),
                queue: self.series.step_queue.with_label_values(&labels),
            }
        })
    }

    /// Counts a new instance, and returns the gauge to lower when it is gone.
    pub fn instance_started(&self, function: usize) -> IntGauge {
        let labels = [&self.workflow.functions[function].name];
        self.series.cold_starts.with_label_values(&labels).inc();
        // Prometheus sees the first increase only of a series that was there before.
        self.series.calls_repeated.with_label_values(&labels);
        self.series.calls_paused.with_label_values(&labels);
        let count = self.series.instances.with_label_values(&labels);
        count.inc();
        count
    }

    pub fn call_repeated(&self, function: usize) {
        self.count(&self.series.calls_repeated, function);
    }

    pub fn call_paused(&self, function: usize) {
        self.count(&self.series.calls_paused, function);
    }

    pub fn call_offloaded(&self, function: usize) {
        self.count(&self.series.calls_offloaded, function);
    }

    fn count(&self, counters: &IntCounterVec, function: usize) {
        counters.with_label_values(&[&self.workflow.functions[function].name]).inc();
    }

    pub fn skipped_firings(&self, reason: &str) -> IntCounter {
        self.series.skipped_firings.with_label_values(&[reason])
    }

    /// Returns a closure that gives a function's gauges of its latest and its highest peak, given
    /// the source of the measurements.
    pub fn memory_gauges(&self, function: usize) -> impl Fn(&str) -> [IntGauge; 2] + use<> {
        let (series, name) = (self.series.clone(), self.workflow.functions[function].name.clone());
        move |source| {
            let latest = series.memory_peak.with_label_values(&[&name, source]);
            [latest, series.memory_highest.with_label_values(&[&name])]
        }
    }

    /// Returns a closure that sets how much a function waits, given its index.
    pub fn waiting_gauges(&self) -> impl Fn(usize, i64) + use<> {
        let names = Vec::from_iter(self.workflow.functions.iter().map(|it| it.name.clone()));
        let gauges = self.series.waiting.clone();
        move |function, percent| gauges.with_label_values(&[&names[function]]).set(percent)
    }

    pub fn count_edge(&self, edge: [OpId; 2], path: &'static str, bytes: u64) {
        let look_up = || {
            let [from, to] = edge.map(|op| self.workflow.graph.op(op).label.as_str());
            let series = self.series.edge_bytes.with_label_values(&[from, to, path]);
            EdgeCounters { series, values: 0, bytes: 0 }
        };
        let mut edges = self.edges.lock();
        let counters = edges.entry((edge, path)).or_insert_with(look_up);
        counters.series.inc_by(bytes);
        counters.values += 1;
        counters.bytes += bytes;
    }

    pub fn traffic(&self) -> Traffic {
        // The labels are copied after the lock is released, since every hop takes it.
        let counts: Vec<_> =
            self.edges.lock().iter().map(|((edge, _), it)| (*edge, it.values, it.bytes)).collect();
        let describe = |(edge, values, bytes): ([OpId; 2], _, _)| {
            let [from, to] = edge.map(|op| self.workflow.graph.op(op).label.clone());
            EdgeTraffic { from, to, values, bytes }
        };
        Traffic { edges: counts.into_iter().map(describe).collect() }
    }
}
