//! The state of a run's task, and its course from the first write to the end.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use levada_engine::{MAX_RECORDS, too_large};
use levada_journal::{Change, Slot, lacks_room};
use levada_proto::{Durability, Failure, FailureKind, RunId, TermId, Value};
use levada_workflow::WhenFull;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::sleep;

use super::backlog::Backlog;
use crate::home::Home;
use crate::host::Host;
use crate::payload;
use crate::queue_state::Member;
use crate::record::Head;
use crate::refusal::Refusal;
use crate::run::{Live, Run, State};
use crate::slots::Slots;

/// How a run's task begins: with a new, a redriven or a recovered run.
pub(crate) enum Beginning<H: Host> {
    /// With `writes_late`, the run starts before its head and input are in the journal.
    New {
        version: H::Version,
        input: Value,
        writes_late: bool,
        charge: Box<dyn Send + Sync>,
    },
    Redriven(Box<Prepared<H>>),
    /// The run is loaded from its records: after a crash or a takeover, or a long time in its queue.
    Recovered,
}

/// The task that drives one run and writes it to the journal.
pub(crate) struct RunTask<H: Host> {
    pub(super) home: Arc<Home<H>>,
    pub(super) id: RunId,
    pub(super) head: Head,
    pub(super) live: Arc<Live>,
    /// Set if the run has an entry in a queue.
    pub(super) member: Option<Arc<Member>>,
    /// Counts the records that the run cannot do without.
    pub(super) records: AtomicU32,
    /// Set when the run has too many records, which fails it.
    pub(super) has_too_many_records: SetOnce<()>,
    pub(super) backlog: Backlog,
    /// True if the run is counted in `Home::runs_behind`.
    is_behind: AtomicBool,
    /// True if a commit has failed since the last recovery. It may yet show after a crash.
    pub(super) is_in_doubt: AtomicBool,
    /// For a run that is not durable, the durable children whose end it has not seen. Those can
    /// leave this home without it.
    pub(super) loose_children: Mutex<BTreeSet<RunId>>,
}

/// A guard that counts its run as waiting, for as long as the run has any such guard.
pub(super) struct Waiting<'a, H: Host>(&'a RunTask<H>);

impl<'a, H: Host> Waiting<'a, H> {
    pub fn begin(task: &'a RunTask<H>) -> Self {
        if task.live.waits.fetch_add(1, Ordering::Relaxed) == 0 {
            task.home.history.lock().count_waiting(&task.head.workflow, 1);
        }
        Self(task)
    }
}

impl<H: Host> Drop for Waiting<'_, H> {
    fn drop(&mut self) {
        if self.0.live.waits.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.home.history.lock().count_waiting(&self.0.head.workflow, -1);
        }
    }
}

impl<H: Host> Home<H> {
    /// Recovers runs that are in the history already, each beside all its unfinished ancestors.
    pub(crate) fn resume(self: &Arc<Self>, runs: Vec<Run>) {
        for run in runs {
            // Cancel a child whose parent is gone: the parent was not durable, or not yet. A
            // redriven child has no parent waiting for it.
            let parent = run.head.parent.as_ref().filter(|_| run.head.redrives == 0);
            if parent.is_some_and(|parent| !self.is_under_way(parent.run)) {
                run.cancel(false);
            }
            RunTask::begin(self, run, Beginning::Recovered);
        }
    }
}

impl<H: Host> RunTask<H> {
    /// Spawns the run's task.
    pub fn begin(home: &Arc<Home<H>>, run: Run, beginning: Beginning<H>) {
        let member = home.join_queue(&run, !matches!(beginning, Beginning::Recovered));
        let Run { id, head, state: State::Live(live) } = run else {
            unreachable!("it has just begun")
        };
        if let Beginning::New { input, .. } = &beginning {
            *live.input.lock() = Some(input.clone());
        }
        let task = Self {
            home: home.clone(),
            id,
            head,
            live,
            member,
            records: 0.into(),
            has_too_many_records: SetOnce::new(),
            backlog: Backlog::default(),
            is_behind: false.into(),
            is_in_doubt: false.into(),
            loose_children: Mutex::default(),
        };
        home.host.spawn(task.run(beginning));
    }

