//! What a run under `run` durability has yet to write.
//!
//! A run that is waited for writes nothing, not even its input, until it has lasted a second. From
//! then on the records of its finished calls are written in batches, and no step waits for them.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_engine::{Event, MAX_RECORDS};
use levada_journal::{Change, Slot};
use levada_proto::{Durability, Value};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep, sleep_until};

use super::{LAST_RETRY, Life, retry_delays};
use crate::replay::stored::{OVERFLOW, omitted_key};
use crate::{Host, bundles, payload};

/// A run writes nothing behind it until it is this old.
const FIRST_WRITE: Duration = Duration::from_secs(1);
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
/// A batch ends with the record that takes it past this.
const BATCH_BYTES: u64 = 256 << 10;
/// A larger record has a slot of its own.
const BUNDLED_BYTES: u64 = 16 << 10;
/// About what a record takes besides its value.
const RECORD_BYTES: u64 = 256;
/// How often a batch is tried before the run goes on without it.
const LAST_TRIES: usize = 3;

type Record = (String, Value);

#[derive(Default)]
pub(super) struct Backlog {
    state: Mutex<State>,
    /// Held while any of it is being written.
    writing: tokio::sync::Mutex<()>,
    has_more: Notify,
}

#[derive(Default)]
struct State {
    input: Option<Value>,
    /// Whether a write of the input has begun. Until then a crash leaves nothing of the run.
    may_be_on_disk: bool,
    /// Records that must be on disk whenever the input is.
    with_input: Vec<Record>,
    calls: VecDeque<Record>,
    call_bytes: u64,
    /// Counts the records of calls and `try` blocks, written or not.
    count: u32,
    bundles: u32,
    is_collecting: bool,
    has_overflowed: bool,
}

impl Backlog {
    pub fn hold_input(&self, input: &Value) {
        self.state.lock().input = Some(input.clone());
    }

    /// True if the record need not be written now, as nothing of the run is on disk yet.
    pub fn defer(&self, key: &str, value: &Value) -> bool {
        let mut state = self.state.lock();
        let is_deferred = state.input.is_some() && !state.may_be_on_disk;
        state.with_input.extend(is_deferred.then(|| (key.to_owned(), value.clone())));
        is_deferred
    }

    /// Returns whether it had yet to be written.
    pub fn drop_input(&self) -> bool {
        self.state.lock().input.take().is_some()
    }

    pub fn is_collecting(&self) -> bool {
        self.state.lock().is_collecting
    }

    /// The key under which to record the move of a `try`. A run with too many of them voids all its
    /// records instead, once, since a missing move could make it keep what a handler has undone.
    pub fn key_for_move<'a>(&self, key: &'a str) -> Option<&'a str> {
        let mut state = self.state.lock();
        state.count = state.count.saturating_add(1);
        match state.count {
            _ if state.has_overflowed => None,
            count if count <= 2 * MAX_RECORDS => Some(key),
            _ => Some(OVERFLOW),
        }
    }

    pub fn note_overflow(&self) {
        self.state.lock().has_overflowed = true;
    }

    /// After a recovery that has left this many records.
    pub fn recount(&self, count: u32) {
        let mut state = self.state.lock();
        (state.count, state.has_overflowed) = (count, false);
    }

    async fn changes_for(&self, batch: &[Record]) -> Vec<Change> {
        let is_small =
            |record: &&Record| weight(record) <= BUNDLED_BYTES && !record.1.weight().stored;
        let mut changes =
            puts(&Vec::from_iter(batch.iter().filter(|r| !is_small(r)).cloned())).await;
        if changes.len() < batch.len() {
            let mut state = self.state.lock();
            state.bundles += 1;
            changes.push(payload::put_bundle(
                bundles::slot(state.bundles),
                batch.iter().filter(is_small),
            ));
        }
        changes
    }

    fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.input.is_none() && state.calls.is_empty()
    }

    fn push(&self, records: impl IntoIterator<Item = Record>) {
        let mut state = self.state.lock();
        for record in records {
            state.call_bytes += weight(&record);
            state.calls.push_back(record);
        }
    }

    fn take_batch(&self) -> Vec<Record> {
        let (mut state, mut batch, mut bytes) = (self.state.lock(), Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(record) = state.calls.pop_front()
        {
            bytes += weight(&record);
            batch.push(record);
        }
        state.call_bytes -= bytes;
        batch
    }
}

fn weight((_, value): &Record) -> u64 {
    RECORD_BYTES + value.weight().total_bytes()
}

async fn puts(records: &[Record]) -> Vec<Change> {
    let mut changes = Vec::with_capacity(records.len());
    for (key, value) in records {
        changes.push(payload::put_value(Slot::Step(key.as_str().into()), value.clone()).await);
    }
    changes
}

