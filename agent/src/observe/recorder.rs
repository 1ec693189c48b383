//! Writes what calls and waits have done to the step log, and to traces.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use levada_dispatch::{CallRecord, Version};
use levada_engine::{Call, Lineage, Place, Time};
use levada_instance::Secrets;
use levada_proto::{Durability, FailureKind, RunId, Value};
use levada_shard::{Shard, WaitKind, WaitRecord};
use levada_steplog::{Limits, Micros, Outcome, Source, Step, StepLog, Work};
use levada_system::{blocking, wall_clock};
use levada_workflow::Workflow;
use tokio::sync::SetOnce;

use super::failures::FailureQueue;
use super::otlp::TraceSettings;
use super::outcome::{failed, outcome};
use super::traces::Traces;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// How often replaced secrets are looked for, to forget them when their runs are gone.
const SECRETS_INTERVAL: Duration = Duration::from_secs(60);
/// The smallest change of the wall clock that counts as a step. A smaller difference comes from
/// reading the two clocks one after the other.
const CLOCK_STEP: Micros = 50_000;

pub(crate) struct Recorder {
    pub step_log: Arc<StepLog>,
    pub failures: FailureQueue,
    /// The secrets to mask. They are set as the agent starts, before any call.
    pub secrets: Arc<SetOnce<Arc<dyn Secrets>>>,
    pub traces: Traces,
    /// The moment from which the shards count their time.
    pub origin: Instant,
    /// `origin` by the wall clock. It is corrected when that clock is set.
    origin_at: AtomicU64,
}

impl Recorder {
    pub fn start(
        dir: Option<&Path>,
        limits: &Limits,
        traces: &TraceSettings,
        node: &str,
    ) -> io::Result<Arc<Self>> {
        let (step_log, secrets) = (Arc::new(StepLog::open(dir, limits)?), Arc::default());
        let recorder = Arc::new(Self {
            failures: FailureQueue::start(step_log.clone(), Arc::clone(&secrets)),
            step_log,
            secrets,
            traces: Traces::start(traces, node)?,
            origin: Instant::now(),
            origin_at: wall_clock().into(),
        });
        tokio::spawn(recorder.clone().maintain());
        tokio::spawn(recorder.clone().forget_secrets(limits.age));
        Ok(recorder)
    }

    pub fn call_ended<V: Version>(&self, record: &CallRecord<V>, end: &levada_engine::Outcome) {
        let Call { run, lineage, arguments, .. } = &*record.call;
        let workflow = record.version.workflow();
        self.add(*run, workflow, *lineage, Some(arguments), end, || self.describe_call(record));
    }

    pub fn wait_ended<V: Version>(&self, wait: &WaitRecord<V>, end: &levada_engine::Outcome) {
        let describe = || self.describe_wait(wait, self.origin.elapsed());
        self.add(wait.run, wait.version.workflow(), wait.lineage, None, end, describe);
    }

