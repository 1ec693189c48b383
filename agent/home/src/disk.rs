//! The home's writes to a disk that may be full. It makes room from its own history, and refuses new
//! runs when it cannot.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use levada_journal::{Change, Journal, Slot, lacks_room};
use levada_proto::RunId;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{Home, Host, payload};

const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How long the journal is given to turn forgotten runs into a spare segment.
const COMPACTION: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Disk {
    /// Why no new run is taken.
    trouble: Mutex<Option<String>>,
    /// The same by workflow, for each run whose end cannot be written.
    stuck: Mutex<BTreeMap<(Arc<str>, RunId), String>>,
    /// Held while runs are cleared from the journal.
    clearing: tokio::sync::Mutex<()>,
    /// How often room has been made.
    clearances: AtomicU64,
}

impl Disk {
    pub fn refusal(&self, workflow: &str) -> Option<String> {
        let stuck = self.stuck.lock();
        let own = stuck.iter().find(|((its, _), _)| **its == *workflow);
        self.trouble.lock().clone().or(own.map(|(_, why)| why.clone()))
    }
}

/// While this is held, a workflow takes no new runs.
pub(crate) struct Stuck<'a>(&'a Disk, (Arc<str>, RunId));

impl Drop for Stuck<'_> {
    fn drop(&mut self) {
        self.0.stuck.lock().remove(&self.1);
    }
}

impl<H: Host> Home<H> {
    /// Why no new durable run is taken.
    pub fn disk_trouble(&self) -> Option<String> {
        self.disk.trouble.lock().clone()
    }

    /// As `Journal::commit`, after making room if there is none.
    pub(crate) async fn commit(&self, id: RunId, changes: Vec<Change>) -> io::Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        loop {
            let clearances = self.disk.clearances.load(Relaxed);
            let error = match journal.commit(id, changes.clone()).await {
                Err(error) if lacks_room(&error) => error,
                done => return done,
            };
            let bytes = changes.iter().map(Change::bytes).sum();
            if !Box::pin(self.free_disk(journal, bytes, clearances)).await {
                if self.disk_trouble().is_none() {
                    Box::pin(self.check_disk(journal)).await;
                }
                return Err(error);
            }
        }
    }

    pub(crate) fn refuse_for_now(
        &self,
        workflow: &Arc<str>,
        id: RunId,
        why: &io::Error,
    ) -> Stuck<'_> {
        let key = (workflow.clone(), id);
        let why = format!("run {id} of the same workflow is waiting to write its end: {why}");
        self.disk.stuck.lock().insert(key.clone(), why);
        Stuck(&self.disk, key)
    }

    /// Forgets runs on disk many at a time, so that this costs a run no sync.
    pub(crate) async fn keep_house(self: Arc<Self>) {
        loop {
            self.recent.lock().expire(self.host.clock());
            let clearing = self.disk.clearing.lock().await;
            self.clear_forgotten().await;
            drop(clearing);
            let Some(journal) = &self.journal else {
                sleep(HOUSEKEEPING).await;
                continue;
            };
            if journal.trouble().is_some_and(|error| lacks_room(&error)) {
                self.free_disk(journal, 0, self.disk.clearances.load(Relaxed)).await;
            }
            if journal.trouble().is_some() || self.disk_trouble().is_some() {
                self.check_disk(journal).await;
            }
            _ = timeout(HOUSEKEEPING, journal.until_trouble_is(journal.trouble().is_none())).await;
        }
    }

    /// Makes room for `bytes` and for the log itself, unless that has been done since the caller saw
    /// `clearances`. False if history has too little to give.
    async fn free_disk(&self, journal: &Journal<H::Files>, bytes: u64, clearances: u64) -> bool {
        let _clearing = self.disk.clearing.lock().await;
        if self.disk.clearances.load(Relaxed) != clearances {
            return true;
        }
        let wanted = bytes + 2 * journal.segment_bytes();
        // While the journal cannot even clear runs, to forget more would gain nothing.
        let is_freed = self.clear_forgotten().await
            && self.history.lock().free_disk(wanted, |id| journal.bytes_of(id))
            && self.clear_forgotten().await
            && journal.remove_unused().await.is_ok();
        if is_freed {
            tracing::warn!("the disk is full, so the oldest runs in history have been dropped");
            _ = timeout(COMPACTION, journal.until_trouble_is(false)).await;
            self.disk.clearances.fetch_add(1, Relaxed);
        }
        is_freed
    }

    /// Refuses new runs, or takes them again, by whether the disk has any room.
    async fn check_disk(&self, journal: &Journal<H::Files>) {
        let trouble = match journal.trouble() {
            None => journal.try_room().await.err(),
            trouble => trouble,
        };
        let trouble = trouble.map(|error| error.to_string());
        match (std::mem::replace(&mut *self.disk.trouble.lock(), trouble.clone()), trouble) {
            (None, Some(why)) => {
                tracing::error!("new runs are refused until the journal has room: {why}")
            }
            (Some(_), None) => tracing::info!("the journal has room again"),
            _ => {}
        }
    }

    /// False if some are left for the next time.
    async fn clear_forgotten(&self) -> bool {
        let forgotten = self.history.lock().take_forgotten(self.host.clock());
        let Some(journal) = &self.journal else { return true };
        let clears = forgotten.iter().map(|(id, stays)| match stays {
            Some(head) => (*id, vec![payload::put_head(head), Change::ClearFrom(Slot::End)]),
            None => (*id, vec![Change::ClearFrom(Slot::Head)]),
        });
        let is_done = journal.forget(clears.collect()).await.is_ok();
        if !is_done {
            self.history.lock().forgotten.splice(..0, forgotten);
        }
        is_done
    }
}
