//! What the engine has asked of the home for one step, in one epoch.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use levada_engine::MAX_RECORDS;
use levada_journal::{Change, Slot};
use levada_proto::{Failure, Value};
use tokio::sync::SetOnce;
use tokio::time::timeout;

use super::{Life, cancelled, overfull, retry_delays};
use crate::{Host, payload};

pub(super) struct Errand<'a, H: Host> {
    pub life: &'a Life<H>,
    pub version: &'a H::Version,
    /// With its scope.
    pub step: String,
    /// The epoch's end.
    pub over: &'a SetOnce<()>,
    pub withdrawn: Arc<SetOnce<()>>,
}

pub(super) type Done<T> = Result<T, Box<Failure>>;

impl<H: Host> Errand<'_, H> {
    pub async fn recall(&self, key: &str) -> Done<Option<Value>> {
        self.life.read(self.version, Slot::Step(key.into())).await
    }

    /// Waits for room on the disk, for as long as the epoch lasts. `also` goes in the same commit.
    pub async fn record(
        &self,
        key: &str,
        value: &Value,
        also: impl Fn() -> Vec<Change>,
    ) -> Done<()> {
        let Some(journal) = self.life.journal() else { return Ok(()) };
        // The rest is for its `finally` blocks.
        match self.life.records.fetch_add(1, Ordering::Relaxed) {
            ..MAX_RECORDS => {}
            count if count < 2 * MAX_RECORDS => _ = self.life.is_overfull.set(()),
            _ => return Err(overfull()),
        }
        for delay in retry_delays() {
            let mut changes = also();
            changes.push(payload::put_value(Slot::Step(key.into()), value.clone()).await);
            if journal.commit(self.life.id, changes).await.is_ok() {
                break;
            }
            if timeout(delay, self.over.wait()).await.is_ok() {
                return Err(cancelled());
            }
        }
        Ok(())
    }

    /// Drops the work when the step no longer wants it.
    pub async fn while_wanted<T>(&self, work: impl Future<Output = T>) -> Done<T> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.over.wait() => Err(cancelled()),
            () = self.withdrawn.wait() => Err(cancelled()),
        }
    }
}