    /// Lists a run's steps that are queued, running or waiting in a shard.
    pub fn under_way<V: Version>(
        &self,
        shard: &Shard<V>,
        run: RunId,
        now: Time,
    ) -> Vec<Step<'static>> {
        let calls = shard.calls_of(run, now).into_iter();
        let calls = calls.map(|call| self.describe_call(&call).into_owned());
        let waits = shard.waits_of(run).map(|wait| self.describe_wait(wait, now).into_owned());
        calls.chain(waits).collect()
    }

    /// Writes and sends what is still in memory.
    pub async fn finish(self: Arc<Self>) {
        self.failures.flush().await;
        blocking(move || {
            self.step_log.maintain();
            self.traces.finish();
        })
        .await
    }

    /// Records an ended step. `describe` is called only if the step log or a trace wants it.
    fn add<'a>(
        &self,
        run: RunId,
        workflow: &Workflow,
        lineage: Lineage,
        arguments: Option<&Value>,
        end: &levada_engine::Outcome,
        describe: impl Fn() -> Step<'a>,
    ) {
        let is_durable = workflow.durability != Durability::None;
        if let Err(failure) = end
            && failure.kind != FailureKind::Cancelled
        {
            let step = || Step { outcome: failed(failure), ..describe() }.into_owned();
            self.failures.push((run, workflow, is_durable), failure, arguments, step);
        }
        if self.step_log.keeps_steps() || lineage.span.is_some() {
            let (outcome, output_bytes) = outcome(end);
            let step = Step { outcome, output_bytes, ..describe() };
            self.step_log.add_step(run, is_durable, &step);
            lineage.span.inspect(|span| self.traces.step(*span, run, &workflow.name, &step));
        }
    }

    fn describe_call<'a, V: Version>(&self, record: &'a CallRecord<V>) -> Step<'a> {
        let &CallRecord { queued_at, cold_start, began_at, until, peak_bytes, .. } = record;
        let Call { place, attempt, function, arguments, lineage, .. } = &*record.call;
        let (workflow, began) = (record.version.workflow(), began_at.unwrap_or(until));
        Step {
            source: source(workflow, place, *attempt),
            work: Work::Call { function: workflow.functions[*function].name.as_str().into() },
            mark: place.mark(),
            after: lineage.after,
            queued_at: self.wall_time(queued_at),
            queue: micros((began - queued_at).saturating_sub(cold_start)),
            cold_start: micros(cold_start),
            run: micros(until - began),
            peak_bytes,
            input_bytes: arguments.weight().total_bytes(),
            output_bytes: 0,
            outcome: if began_at.is_some() { Outcome::Running } else { Outcome::Queued },
            redrive: lineage.redrives,
        }
    }

    fn describe_wait<'a, V: Version>(&self, wait: &'a WaitRecord<V>, now: Time) -> Step<'a> {
        let (work, input_bytes) = match &wait.kind {
            WaitKind::Sleep => (Work::Sleep, 0),
            WaitKind::Signal(name) => (Work::Wait { signal: (&**name).into() }, 0),
            WaitKind::Child { workflow, input_bytes } => {
                (Work::Child { workflow: (&**workflow).into() }, *input_bytes)
            }
        };
        Step {
            source: source(wait.version.workflow(), &wait.place, 1),
            work,
            mark: wait.place.mark(),
            after: wait.lineage.after,
            queued_at: self.wall_time(wait.since),
            queue: 0,
            cold_start: 0,
            run: micros(now.saturating_sub(wait.since)),
            peak_bytes: None,
            input_bytes,
            output_bytes: 0,
            outcome: Outcome::Running,
            redrive: wait.lineage.redrives,
        }
    }

    fn wall_time(&self, time: Time) -> Micros {
        self.origin_at.load(Ordering::Relaxed) + micros(time)
    }

    async fn forget_secrets(self: Arc<Self>, age: Duration) {
        loop {
            tokio::time::sleep(SECRETS_INTERVAL).await;
            self.secrets.wait().await.forget_replaced(age).await;
        }
    }

    async fn maintain(self: Arc<Self>) {
        loop {
            tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            let origin_at = wall_clock().saturating_sub(micros(self.origin.elapsed()));
            if origin_at.abs_diff(self.origin_at.load(Ordering::Relaxed)) > CLOCK_STEP {
                self.origin_at.store(origin_at, Ordering::Relaxed);
            }
            if self.step_log.needs_maintenance() {
                let step_log = self.step_log.clone();
                blocking(move || step_log.maintain()).await;
            }
        }
    }
}

fn micros(duration: Duration) -> Micros {
    duration.as_micros() as Micros
}

fn source<'a>(workflow: &'a Workflow, place: &Place, attempt: u32) -> Source<'a> {
    let (items, iterations) = workflow.graph.items_and_iterations(place.op, &place.scope);
    Source { step: workflow.graph.op(place.op).label.as_str().into(), items, iterations, attempt }
}
