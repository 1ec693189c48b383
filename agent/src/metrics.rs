//! The agent's Prometheus metrics. Series are looked up once, not at each call.

use std::sync::{Arc, OnceLock};

use levada_proto::OpId;
use levada_proto::control::{MEASURED, Sample, Series};
use levada_workflow::Workflow;
use prometheus::core::Collector;
use prometheus::{
    Counter, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry,
};
use serde::{Deserialize, Serialize};

use crate::store::Tier;

#[rustfmt::skip]
const SECONDS: [f64; 20] = [
    0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05,
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 3600.0,
];

pub(crate) struct Metrics {
    pub registry: Registry,
    runs: IntCounterVec,
    recoveries: IntCounterVec,
    run_duration: HistogramVec,
    active_runs: IntGaugeVec,
    step_duration: HistogramVec,
    step_queue: HistogramVec,
    edge_bytes: IntCounterVec,
    instances: IntGaugeVec,
    cold_starts: IntCounterVec,
    squeezed: IntCounterVec,
    memory_peak: IntGaugeVec,
    memory_highest: IntGaugeVec,
    /// By tier.
    pub store_bytes: [IntGauge; 3],
    pub asked_bytes: IntGauge,
    pub used_bytes: IntGauge,
    pub reclaimed_bytes: IntGauge,
    pub peers_unreachable: IntGauge,
    pub peer_messages: IntCounter,
    pub peer_transfer_bytes: IntCounter,
    pub peer_transfer_seconds: Counter,
    pub controller_messages: IntCounterVec,
    pub packs_fetched: IntCounter,
    pub skipped_firings: IntCounterVec,
    pub store_quota_bytes: IntGauge,
    pub active_calls: IntGauge,
    pub engine_entries: IntGauge,
    pub io_uring: IntGauge,
    pub journal_syncs: IntCounter,
    pub journal_full: IntGauge,
}