    /// Writes the run's beginning, drives its epochs while their records are written in the
    /// background, and then writes its end.
    async fn run(mut self, mut beginning: Beginning<H>) {
        if self.member.is_some()
            && !matches!(beginning, Beginning::Recovered)
            && let Err(refusal) = Box::pin(self.join_queue()).await
        {
            return self.refuse(beginning, refusal, false);
        }
        if let Err(error) = self.write_beginning(&mut beginning).await {
            // A write that failed for another reason than room may be on disk all the same.
            let refusal = self.refusal_for(&beginning, &error);
            return self.refuse(beginning, refusal, !lacks_room(&error));
        }
        match &beginning {
            Beginning::New { input, writes_late: true, .. } => self.backlog.hold_input(input),
            // Its client was told that the database is away, and has no key to find it by.
            Beginning::New { .. }
                if self.head.key.is_none() && self.live.was_refused.load(Ordering::Relaxed) =>
            {
                return self.finish(Err(cancelled()), None).await;
            }
            _ => _ = self.live.durable.set(Ok(())),
        }
        if self.member.is_some()
            && let Err(failure) = Box::pin(self.wait_for_turn(&mut beginning)).await
        {
            return self.finish(Err(failure), None).await;
        }
        let (version, input, replays, _charge) = match beginning {
            Beginning::New { version, input, charge, .. } => {
                (version, input, Some(false), Some(charge))
            }
            Beginning::Redriven(prepared) => {
                (prepared.version, prepared.input, Some(self.count_records(prepared.records)), None)
            }
            Beginning::Recovered => match self.unless_stopped(Box::pin(self.load())).await {
                Ok((version, input)) => (version, input, None, None),
                Err(failure) => return self.finish(Err(failure), None).await,
            },
        };
        *self.live.input.lock() = Some(input.clone());
        self.home.host.count(&version, None);
        let over = SetOnce::new();
        let run_epochs = async {
            let outcome = self.run_epochs(&version, input, replays).await;
            _ = over.set(());
            outcome
        };
        let (outcome, ()) = tokio::join!(biased; run_epochs, self.write_behind(&over));
        self.finish(outcome, Some(&version)).await;
    }

    /// Returns the term whose lease the run's calls need. A child that is not durable has its
    /// parent's, since the parent's next home would start another in its place.
    pub(super) fn term(&self) -> Option<TermId> {
        let term_of = |live: &Live| Some(live.hold.as_ref()?.term.id);
        if self.is_durable() {
            return term_of(&self.live);
        }
        let parent_of = |head: &Head| self.home.find(head.parent.as_ref()?.run);
        let mut ancestors =
            std::iter::successors(parent_of(&self.head), |run| parent_of(&run.head));
        term_of(ancestors.find(|run| run.head.durability != Durability::None)?.live()?)
    }

    /// Begins the count of records anew, with those that a replay keeps. Returns whether there are
    /// any.
    pub(super) fn count_records(&self, count: u32) -> bool {
        match self.is_by_step() {
            true => self.records.store(count, Ordering::Relaxed),
            false => self.backlog.recount(count),
        }
        count > 0
    }

    async fn write_beginning(&self, beginning: &mut Beginning<H>) -> io::Result<()> {
        let changes = match beginning {
            Beginning::New { input, writes_late: false, .. } if self.is_durable() => {
                let input = payload::put_value(Slot::Input, input.clone()).await;
                vec![payload::put_head(&self.head), input]
            }
            Beginning::Redriven(prepared) => std::mem::take(&mut prepared.changes),
            _ => return Ok(()),
        };
        self.commit(&changes).await
    }

    pub(super) async fn commit(&self, changes: &[Change]) -> io::Result<()> {
        let committed = Box::pin(self.home.commit(self.id, self.live.hold.as_ref(), changes)).await;
        self.is_in_doubt.fetch_or(committed.is_err(), Ordering::Relaxed);
        committed
    }

    fn refusal_for(&self, beginning: &Beginning<H>, error: &io::Error) -> Refusal {
        let queue = self.head.entry.as_ref().map(|entry| &entry.queue);
        let skips_from = queue.filter(|it| it.when_full == WhenFull::Skip).map(|it| it.limit);
        match (error.kind(), beginning) {
            (io::ErrorKind::AlreadyExists, _) if let Some(limit) = skips_from => {
                Refusal::AtLimit(limit)
            }
            (io::ErrorKind::AlreadyExists, Beginning::Redriven(_)) => Refusal::NotFailed,
            (io::ErrorKind::AlreadyExists, _) => Refusal::KeyTaken,
            // The commit may or may not have been applied.
            (io::ErrorKind::ConnectionAborted, _) => Refusal::Unavailable(error.to_string()),
            _ => Refusal::Disk(error.to_string()),
        }
    }

