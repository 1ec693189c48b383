//! The Prometheus series of one workflow. All its versions share them, and they go with the last.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use levada_workflow::Workflow;
use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::proto::Metric;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts};
use serde::{Deserialize, Serialize};

#[rustfmt::skip]
const SECONDS: [f64; 20] = [
    0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05,
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 3600.0,
];

pub(super) struct WorkflowSeries {
    pub runs: IntCounterVec,
    pub recoveries: IntCounterVec,
    pub run_duration: HistogramVec,
    pub active_runs: IntGaugeVec,
    pub skipped_firings: IntCounterVec,
    pub step_duration: HistogramVec,
    pub step_queue: HistogramVec,
    pub edge_bytes: IntCounterVec,
    pub instances: IntGaugeVec,
    pub cold_starts: IntCounterVec,
    pub calls_repeated: IntCounterVec,
    pub calls_paused: IntCounterVec,
    pub calls_offloaded: IntCounterVec,
    pub memory_peak: IntGaugeVec,
    pub memory_highest: IntGaugeVec,
    pub waiting: IntGaugeVec,
}

/// What one version of a workflow has passed between its steps on one node, since it was loaded there.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Traffic {
    /// An edge may be listed several times.
    pub edges: Vec<EdgeTraffic>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct EdgeTraffic {
    pub from: String,
    pub to: String,
    pub values: u64,
    /// Of all those values.
    pub bytes: u64,
}

impl WorkflowSeries {
    pub fn new(workflow: &str) -> prometheus::Result<Self> {
        let options = |name, help| Opts::new(name, help).const_label("workflow", workflow);
        let counter = |name, help, labels: &[&str]| IntCounterVec::new(options(name, help), labels);
        let gauge = |name, help, labels: &[&str]| IntGaugeVec::new(options(name, help), labels);
        let seconds = |name, help, labels: &[&str]| {
            HistogramVec::new(
                HistogramOpts::from(options(name, help)).buckets(SECONDS.into()),
                labels,
            )
        };
        let (step, function) = (&["step"], &["function"]);
        Ok(Self {
            runs: counter("runs_total", "Runs that ended here", &["status"])?,
            recoveries: counter(
                "recoveries_total",
                "Runs begun again for a lost node or link",
                &[],
            )?,
            run_duration: seconds("run_duration_seconds", "From accepted to ended", &[])?,
            active_runs: gauge("active_runs", "Runs under way with their home here", &[])?,
            skipped_firings: counter(
                "skipped_firings_total",
                "Firings of schedules that started no run",
                &["reason"],
            )?,
            step_duration: seconds("step_duration_seconds", "A call's time on its instance", step)?,
            step_queue: seconds("step_queue_seconds", "A call's wait for an instance", step)?,
            edge_bytes: counter(
                "edge_bytes_total",
                "Bytes passed from a step here to a reader",
                &["from", "to", "path"],
            )?,
            instances: gauge("instances", "Processes or containers", function)?,
            cold_starts: counter("cold_starts_total", "Instances started", function)?,
            calls_repeated: counter(
                "calls_repeated_total",
                "Refused reclaimed memory, and run again",
                function,
            )?,
            calls_paused: counter("calls_paused_total", "Waited for memory to grow in", function)?,
            calls_offloaded: counter(
                "calls_offloaded_total",
                "Sent to another node to run",
                function,
            )?,
            memory_peak: gauge(
                "function_memory_peak_bytes",
                "Of its latest call",
                &["function", "source"],
            )?,
            waiting: gauge("function_waiting_percent", "Of its latest slow calls", function)?,
            memory_highest: gauge(
                "function_memory_highest_bytes",
                "Of any of its calls",
                function,
            )?,
        })
    }

    pub fn collectors(&self) -> Vec<Box<dyn Collector>> {
        fn boxed<C: Collector + Clone + 'static>(all: &[&C]) -> Vec<Box<dyn Collector>> {
            all.iter().map(|one| Box::new(C::clone(one)) as _).collect()
        }
        let mut all = boxed(&[&self.run_duration, &self.step_duration, &self.step_queue]);
        all.extend(boxed(&[
            &self.active_runs,
            &self.instances,
            &self.memory_peak,
            &self.memory_highest,
            &self.waiting,
        ]));
        all.extend(boxed(&[&self.runs, &self.recoveries, &self.skipped_firings]));
        all.extend(boxed(&[
            &self.edge_bytes,
            &self.cold_starts,
            &self.calls_repeated,
            &self.calls_paused,
            &self.calls_offloaded,
        ]));
        all
    }

    /// Removes the series of steps and functions that none of these versions has.
    pub fn retain(&self, versions: &[Arc<Workflow>]) {
        let ops = versions.iter().flat_map(|version| version.graph.ops());
        let steps: HashSet<&str> = ops.map(|(_, op)| op.label.as_str()).collect();
        let functions = versions.iter().flat_map(|version| &version.functions);
        let functions: HashSet<&str> = functions.map(|function| function.name.as_str()).collect();
        let is_known = |label: &str, value: &str| match label {
            "step" | "from" | "to" => steps.contains(value),
            "function" => functions.contains(value),
            _ => true,
        };
        for series in [&self.step_duration, &self.step_queue] {
            retain_labels(series, is_known);
        }
        for series in [
            &self.edge_bytes,
            &self.cold_starts,
            &self.calls_repeated,
            &self.calls_paused,
            &self.calls_offloaded,
        ] {
            retain_labels(series, is_known);
        }
        for series in [&self.instances, &self.memory_peak, &self.memory_highest, &self.waiting] {
            retain_labels(series, is_known);
        }
    }
}

pub(super) fn label(metric: &Metric, name: &str) -> Option<String> {
    Some(metric.get_label().iter().find(|pair| pair.name() == name)?.value().to_owned())
}

fn metrics_of(series: &impl Collector) -> impl Iterator<Item = Metric> {
    series.collect().into_iter().flat_map(|mut family| family.take_metric())
}

fn retain_labels<B: MetricVecBuilder>(
    series: &MetricVec<B>,
    is_known: impl Fn(&str, &str) -> bool,
) {
    for metric in metrics_of(series) {
        let pairs = metric.get_label().iter().map(|pair| (pair.name(), pair.value()));
        if !pairs.clone().all(|(label, value)| is_known(label, value)) {
            let own: HashMap<_, _> = pairs.filter(|(label, _)| *label != "workflow").collect();
            _ = series.remove(&own);
        }
    }
}
