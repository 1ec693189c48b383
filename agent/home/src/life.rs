//! One run from its acceptance to its end, as a task. But for new signals, it alone writes the run's
//! slots, each by one commit after another, so none can overtake a later one.

mod children;
mod ending;
mod epochs;
mod errand;
mod waits;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use levada_engine::MAX_RECORDS;
use levada_journal::{Change, Journal, Slot};
use levada_proto::{Durability, Failure, FailureKind, RunId, Value};
use tokio::sync::{Notify, SetOnce};
use tokio::time::sleep;

use crate::history::{Live, Run, State};
use crate::{Head, Home, Host, Refusal, payload};

/// A run that is waited for is written after this long, if it has not ended.
const LATE_WRITE: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(3);
const READ_RETRIES: usize = 8;

pub(crate) enum Beginning<H: Host> {
    New {
        version: H::Version,
        input: Value,
        writes_late: bool,
        charge: Box<dyn Send + Sync>,
    },
    /// With its head as it was.
    Redriven(Head),
    Recovered,
}

pub(crate) struct Life<H: Host> {
    home: Arc<Home<H>>,
    id: RunId,
    head: Head,
    live: Arc<Live>,
    /// Of steps and deadlines.
    records: AtomicU32,
    is_overfull: SetOnce<()>,
}

impl<H: Host> Life<H> {
    pub fn begin(home: &Arc<Home<H>>, Run { id, head, state }: Run, beginning: Beginning<H>) {
        let State::Live(live) = state else { unreachable!("it has just begun") };
        let is_new = matches!(beginning, Beginning::New { .. });
        let journal = home.journal_for(head.durability).filter(|_| !is_new);
        let records =
            journal.map_or(0, |journal| journal.slots(id, Slot::Input).len() as u32).into();
        home.host.spawn(
            Self { home: home.clone(), id, head, live, records, is_overfull: SetOnce::new() }
                .run(beginning),
        );
    }

    async fn run(self, beginning: Beginning<H>) {
        if let Err(error) = self.write_beginning(&beginning).await {
            return self.refuse(beginning, Refusal::Disk(error.to_string()));
        }
        let (is_new, mut unwritten) = (matches!(beginning, Beginning::New { .. }), None);
        let (loaded, _charge) = match beginning {
            Beginning::New { version, input, writes_late, charge } => {
                unwritten = writes_late.then(|| input.clone());
                (Ok((version, input)), Some(charge))
            }
            _ => {
                _ = self.live.secured.set(Ok(()));
                (self.unless_stopped(Box::pin(self.load())).await, None)
            }
        };
        let (version, input) = match loaded {
            Ok(loaded) => loaded,
            Err(failure) => return self.finish(Err(failure), None, None).await,
        };
        if unwritten.is_none() {
            _ = self.live.secured.set(Ok(()));
        }
        self.home.host.count(&version, None);
        let over = Notify::new();
        let drive = async {
            let outcome = self.drive(&version, input, !is_new).await;
            over.notify_one();
            outcome
        };
        let (outcome, ()) = tokio::join!(biased; drive, self.write_late(&mut unwritten, &over));
        self.finish(outcome, unwritten, Some(&version)).await;
    }

    async fn write_beginning(&self, beginning: &Beginning<H>) -> io::Result<()> {
        match (beginning, self.journal()) {
            (Beginning::New { input, writes_late: false, .. }, Some(journal)) => {
                self.write_input(journal, input).await
            }
            (Beginning::Redriven(_), Some(journal)) => {
                Box::pin(
                    journal.commit(
                        self.id,
                        vec![payload::put_head(&self.head), Change::Clear(Slot::End)],
                    ),
                )
                .await
            }
            _ => Ok(()),
        }
    }

    async fn write_input(&self, journal: &Journal<H::Files>, input: &Value) -> io::Result<()> {
        let input = payload::put_value(Slot::Input, input.clone()).await;
        Box::pin(journal.commit(self.id, vec![payload::put_head(&self.head), input])).await
    }

    fn refuse(&self, beginning: Beginning<H>, refusal: Refusal) {
        let mut history = self.home.history.lock();
        match beginning {
            Beginning::Redriven(head) => history
                .shelve(Run { id: self.id, head, state: State::OnDisk }, self.bytes_on_disk()),
            _ => _ = history.remove(self.id),
        }
        _ = self.live.secured.set(Err(refusal.clone()));
        _ = self.live.end.set(Err(refusal));
    }