    fn refuse(&self, beginning: Beginning<H>, refusal: Refusal, may_be_on_disk: bool) {
        self.home.leave_queue(&self.head, true);
        let mut history = self.home.history.lock();
        match beginning {
            _ if self.live.hold.is_some() => _ = history.remove(self.id),
            Beginning::Redriven(prepared) => {
                let run = Run { id: self.id, head: prepared.before, state: State::OnDisk };
                history.add_ended(run, self.bytes_on_disk())
            }
            _ => {
                history.remove(self.id);
                history.forgotten.extend(may_be_on_disk.then_some((self.id, None)));
            }
        }
        _ = self.live.durable.set(Err(refusal.clone()));
        _ = self.live.end.set(Err(refusal));
    }

    async fn load(&self) -> Result<(H::Version, Value), Box<Failure>> {
        let unloadable = |why| {
            Failure::new(FailureKind::Crashed, format!("its version cannot be loaded: {why}"))
        };
        let version = self.home.host.load(&self.head.version).await.map_err(unloadable)?;
        let input = self.home.read_input(&self.slots(), &version).await?;
        Ok((version, input))
    }

    pub(super) fn check_size(&self, what: &str, value: &Value) -> Result<(), Box<Failure>> {
        too_large(what, value, self.home.options.max_value_bytes).map_or(Ok(()), Err)
    }

    /// Awaits `work`, but drops it at a cancel or at the run's timeout. If there may be handlers to
    /// run first, only a forced cancel drops it. The run's departure always does.
    pub(super) async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = Result<T, Box<Failure>>>,
    ) -> Result<T, Box<Failure>> {
        tokio::select! {
            biased;
            () = self.live.departure.wait() => Err(cancelled()),
            failure = self.stopped(), if !self.head.has_handlers => Err(failure),
            () = self.live.forced.wait(), if self.head.has_handlers => Err(cancelled()),
            done = work => done,
        }
    }

    /// Waits until the run is cancelled, times out or has too many records, and returns that
    /// failure.
    pub(super) async fn stopped(&self) -> Box<Failure> {
        let timed_out = async {
            let Some(timeout) = self.head.timeout else { return std::future::pending().await };
            if let Some(left) = timeout.checked_sub(self.age()) {
                sleep(left).await;
            }
            format!("the run did not end within its `timeout` of {timeout:?}")
        };
        tokio::select! {
            biased;
            () = self.live.cancelled.wait() => self.cancellation(),
            () = self.has_too_many_records.wait() => too_many_records(),
            message = timed_out => Failure::new(FailureKind::Timeout, message),
        }
    }

    pub(super) fn cancellation(&self) -> Box<Failure> {
        match self.live.is_replaced.load(Ordering::Relaxed) {
            true => Failure::new(FailureKind::Cancelled, "a newer run has replaced it"),
            false => cancelled(),
        }
    }

    /// Notes whether the run may have finished calls whose records are yet to be written.
    pub(super) fn set_behind(&self, is_behind: bool) {
        match (self.is_behind.swap(is_behind, Ordering::Relaxed), is_behind) {
            (false, true) => _ = self.home.runs_behind.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = self.home.runs_behind.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }

    fn age(&self) -> Duration {
        let now = self.home.host.clock();
        Duration::from_micros(now.saturating_sub(self.head.started_at().unwrap_or(now)))
    }

    pub(super) fn is_durable(&self) -> bool {
        self.head.durability != Durability::None
    }

    /// Returns the slots of a run that is durable.
    pub(super) fn slots(&self) -> Slots<'_, H> {
        self.home.slots(self.id, Some(&self.live))
    }

    pub(super) fn is_by_step(&self) -> bool {
        self.head.durability == Durability::Step
    }

    pub(super) fn bytes_on_disk(&self) -> u64 {
        self.home.journal.as_ref().map_or(0, |journal| journal.bytes_of(self.id))
    }
}

pub(super) fn cancelled() -> Box<Failure> {
    Failure::new(FailureKind::Cancelled, "the run was cancelled")
}

pub(super) fn too_many_records() -> Box<Failure> {
    let message = format!("its home keeps at most {MAX_RECORDS} records of one run's steps");
    Failure::new(FailureKind::OutOfMemory, message)
}

/// A redrive that is worked out, and not yet written.
pub(crate) struct Prepared<H: Host> {
    pub before: Head,
    pub version: H::Version,
    pub input: Value,
    /// The number of records that the redrive keeps.
    pub records: u32,
    /// The changes to the journal. They go in one commit, with the new head.
    pub changes: Vec<Change>,
}
