//! Takes note of what runs do and print on this node, for those who watch them.

mod traces;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, UNIX_EPOCH};

use levada_engine::{Lineage, Place, Time};
use levada_proto::{Durability, Failure, FailureKind, RunId};
use levada_steplog::{Limits, Micros, Outcome, Source, Step, StepLog};
use levada_system::blocking;
use levada_workflow::Workflow;
pub use traces::TraceSettings;
use traces::Traces;

const TENDING: Duration = Duration::from_secs(1);
/// A smaller difference between the two clocks comes from reading them one after the other.
const CLOCK_STEP: Micros = 50_000;
/// The whole of it is in the run's error, if the run fails by it.
const MESSAGE_BYTES: usize = 2 << 10;

pub(crate) struct Recorder {
    pub step_log: StepLog,
    pub traces: Traces,
    /// Whether what functions print goes to the log, and not straight to a terminal.
    pub is_daemon: bool,
    /// From which the scheduler counts its time.
    pub origin: Instant,
    origin_at: AtomicU64,
}

impl Recorder {
    pub fn start(
        dir: Option<&Path>,
        limits: &Limits,
        traces: &TraceSettings,
        node: &str,
        is_daemon: bool,
    ) -> io::Result<Arc<Self>> {
        let recorder = Arc::new(Self {
            step_log: StepLog::open(dir, limits)?,
            traces: Traces::start(traces, node)?,
            is_daemon,
            origin: Instant::now(),
            origin_at: wall_clock().into(),
        });
        tokio::spawn(recorder.clone().tend_forever());
        Ok(recorder)
    }

    /// A time of the scheduler's, since 1970.
    pub fn at(&self, time: Time) -> Micros {
        self.origin_at.load(Ordering::Relaxed) + micros(time)
    }

    /// `describe` is called only if someone wants to know.
    pub fn note<'a>(
        &self,
        run: RunId,
        workflow: &Workflow,
        lineage: Lineage,
        describe: impl FnOnce() -> Step<'a>,
    ) {
        if self.step_log.keeps_steps() || lineage.span.is_some() {
            let step = describe();
            self.step_log.add_step(run, is_durable(workflow), &step);
            lineage.span.inspect(|span| self.traces.step(*span, run, &workflow.name, &step));
        }
    }

    async fn tend_forever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TENDING).await;
            let origin_at = wall_clock().saturating_sub(micros(self.origin.elapsed()));
            if origin_at.abs_diff(self.origin_at.load(Ordering::Relaxed)) > CLOCK_STEP {
                self.origin_at.store(origin_at, Ordering::Relaxed);
            }
            if self.step_log.needs_tending() {
                let recorder = self.clone();
                blocking(move || recorder.step_log.tend()).await;
            }
        }
    }

    /// Writes and sends what is still in memory.
    pub async fn finish(self: Arc<Self>) {
        blocking(move || {
            self.step_log.tend();
            self.traces.finish();
        })
        .await
    }
}

pub(crate) fn wall_clock() -> Micros {
    micros(UNIX_EPOCH.elapsed().unwrap_or_default())
}

pub(crate) fn micros(duration: Duration) -> Micros {
    duration.as_micros() as Micros
}

pub(crate) fn is_durable(workflow: &Workflow) -> bool {
    workflow.durability != Durability::None
}

pub(crate) fn source<'a>(workflow: &'a Workflow, place: &Place, attempt: u32) -> Source<'a> {
    let (items, turns) = workflow.graph.items_and_turns(place.op, &place.scope);
    Source { step: workflow.graph.op(place.op).label.as_str().into(), items, turns, attempt }
}

/// With the size of its value.
pub(crate) fn outcome(outcome: &levada_engine::Outcome) -> (Outcome, u64) {
    match outcome {
        Ok(value) => (Outcome::Succeeded, value.weight().total_bytes()),
        Err(failure) => (failed(failure), 0),
    }
}

pub(crate) fn failed(Failure { kind, types, message, .. }: &Failure) -> Outcome {
    if *kind == FailureKind::Cancelled {
        return Outcome::Cancelled;
    }
    let cut = |text: &String| text[..text.floor_char_boundary(MESSAGE_BYTES)].to_owned();
    let (class, message) = (types.first().map(cut), cut(message));
    Outcome::Failed(Box::new(levada_steplog::Error { kind: *kind, class, message }))
}