/// Of one workflow on one node, since that started.
#[derive(Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub runs: f64,
    /// From, to and bytes. An edge may be here several times.
    pub edges: Vec<(String, String, f64)>,
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        let registry =
            Registry::new_custom(Some("levada".into()), None).expect("it is a valid prefix");
        let counter = |name, help, labels: &[&str]| {
            add(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let gauge = |name, help, labels: &[&str]| {
            add(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let seconds = |name, help, labels: &[&str]| {
            let options = HistogramOpts::new(name, help).buckets(SECONDS.into());
            add(&registry, HistogramVec::new(options, labels))
        };
        let lone_counter = |name, help| add(&registry, IntCounter::new(name, help));
        let lone_gauge = |name, help| add(&registry, IntGauge::new(name, help));
        let (step, function) = (&["workflow", "step"], &["workflow", "function"]);
        let store_bytes = gauge("store_bytes", "Live values in the store", &["tier"]);
        Arc::new(Self {
            runs: counter("runs_total", "Runs that ended here", &["workflow", "status"]),
            recoveries: counter(
                "recoveries_total",
                "Runs begun again for a lost node or link",
                &["workflow"],
            ),
            run_duration: seconds("run_duration_seconds", "From accepted to ended", &["workflow"]),
            active_runs: gauge("active_runs", "Runs under way with their home here", &["workflow"]),
            step_duration: seconds("step_duration_seconds", "A call's time on its instance", step),
            step_queue: seconds("step_queue_seconds", "A call's wait for an instance", step),
            edge_bytes: counter(
                "edge_bytes_total",
                "Bytes passed from a step here to a reader",
                &["workflow", "from", "to", "path"],
            ),
            instances: gauge("instances", "Processes or containers", function),
            cold_starts: counter("cold_starts_total", "Instances started", function),
            squeezed: counter(
                "calls_repeated_total",
                "Refused reclaimed memory, and run again",
                function,
            ),
            memory_peak: gauge(
                "function_memory_peak_bytes",
                "Of its latest call",
                &["workflow", "function", "source"],
            ),
            memory_highest: gauge("function_memory_highest_bytes", "Of any of its calls", function),
            store_bytes: Tier::ALL.map(|tier| store_bytes.with_label_values(&[tier.name()])),
            asked_bytes: lone_gauge("memory_asked_bytes", "The `memory` of all instances"),
            used_bytes: lone_gauge("memory_used_bytes", "What they hold now"),
            peers_unreachable: lone_gauge(
                "peers_unreachable",
                "Nodes that are up, but out of this one's reach",
            ),
            reclaimed_bytes: lone_gauge("memory_reclaimed_bytes", "Taken from instances' limits"),
            peer_messages: lone_counter("peer_messages_total", "Messages sent to other agents"),
            peer_transfer_bytes: lone_counter(
                "peer_transfer_bytes_total",
                "Large values received from peers",
            ),
            peer_transfer_seconds: add(
                &registry,
                Counter::new("peer_transfer_seconds_total", "The time that those took"),
            ),
            controller_messages: counter(
                "controller_messages_total",
                "Sent to the controller",
                &["kind"],
            ),
            packs_fetched: lone_counter(
                "packs_fetched_total",
                "Versions fetched from the controller",
            ),
            skipped_firings: counter(
                "skipped_firings_total",
                "Firings of schedules that started no run",
                &["workflow", "reason"],
            ),
            store_quota_bytes: lone_gauge("store_quota_bytes", "The memory that the store may use"),
            active_calls: lone_gauge("active_calls", "Calls that are queued or running here"),
            engine_entries: lone_gauge(
                "engine_entries",
                "Runs, scopes, calls and timers remembered",
            ),
            io_uring: lone_gauge("io_uring", "1 if io_uring is in use, 0 if it is forbidden"),
            journal_full: lone_gauge("journal_full", "1 while new runs are refused for the disk"),
            journal_syncs: lone_counter(
                "journal_syncs_total",
                "Times that the journal waited for the disk",
            ),
            registry,
        })
    }

    pub fn traffic(&self, workflow: &str) -> Traffic {
        // Labels come in the order of their names.
        let of_workflow = |counters: &IntCounterVec| {
            let series = counters.collect().into_iter().flat_map(|mut family| family.take_metric());
            let series = series.map(|metric| {
                let labels = metric.get_label().iter().map(|pair| pair.value().to_owned());
                (labels.collect::<Vec<_>>(), metric.get_counter().get_value())
            });
            series.filter(|(labels, _)| labels.last().is_some_and(|name| name == workflow))
        };
        let edges = of_workflow(&self.edge_bytes).filter_map(|(labels, bytes)| {
            let [from, _path, to, _workflow] = labels.try_into().ok()?;
            Some((from, to, bytes))
        });
        Traffic {
            edges: edges.collect(),
            runs: of_workflow(&self.runs).map(|(_, runs)| runs).sum(),
        }
    }

    /// The series from which the controller plans.
    pub fn samples(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for family in self.registry.gather() {
            for metric in family.get_metric() {
                let label = |key: &str| {
                    Some(
                        metric
                            .get_label()
                            .iter()
                            .find(|pair| pair.name() == key)?
                            .value()
                            .to_owned(),
                    )
                };
                let histogram = metric.get_histogram();
                let (count, sum) =
                    (histogram.get_sample_count() as f64, histogram.get_sample_sum());
                for (suffix, value) in [
                    ("", metric.get_counter().get_value() + metric.get_gauge().get_value()),
                    ("_count", count),
                    ("_sum", sum),
                ] {
                    let name = format!("{}{suffix}", family.name().trim_start_matches("levada_"));
                    samples.extend(
                        MEASURED.contains(&&*name).then(|| (Series::new(&name, label), value)),
                    );
                }
            }
        }
        samples
    }
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("its name and labels are valid");
    registry.register(Box::new(metric.clone())).expect("its name is unique");
    metric
}

/// The series of one version of a workflow.
pub(crate) struct Meters {
    metrics: Arc<Metrics>,
    workflow: Arc<Workflow>,
    /// By op. Only steps that run on this node get series.
    steps: Vec<OnceLock<StepMeters>>,
    pub succeeded: IntCounter,
    pub failed: IntCounter,
    pub cancelled: IntCounter,
    pub recoveries: IntCounter,
    pub run_duration: Histogram,
    pub active_runs: IntGauge,
}

pub(crate) struct StepMeters {
    pub duration: Histogram,
    pub queue: Histogram,
}

pub(crate) struct FunctionMeters {
    pub instances: IntGauge,
    pub cold_starts: IntCounter,
    pub squeezed: IntCounter,
}

impl Meters {
    pub fn new(metrics: &Arc<Metrics>, workflow: &Arc<Workflow>) -> Self {
        let name = workflow.name.as_str();
        Self {
            metrics: metrics.clone(),
            workflow: workflow.clone(),
            steps: workflow.graph.ops().map(|_| OnceLock::new()).collect(),
            succeeded: metrics.runs.with_label_values(&[name, "succeeded"]),
            failed: metrics.runs.with_label_values(&[name, "failed"]),
            cancelled: metrics.runs.with_label_values(&[name, "cancelled"]),
            recoveries: metrics.recoveries.with_label_values(&[name]),
            run_duration: metrics.run_duration.with_label_values(&[name]),
            active_runs: metrics.active_runs.with_label_values(&[name]),
        }
    }

    pub fn step(&self, op: OpId) -> &StepMeters {
        self.steps[op.index()].get_or_init(|| {
            let labels = [&self.workflow.name, &self.workflow.graph.op(op).label];
            StepMeters {
                duration: self.metrics.step_duration.with_label_values(&labels),
                queue: self.metrics.step_queue.with_label_values(&labels),
            }
        })
    }

    pub fn function(&self, index: usize) -> FunctionMeters {
        let labels = [&self.workflow.name, &self.workflow.functions[index].name];
        FunctionMeters {
            instances: self.metrics.instances.with_label_values(&labels),
            cold_starts: self.metrics.cold_starts.with_label_values(&labels),
            squeezed: self.metrics.squeezed.with_label_values(&labels),
        }
    }

    /// The latest peak, and the highest.
    pub fn memory(&self, index: usize, source: &str) -> [IntGauge; 2] {
        let (workflow, function) =
            (self.workflow.name.as_str(), self.workflow.functions[index].name.as_str());
        let Metrics { memory_peak, memory_highest, .. } = &*self.metrics;
        [
            memory_peak.with_label_values(&[workflow, function, source]),
            memory_highest.with_label_values(&[workflow, function]),
        ]
    }

    pub fn edge(&self, from: OpId, to: OpId, path: &str) -> IntCounter {
        let label = |op| self.workflow.graph.op(op).label.as_str();
        self.metrics.edge_bytes.with_label_values(&[
            &self.workflow.name,
            label(from),
            label(to),
            path,
        ])
    }
}
