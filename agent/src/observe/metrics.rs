//! The agent's Prometheus metrics: those of the node, and the list of its workflows' series.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use levada_proto::control::{MEASURED, Sample, Series};
use levada_store::Tier;
use levada_system::blocking;
use levada_workflow::Workflow;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Counter, Gauge, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};

use super::series::{WorkflowSeries, label};
use super::version::VersionMetrics;

pub(crate) struct Metrics {
    registry: Registry,
    /// Each workflow's series, by its name. Only threads that may block take this lock, or the
    /// registry's.
    workflows: Mutex<BTreeMap<String, Registered>>,
    /// The bytes of live values in the store, indexed by tier.
    pub store_bytes: [IntGauge; 3],
    pub asked_bytes: IntGauge,
    pub used_bytes: IntGauge,
    pub reclaimed_bytes: IntGauge,
    pub gained_bytes: IntGauge,
    pub peers_unreachable: IntGauge,
    pub peer_messages: IntCounter,
    pub peer_transfer_bytes: IntCounter,
    pub peer_transfer_seconds: Counter,
    pub controller_messages: IntCounterVec,
    pub packs_fetched: IntCounter,
    pub store_quota_bytes: IntGauge,
    pub active_calls: IntGauge,
    pub engine_entries: IntGauge,
    pub longest_pause: Gauge,
    pub shard_runs: IntCounterVec,
    pub io_uring: IntGauge,
    pub journal_syncs: IntCounter,
    pub journal_full: IntGauge,
    pub database: DatabaseMetrics,
    pub schedules: ScheduleMetrics,
    /// A counter for each HTTP status with which a new run may be refused.
    pub refused_runs: [(u16, IntCounter); 3],
}

/// Times in seconds since 1970, by workflow.
pub(crate) struct ScheduleMetrics {
    /// The oldest firing that has neither started a run nor been skipped.
    pub due_at: IntGaugeVec,
    /// When a scheduled run last failed here. Unlike a counter's increase, a time is not missed if
    /// the failure comes before the first scrape.
    pub failed_at: IntGaugeVec,
}

pub(crate) struct DatabaseMetrics {
    pub is_away: IntGauge,
    pub statements: IntCounter,
    pub runs_taken_over: IntCounter,
    pub replacements: IntCounter,
}

/// A workflow's series, and the versions that count in them.
struct Registered {
    series: Arc<WorkflowSeries>,
    versions: Vec<Weak<Workflow>>,
}

impl Metrics {
    pub fn new() -> Arc<Self> {
        let registry =
            Registry::new_custom(Some("levada".into()), None).expect("it is a valid prefix");
        let counter = |name, help| add(&registry, IntCounter::new(name, help));
        let gauge = |name, help| add(&registry, IntGauge::new(name, help));
        let store_bytes = Opts::new("store_bytes", "Live values in the store");
        let store_bytes = add(&registry, IntGaugeVec::new(store_bytes, &["tier"]));
        let to_controller = Opts::new("controller_messages_total", "Sent to the controller");
        let transferring = Counter::new("peer_transfer_seconds_total", "The time that those took");
        let pause =
            Gauge::new("loop_longest_pause_seconds", "Of any thread that serves runs, lately");
        let shard_runs =
            Opts::new("shard_runs_total", "Runs that this home has begun on each shard");
        let by_workflow =
            |name, help| add(&registry, IntGaugeVec::new(Opts::new(name, help), &["workflow"]));
        let refused =
            Opts::new("refused_runs_total", "Requests for a new run that were turned away");
        let refused = add(&registry, IntCounterVec::new(refused, &["status"]));
        Arc::new(Self {
            schedules: ScheduleMetrics {
                due_at: by_workflow(
                    "schedule_due_timestamp_seconds",
                    "The oldest firing that has yet to start its run",
                ),
                failed_at: by_workflow(
                    "schedule_failure_timestamp_seconds",
                    "When a scheduled run last failed here",
                ),
            },
            // Each series starts at zero, so that Prometheus sees its first increase.
            refused_runs: [429, 503, 507]
                .map(|status| (status, refused.with_label_values(&[status.to_string()]))),
            workflows: Mutex::default(),
            store_bytes: Tier::ALL.map(|tier| store_bytes.with_label_values(&[tier.name()])),
            asked_bytes: gauge("memory_asked_bytes", "The `memory` of all instances"),
            used_bytes: gauge("memory_used_bytes", "What they hold now"),
            reclaimed_bytes: gauge("memory_reclaimed_bytes", "Taken from instances' limits"),
            gained_bytes: gauge(
                "memory_gained_bytes",
                "The part of that which more instances have",
            ),
            peers_unreachable: gauge(
                "peers_unreachable",
                "Nodes that are up, but out of this one's reach",
            ),
            peer_messages: counter("peer_messages_total", "Messages sent to other agents"),
            peer_transfer_bytes: counter(
                "peer_transfer_bytes_total",
                "Large values received from peers",
            ),
            peer_transfer_seconds: add(&registry, transferring),
            controller_messages: add(&registry, IntCounterVec::new(to_controller, &["kind"])),
            packs_fetched: counter("packs_fetched_total", "Versions fetched from the controller"),
            store_quota_bytes: gauge("store_quota_bytes", "The memory that the store may use"),
            active_calls: gauge("active_calls", "Calls that are queued or running here"),
            engine_entries: gauge("engine_entries", "Runs, scopes, calls and timers remembered"),
            longest_pause: add(&registry, pause),
            shard_runs: add(&registry, IntCounterVec::new(shard_runs, &["shard"])),
            io_uring: gauge("io_uring", "1 if io_uring is in use, 0 if it is forbidden"),
            journal_full: gauge("journal_full", "1 while new runs are refused for the disk"),
            journal_syncs: counter(
                "journal_syncs_total",
                "Times that the journal waited for the disk",
            ),
            database: DatabaseMetrics {
                is_away: gauge("database_away", "1 while it cannot write to the database"),
                statements: counter("database_statements_total", "Sent, without heartbeats"),
                runs_taken_over: counter(
                    "runs_taken_over_total",
                    "From homes that were lost or left",
                ),
                replacements: counter(
                    "home_replaced_total",
                    "Times that others took its runs over",
                ),
            },
            registry,
        })
    }

