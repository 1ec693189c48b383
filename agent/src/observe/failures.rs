//! Takes failed attempts to the step log. The agent's thread only queues handles on their values;
//! another thread masks, copies and writes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use levada_instance::{Mask, Secrets};
use levada_proto::{Failure, RunId, Value};
use levada_steplog::{FailedAttempt, Outcome, SMALL_ARGUMENTS_BYTES, Snapshot, Step, StepLog};
use levada_system::blocking;
use levada_workflow::Workflow;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce, mpsc, oneshot};

use super::preview::{cut_to, preview};

/// The most failed attempts that wait to be written. Further ones are dropped.
const MAX_QUEUED: usize = 16_384;
/// The most that they hold in all. Past this, an attempt keeps only a preview of its arguments, and
/// is dropped if even that does not fit.
const QUEUED_BYTES: usize = 96 << 20;
/// The share of that which large arguments leave to traces and previews.
const RESERVED_BYTES: usize = 32 << 20;
/// The most of a message, and of a trace, that is kept.
const TEXT_BYTES: usize = 64 << 10;
/// The most attempts that are written between two looks at the queue.
const BATCH: usize = 256;

pub(crate) struct FailureQueue {
    step_log: Arc<StepLog>,
    sender: mpsc::Sender<Job>,
    room: Arc<Semaphore>,
}

enum Job {
    Write(Box<Queued>),
    /// Answers when all before it is written.
    Flush(oneshot::Sender<()>),
}

struct Queued {
    run: RunId,
    workflow: String,
    is_durable: bool,
    step: Step<'static>,
    trace: Option<String>,
    data: Option<Held>,
    arguments: Option<Held>,
    _room: OwnedSemaphorePermit,
}

/// A value, or the preview that has taken its place.
struct Held {
    value: Value,
    is_whole: bool,
}

impl Held {
    fn new(value: &Value, most_bytes: u64) -> Self {
        let is_whole = value.weight().total_bytes() <= most_bytes;
        Self { value: if is_whole { value.clone() } else { preview(value) }, is_whole }
    }

    fn bytes(&self) -> u64 {
        self.value.weight().total_bytes()
    }

    /// Returns None if the value cannot be read. Blocks.
    fn snapshot(&self, mask: &Mask) -> Option<Snapshot> {
        let masked = mask.value(&self.value, !self.is_whole).ok()?;
        let mut snapshot = Snapshot::of(masked.as_ref().unwrap_or(&self.value)).ok()?;
        (snapshot.is_whole, snapshot.is_masked) = (self.is_whole, masked.is_some());
        Some(snapshot)
    }
}

impl FailureQueue {
    pub(super) fn start(step_log: Arc<StepLog>, secrets: Arc<SetOnce<Arc<dyn Secrets>>>) -> Self {
        let (sender, jobs) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(write_all(jobs, step_log.clone(), secrets));
        Self { step_log, sender, room: Semaphore::new(QUEUED_BYTES).into() }
    }

    /// Queues a failed attempt, unless its run or the queue has no room. `describe` is called only
    /// if the run has.
    pub(super) fn push(
        &self,
        (run, workflow, is_durable): (RunId, &Workflow, bool),
        failure: &Failure,
        arguments: Option<&Value>,
        describe: impl FnOnce() -> Step<'static>,
    ) {
        let failures = &self.step_log.failures;
        if !failures.admit(run, is_durable) {
            return;
        }
        let Ok(slot) = self.sender.try_reserve() else {
            return failures.note_backlog(run, is_durable);
        };
        let spare = self.room.available_permits().saturating_sub(RESERVED_BYTES) as u64;
        let most_bytes = failures.max_arguments_bytes(is_durable);
        if arguments.is_some_and(|it| (spare + 1..=most_bytes).contains(&large_bytes(it))) {
            failures.note_backlog(run, is_durable);
        }
        let most_bytes = most_bytes.min(spare).max(SMALL_ARGUMENTS_BYTES);
        let arguments = arguments.map(|value| Held::new(value, most_bytes));
        let data = Some(&failure.data).filter(|data| !matches!(data, Value::Null));
        let data = data.map(|value| Held::new(value, SMALL_ARGUMENTS_BYTES));
        let message = cut_to(&failure.message, TEXT_BYTES);
        let trace = failure.trace.as_ref().map(|trace| cut_to(trace, TEXT_BYTES));
        let bytes = (message.len() + trace.as_ref().map_or(0, String::len)) as u64
            + arguments.iter().chain(&data).map(Held::bytes).sum::<u64>();
        let Ok(_room) = self.room.clone().try_acquire_many_owned(bytes as u32) else {
            return failures.note_backlog(run, is_durable);
        };
        let (mut step, workflow) = (describe(), workflow.name.clone());
        if let Outcome::Failed(error) = &mut step.outcome {
            error.message = message;
        }
        let queued = Queued { run, workflow, is_durable, step, trace, data, arguments, _room };
        slot.send(Job::Write(queued.into()));
    }

    /// Returns when the attempts that have failed so far are in the step log.
    pub async fn flush(&self) {
        let (reply, written) = oneshot::channel();
        _ = self.sender.send(Job::Flush(reply)).await;
        _ = written.await;
    }
}

/// Returns the size of arguments that do not fit in their attempt's entry, and else 0.
fn large_bytes(arguments: &Value) -> u64 {
    Some(arguments.weight().total_bytes()).filter(|it| *it > SMALL_ARGUMENTS_BYTES).unwrap_or(0)
}

async fn write_all(
    mut jobs: mpsc::Receiver<Job>,
    step_log: Arc<StepLog>,
    secrets: Arc<SetOnce<Arc<dyn Secrets>>>,
) {
    loop {
        let mut batch = Vec::new();
        if jobs.recv_many(&mut batch, BATCH).await == 0 {
            return;
        }
        let (step_log, secrets) = (step_log.clone(), secrets.wait().await.clone());
        blocking(move || write_batch(batch, &step_log, &*secrets)).await;
    }
}

fn write_batch(batch: Vec<Job>, step_log: &StepLog, secrets: &dyn Secrets) {
    let (mut masks, mut flushes) = (BTreeMap::new(), Vec::new());
    for job in batch {
        match job {
            Job::Flush(reply) => flushes.push(reply),
            Job::Write(queued) => {
                let mask = masks.entry(queued.workflow.clone()).or_insert_with_key(|workflow| {
                    let given = secrets.given_to(std::slice::from_ref(workflow));
                    Mask::new(given.iter().map(|secret| &secret.value))
                });
                write(*queued, step_log, mask);
            }
        }
    }
    step_log.failures.write();
    flushes.into_iter().for_each(|reply| _ = reply.send(()));
}

fn write(queued: Queued, step_log: &StepLog, mask: &Mask) {
    let Queued { run, is_durable, mut step, trace, data, arguments, _room, .. } = queued;
    if let Outcome::Failed(error) = &mut step.outcome {
        error.message = mask.text_with_cuts(&error.message);
    }
    let (small, large) = match arguments {
        Some(held) if held.is_whole && large_bytes(&held.value) > 0 => {
            (Some(Held::new(&held.value, 0)), Some(held))
        }
        small => (small, None),
    };
    let attempt = FailedAttempt {
        step,
        trace: trace.map(|trace| mask.text_with_cuts(&trace)),
        data: data.and_then(|held| held.snapshot(mask)),
        arguments: small.and_then(|held| held.snapshot(mask)),
        large: None,
    };
    step_log.failures.add(run, is_durable, attempt, large.map(|held| move || held.snapshot(mask)));
}