impl<H: Host> Life<H> {
    /// Queues the record of a finished call, unless the disk is too far behind or the run has too many.
    pub(super) fn record_behind(&self, step: String, value: Option<Value>) {
        let (mut state, limit) = (self.backlog.state.lock(), self.home.options.max_value_bytes);
        if state.count >= MAX_RECORDS || state.call_bytes > limit {
            return;
        }
        state.count += 1;
        drop(state);
        self.backlog.push([match value {
            Some(value) => (step, value),
            None => (omitted_key(&step), Value::Null),
        }]);
        self.live.is_behind.store(true, Relaxed);
        self.backlog.has_more.notify_one();
    }

    /// Returns when the run is `over`. A write that has begun is seen through.
    pub(super) async fn write_behind(&self, over: &SetOnce<()>) {
        if self.head.durability != Durability::Run {
            return;
        }
        self.live.is_behind.store(true, Relaxed);
        let first_write_at = Instant::now() + FIRST_WRITE;
        loop {
            tokio::select! {
                biased;
                () = over.wait() => return,
                () = sleep_until(first_write_at) => break,
                () = self.live.secure_now.notified() => drop(Box::pin(self.write_input()).await),
            }
        }
        self.backlog.state.lock().is_collecting = true;
        self.home.host.tell(Event::Collect(self.id));
        Box::pin(self.write_batches(over)).await
    }

    async fn write_batches(&self, over: &SetOnce<()>) {
        let mut delays = retry_delays();
        loop {
            let pause = match self.write_calls(|| !over.initialized()).await {
                Ok(()) => {
                    delays = retry_delays();
                    BATCH_INTERVAL
                }
                Err(_) => delays.next().unwrap_or(LAST_RETRY),
            };
            let more = async {
                sleep(pause).await;
                while self.backlog.is_empty() {
                    self.live.is_behind.store(false, Relaxed);
                    self.backlog.has_more.notified().await;
                }
            };
            tokio::select! {
                biased;
                () = over.wait() => return,
                () = more => {}
            }
        }
    }

    /// Does nothing if it is on disk.
    pub(super) async fn write_input(&self) -> io::Result<()> {
        if self.backlog.state.lock().input.is_none() {
            return Ok(());
        }
        let _writing = self.backlog.writing.lock().await;
        let Some(mut changes) = self.input_changes().await else { return Ok(()) };
        changes.push(payload::put_head(&self.head));
        let written = self.commit(changes).await;
        match &written {
            Ok(()) => {
                let mut state = self.backlog.state.lock();
                (state.input, state.with_input) = (None, Vec::new());
                _ = self.live.secured.set(Ok(()));
            }
            Err(error) => _ = self.live.unwritable.set(error.to_string()),
        }
        written
    }

    /// None if the input is on disk.
    pub(super) async fn input_changes(&self) -> Option<Vec<Change>> {
        let (input, records) = {
            let mut state = self.backlog.state.lock();
            state.may_be_on_disk = true;
            (state.input.clone()?, state.with_input.clone())
        };
        let mut changes = puts(&records).await;
        changes.push(payload::put_value(Slot::Input, input).await);
        Some(changes)
    }

    /// Writes batches for as long as there are any and `goes_on`. One that fails goes to the back.
    async fn write_calls(&self, goes_on: impl Fn() -> bool) -> io::Result<()> {
        if goes_on() {
            self.write_input().await?;
        }
        let _writing = self.backlog.writing.lock().await;
        while goes_on()
            && let batch = self.backlog.take_batch()
            && !batch.is_empty()
        {
            let changes = self.backlog.changes_for(&batch).await;
            self.commit(changes).await.inspect_err(|_| self.backlog.push(batch))?;
        }
        Ok(())
    }

    /// Writes the records of an epoch that is over. Those that the disk will not take are dropped, and
    /// their calls are made again.
    pub(super) async fn flush_calls(&self) {
        for delay in retry_delays().take(LAST_TRIES) {
            if self.write_calls(|| true).await.is_ok() {
                return;
            }
            sleep(delay).await;
        }
        let _writing = self.backlog.writing.lock().await;
        self.drop_calls();
    }

    pub(super) fn drop_calls(&self) {
        let mut state = self.backlog.state.lock();
        (state.calls, state.call_bytes) = (VecDeque::new(), 0);
    }

    /// The same for a run that has failed, but a few are left to go in the commit of its end.
    pub(super) async fn last_calls(&self) -> Vec<Change> {
        if self.backlog.state.lock().call_bytes > BATCH_BYTES {
            self.flush_calls().await;
        }
        self.backlog.changes_for(&self.backlog.take_batch()).await
    }
}