    /// Gives a version its series, which stay for as long as its `workflow` is held. It blocks.
    pub fn add_version(&self, workflow: &Arc<Workflow>) -> VersionMetrics {
        let mut workflows = self.workflows.lock();
        let registered = workflows.entry(workflow.name.clone()).or_insert_with(|| {
            let series = WorkflowSeries::new(&workflow.name).expect("its names are valid");
            for collector in series.collectors() {
                self.registry.register(collector).expect("no other workflow has its name");
            }
            Registered { series: Arc::new(series), versions: Vec::new() }
        });
        if !workflow.schedules.is_empty() {
            self.schedules.failed_at.with_label_values(&[&workflow.name]);
        }
        registered.versions.push(Arc::downgrade(workflow));
        VersionMetrics::new(registered.series.clone(), workflow)
    }

    /// Removes the series of workflows, steps and functions that are loaded no more. It blocks.
    pub fn forget_unloaded(&self) {
        self.workflows.lock().retain(|name, Registered { series, versions }| {
            let loaded: Vec<_> = versions.iter().filter_map(Weak::upgrade).collect();
            if loaded.is_empty() {
                series.collectors().into_iter().for_each(|it| _ = self.registry.unregister(it));
                _ = self.schedules.failed_at.remove_label_values(&[name]);
            } else if loaded.len() < versions.len() {
                series.retain(&loaded);
                *versions = loaded.iter().map(Arc::downgrade).collect();
            }
            !loaded.is_empty()
        });
    }

    /// Reads the registry on another thread, as that takes long when there are many series.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Registry) -> T + Send + 'static,
    ) -> T {
        let registry = self.registry.clone();
        blocking(move || read(&registry)).await
    }

    /// Returns the series from which the controller plans. It blocks.
    pub fn samples(registry: &Registry) -> Vec<Sample> {
        let mut samples = Vec::new();
        for family in registry.gather() {
            let base = family.name().trim_start_matches("levada_");
            let measured =
                |suffix| Some(format!("{base}{suffix}")).filter(|name| MEASURED.contains(&&**name));
            let names = ["", "_count", "_sum"].map(measured);
            for metric in family.get_metric() {
                let histogram = metric.get_histogram();
                let plain = metric.get_counter().get_value() + metric.get_gauge().get_value();
                let values =
                    [plain, histogram.get_sample_count() as f64, histogram.get_sample_sum()];
                for (name, value) in names.iter().zip(values) {
                    let series =
                        name.as_ref().map(|name| Series::new(name, |key| label(metric, key)));
                    samples.extend(series.map(|series| (series, value)));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_outlive_a_version_and_go_with_their_step_or_their_workflow() {
        let metrics = Metrics::new();
        let load = |step: &str| {
            let yaml = format!(
                "name: w\nfunctions: {{f: {{handler: m.f}}}}\nsteps: [{{id: {step}, call: f}}]"
            );
            let workflow = Arc::new(Workflow::parse(&yaml, "levada.yaml".as_ref()).unwrap());
            let version = metrics.add_version(&workflow);
            version.step(workflow.graph.ops().find(|op| op.1.label == step).unwrap().0);
            version.run_duration.observe(1.0);
            version
        };
        let shown = |name: &str| {
            metrics.forget_unloaded();
            let all = Metrics::samples(&metrics.registry).into_iter();
            let own = all.filter(|(series, _)| series.name == name && series.workflow == "w");
            own.map(|(series, value)| format!("{}{value}", series.step)).collect::<Vec<_>>()
        };
        let (old, new) = (load("a"), load("b"));
        assert_eq!(shown("step_duration_seconds_count"), ["a0", "b0"]);
        drop(old);
        assert_eq!(shown("step_duration_seconds_count"), ["b0"]);
        assert_eq!(shown("run_duration_seconds_count"), ["2"]);
        drop(new);
        assert_eq!(shown("run_duration_seconds_count"), [""; 0]);
        let _again = load("a");
        assert_eq!(shown("run_duration_seconds_count"), ["1"]);
    }
}
