//! What the engine has asked of the home for one step, in one epoch.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use levada_engine::{MAX_RECORDS, Recall};
use levada_journal::{Change, Slot};
use levada_proto::{Failure, Value};
use tokio::sync::SetOnce;
use tokio::time::timeout;

use super::task::{RunTask, cancelled, too_many_records};
use crate::host::Host;
use crate::pacing::retry_delays;
use crate::payload;
use crate::replay::{OVERFLOW, id_key, omitted_key};

pub(super) struct StepRequest<'a, H: Host> {
    pub task: &'a RunTask<H>,
    pub version: &'a H::Version,
    /// The step's key: its label and its scope.
    pub step: String,
    /// How many epochs have broken before this one, since the run was last loaded.
    pub breaks: u32,
    /// Set when the epoch is over.
    pub over: &'a SetOnce<()>,
    pub withdrawn: Arc<SetOnce<()>>,
}

pub(super) type Done<T> = Result<T, Box<Failure>>;

impl<H: Host> StepRequest<'_, H> {
    pub async fn recall(&self, key: &str) -> Done<Option<Value>> {
        if !self.task.is_durable() {
            return Ok(None);
        }
        self.task.home.read_value(&self.task.slots(), self.version, Slot::Step(key.into())).await
    }

    /// Looks up the record of a call or a `try`.
    pub async fn recall_step(&self) -> Done<Recall> {
        for key in [&self.step, &omitted_key(&self.step)] {
            if let Some(value) = self.recall(key).await? {
                return Ok(Recall::Found(value));
            }
        }
        self.former_id().await.map(Recall::Missing)
    }

    /// Returns the `call_id`, or the name of the child run, that the step has in place of the usual
    /// one.
    pub async fn former_id(&self) -> Done<Option<Arc<str>>> {
        Ok(self.recall(&id_key(&self.step)).await?.and_then(|id| id.as_text().map(Arc::from)))
    }

    /// Records a `try`'s move to its next part, or under `step` durability the value of a call.
    pub async fn record_step(&self, value: &Value) -> Done<()> {
        if self.task.is_by_step() {
            return self.record(&self.step, value, Vec::new()).await;
        }
        let Some(key) = self.task.backlog.key_for_move(&self.step) else { return Ok(()) };
        self.write(key, value, Vec::new()).await?;
        if key == OVERFLOW {
            self.task.backlog.note_overflow();
        }
        Ok(())
    }

    /// Writes a record that the run cannot do without. `also` goes in the same commit.
    pub async fn record(&self, key: &str, value: &Value, also: Vec<Change>) -> Done<()> {
        if !self.task.is_durable() {
            return Ok(());
        }
        // Past the limit the run is stopped, and its `finally` blocks may write as many again.
        match self.task.records.fetch_add(1, Ordering::Relaxed) {
            ..MAX_RECORDS => {}
            count if count < 2 * MAX_RECORDS => _ = self.task.has_too_many_records.set(()),
            _ => return Err(too_many_records()),
        }
        self.write(key, value, also).await
    }

    /// Writes a record, and returns once no crash can leave the run without it. Waits for room on
    /// the disk for as long as the epoch lasts.
    async fn write(&self, key: &str, value: &Value, mut changes: Vec<Change>) -> Done<()> {
        let task = self.task;
        if changes.is_empty() && task.backlog.defer(key, value) {
            return Ok(());
        }
        changes.push(payload::put_value(Slot::Step(key.into()), value.clone()).await);
        for delay in retry_delays() {
            if task.write_input().await.is_ok() && task.commit(&changes).await.is_ok() {
                break;
            }
            if timeout(delay, self.over.wait()).await.is_ok() {
                return Err(cancelled());
            }
        }
        Ok(())
    }

    /// Awaits `work`, but drops it and fails if the step is withdrawn or the epoch ends.
    pub async fn while_wanted<T>(&self, work: impl Future<Output = T>) -> Done<T> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.over.wait() => Err(cancelled()),
            () = self.withdrawn.wait() => Err(cancelled()),
        }
    }
}