    /// Takes the input once it is written. A write that has begun is seen through.
    async fn write_late(&self, input: &mut Option<Value>, over: &Notify) {
        let mut delays = [LATE_WRITE].into_iter().chain(retry_delays());
        while let Some((value, journal)) = input.as_ref().zip(self.journal()) {
            tokio::select! {
                biased;
                () = over.notified() => return,
                () = self.live.secure_now.notified() => {}
                () = sleep(delays.next().unwrap_or(LAST_RETRY)) => {}
            }
            if self.write_input(journal, value).await.is_ok() {
                *input = None;
                _ = self.live.secured.set(Ok(()));
            }
        }
    }

    async fn load(&self) -> Result<(H::Version, Value), Box<Failure>> {
        let unloadable = |why| {
            Failure::new(FailureKind::Crashed, format!("its version cannot be loaded: {why}"))
        };
        let version = self.home.host.load(&self.head.version).await.map_err(unloadable)?;
        let lost = || Failure::new(FailureKind::Crashed, "the journal has lost its input");
        let input = self.read(&version, Slot::Input).await?.ok_or_else(lost)?;
        Ok((version, input))
    }

    async fn read(&self, version: &H::Version, slot: Slot) -> Result<Option<Value>, Box<Failure>> {
        let Some(journal) = self.journal() else { return Ok(None) };
        let read = async || {
            let _turn = self.home.load_turns.acquire().await;
            let Some(bytes) = journal.read(self.id, slot.clone()).await? else { return Ok(None) };
            payload::read_value(bytes, |piece| self.home.host.stow(version, piece)).await.map(Some)
        };
        // It may be only descriptors or memory that are short.
        let mut delays = retry_delays().take(READ_RETRIES);
        loop {
            let error: io::Error = match read().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let is_final =
                matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound);
            let Some(delay) = delays.next().filter(|_| !is_final) else {
                tracing::error!("run {} cannot go on: {error}", self.id);
                return Err(Failure::new(
                    FailureKind::Crashed,
                    format!("it cannot be recovered: {error}"),
                ));
            };
            sleep(delay).await;
        }
    }

    /// An agent that ran out of memory over it would do so again at each recovery.
    fn check_size(&self, what: &str, value: &Value) -> Result<(), Box<Failure>> {
        let (bytes, limit) = (value.weight().total_bytes(), self.home.options.max_value_bytes);
        if bytes <= limit {
            return Ok(());
        }
        let message = format!(
            "{what} has {} MiB, and its home can keep at most {} MiB of one value",
            bytes >> 20,
            limit >> 20
        );
        Err(Failure::new(FailureKind::OutOfMemory, message))
    }

    /// Drops the work at a cancel, or at the run's timeout, unless there is a `finally` to run first.
    async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = Result<T, Box<Failure>>>,
    ) -> Result<T, Box<Failure>> {
        tokio::select! {
            biased;
            failure = self.stopped(), if !self.head.has_finally => Err(failure),
            () = self.live.forced.wait(), if self.head.has_finally => Err(cancelled()),
            done = work => done,
        }
    }

    async fn stopped(&self) -> Box<Failure> {
        let timed_out = async {
            let Some(timeout) = self.head.timeout else { return std::future::pending().await };
            if let Some(left) = timeout.checked_sub(self.age()) {
                sleep(left).await;
            }
            format!("the run did not end within its `timeout` of {timeout:?}")
        };
        tokio::select! {
            biased;
            () = self.live.cancelled.wait() => cancelled(),
            () = self.is_overfull.wait() => overfull(),
            message = timed_out => Failure::new(FailureKind::Timeout, message),
        }
    }

    fn age(&self) -> Duration {
        Duration::from_micros(self.home.host.clock().saturating_sub(self.head.driven_at))
    }

    fn journal(&self) -> Option<&Journal<H::Files>> {
        self.home.journal_for(self.head.durability)
    }

    fn is_by_step(&self) -> bool {
        self.head.durability == Durability::Step
    }

    fn bytes_on_disk(&self) -> u64 {
        self.journal().map_or(0, |journal| journal.bytes_of(self.id))
    }
}

fn cancelled() -> Box<Failure> {
    Failure::new(FailureKind::Cancelled, "the run was cancelled")
}

fn overfull() -> Box<Failure> {
    let message = format!("its home keeps at most {MAX_RECORDS} records of one run's steps");
    Failure::new(FailureKind::OutOfMemory, message)
}

fn retry_delays() -> impl Iterator<Item = Duration> + Send {
    std::iter::successors(Some(FIRST_RETRY), |delay| Some((*delay * 2).min(LAST_RETRY)))
}
