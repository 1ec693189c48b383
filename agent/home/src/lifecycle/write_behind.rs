//! Writes a run under `run` durability to the journal, while the run goes on.
//!
//! A run that is waited for writes nothing, not even its input, until it has lasted a second. From
//! then on the records of its finished calls are written in batches, and no step waits for them.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use levada_engine::{Event, MAX_RECORDS};
use levada_journal::{Change, Slot};
use levada_proto::{Durability, Value};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until};

use super::backlog::{BATCH_BYTES, puts};
use super::task::RunTask;
use crate::host::Host;
use crate::pacing::{LAST_RETRY, retry_delays};
use crate::payload;
use crate::refusal::Refusal;
use crate::replay::omitted_key;

/// The age at which a run begins to write behind.
const FIRST_WRITE: Duration = Duration::from_secs(1);
const BATCH_INTERVAL: Duration = Duration::from_millis(200);
/// How often a batch is tried before the run goes on without it.
const LAST_TRIES: usize = 3;

impl<H: Host> RunTask<H> {
    /// Queues the record of a finished call, unless the disk is too far behind or the run has too
    /// many.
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
        self.set_behind(true);
        self.backlog.has_more.notify_one();
    }

    /// Writes the backlog in the background, until the run is `over`. A write that has begun is
    /// seen through.
    pub(super) async fn write_behind(&self, over: &SetOnce<()>) {
        if self.head.durability != Durability::Run {
            return;
        }
        self.set_behind(true);
        let first_write_at = Instant::now() + FIRST_WRITE;
        loop {
            tokio::select! {
                biased;
                () = over.wait() => return,
                () = sleep_until(first_write_at) => break,
                () = self.live.write_now.notified() => drop(Box::pin(self.write_input()).await),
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
                    self.set_behind(false);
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

    /// Writes the run's head and input, unless they are on disk already.
    pub(super) async fn write_input(&self) -> io::Result<()> {
        if self.backlog.state.lock().input.is_none() {
            return Ok(());
        }
        let _writing = self.backlog.writing.lock().await;
        let Some(mut changes) = self.input_changes().await else { return Ok(()) };
        changes.push(payload::put_head(&self.head));
        let written = self.commit(&changes).await;
        match &written {
            Ok(()) => {
                let mut state = self.backlog.state.lock();
                (state.input, state.with_input) = (None, Vec::new());
                _ = self.live.durable.set(Ok(()));
            }
            Err(_) if self.live.hold.is_some() => {}
            Err(error) => {
                _ = self.live.unwritable.set(Refusal::NotYetDurable(self.id, error.to_string()))
            }
        }
        written
    }

    /// Returns the changes that write the input and the records held with it, or None if the input
    /// is on disk.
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

    /// Writes batches for as long as there are any and `goes_on` returns true. A batch that fails
    /// goes to the back of the queue.
    pub(super) async fn write_calls(&self, goes_on: impl Fn() -> bool) -> io::Result<()> {
        if goes_on() {
            self.write_input().await?;
        }
        let _writing = self.backlog.writing.lock().await;
        while goes_on()
            && let batch = self.backlog.take_batch()
            && !batch.is_empty()
        {
            let changes = self.backlog.changes_for(&batch).await;
            self.commit(&changes).await.inspect_err(|_| self.backlog.push(batch))?;
        }
        Ok(())
    }

    /// Writes the records of an epoch that is over. Those that the disk will not take are dropped,
    /// and their calls are made again.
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

    /// Like `flush_calls`, for a run that has failed. If the records fit in one batch, it returns
    /// them instead, to go in the commit of the run's end.
    pub(super) async fn last_calls(&self) -> Vec<Change> {
        if self.backlog.state.lock().call_bytes > BATCH_BYTES {
            self.flush_calls().await;
        }
        self.backlog.changes_for(&self.backlog.take_batch()).await
    }
}
