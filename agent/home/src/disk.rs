//! The home's writes to a disk that may be full. It makes room from its own history, and refuses
//! new runs when it cannot.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_journal::{Change, Journal, Slot, lacks_room};
use levada_proto::RunId;
use tokio::task::coop::consume_budget;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::disk_health::Stuck;
use crate::home::Home;
use crate::host::Host;
use crate::pacing::PAGE;
use crate::payload;
use crate::shared::Hold;

const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How long the journal is given to turn forgotten runs into a spare segment.
const COMPACTION: Duration = Duration::from_secs(1);

impl<H: Host> Home<H> {
    /// Returns why new durable runs are refused, if they are.
    pub fn disk_trouble(&self) -> Option<String> {
        self.disk.trouble.lock().clone()
    }

    /// Commits to the database if the run has a `hold`. Otherwise it commits to the journal, and
    /// makes room and tries again if the disk is full.
    pub(crate) async fn commit(
        &self,
        id: RunId,
        hold: Option<&Hold>,
        changes: &[Change],
    ) -> io::Result<()> {
        if let Some((hold, session)) = hold.zip(self.shared()) {
            return Box::pin(hold.commit(session, id, changes)).await;
        }
        let Some(journal) = &self.journal else { return Ok(()) };
        loop {
            let times_freed = self.disk.times_freed.load(Relaxed);
            let mut copy = Vec::with_capacity(changes.len());
            for change in changes {
                consume_budget().await;
                copy.push(change.clone());
            }
            let error = match journal.commit(id, copy).await {
                Err(error) if lacks_room(&error) => error,
                done => return done,
            };
            let bytes = changes.iter().map(Change::bytes).sum();
            if !Box::pin(self.free_disk(journal, bytes, times_freed)).await {
                if self.disk_trouble().is_none() {
                    Box::pin(self.check_disk(journal)).await;
                }
                return Err(error);
            }
        }
    }

    /// Refuses new runs of a workflow until the returned guard is dropped.
    pub(crate) fn refuse_for_now(
        &self,
        workflow: &Arc<str>,
        id: RunId,
        why: &io::Error,
    ) -> Stuck<'_> {
        let why = format!("run {id} of the same workflow is waiting to write its end: {why}");
        self.disk.stuck.lock().entry(workflow.clone()).or_default().insert(id, why);
        Stuck { disk: &self.disk, workflow: workflow.clone(), id }
    }

    /// Maintains the history and watches the disk, for ever. It clears runs from the disk many at a
    /// time, so that this costs a run no sync.
    pub(crate) async fn maintain(self: Arc<Self>) {
        loop {
            self.recent.lock().expire(self.host.clock());
            let clearing = self.disk.clearing.lock().await;
            self.clear_forgotten().await;
            drop(clearing);
            let Some(journal) = self.journal.as_ref().filter(|_| self.shared().is_none()) else {
                *self.disk.trouble.lock() = None;
                sleep(HOUSEKEEPING).await;
                continue;
            };
            if journal.spare_error().is_some_and(|error| lacks_room(&error)) {
                self.free_disk(journal, 0, self.disk.times_freed.load(Relaxed)).await;
            }
            if journal.spare_error().is_some() || self.disk_trouble().is_some() {
                self.check_disk(journal).await;
            }
            _ = timeout(
                HOUSEKEEPING,
                journal.wait_for_spare_error(journal.spare_error().is_none()),
            )
            .await;
        }
    }

    /// Makes room for `bytes` and for the log itself, unless that has been done since the caller
    /// saw `times_freed`. Returns false if history has too little to give.
    async fn free_disk(&self, journal: &Journal<H::Files>, bytes: u64, times_freed: u64) -> bool {
        let _clearing = self.disk.clearing.lock().await;
        if self.disk.times_freed.load(Relaxed) != times_freed {
            return true;
        }
        let wanted = bytes + 2 * journal.segment_bytes();
        // While the journal cannot even clear runs, to forget more would gain nothing.
        let is_freed = self.clear_forgotten().await
            && self.evict(journal, wanted).await
            && self.clear_forgotten().await
            && journal.remove_unused().await.is_ok();
        if is_freed {
            tracing::warn!("the disk is full, so the oldest runs in history have been dropped");
            _ = timeout(COMPACTION, journal.wait_for_spare_error(false)).await;
            self.disk.times_freed.fetch_add(1, Relaxed);
        }
        is_freed
    }

    /// Refuses new runs, or takes them again, by whether the disk has any room.
    async fn check_disk(&self, journal: &Journal<H::Files>) {
        let trouble = match journal.spare_error() {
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

    /// Forgets runs that take `wanted` bytes of the disk, the oldest successes first. If all of
    /// them together take less, it forgets none, and returns false.
    async fn evict(&self, journal: &Journal<H::Files>, wanted: u64) -> bool {
        if self.history.lock().disk_bytes() < wanted {
            return false;
        }
        let (mut chosen, mut freed) = (Vec::new(), 0);
        while freed < wanted {
            let page = self.history.lock().evictable(chosen.last().copied());
            if page.is_empty() {
                return false;
            }
            chosen.extend(page.into_iter().take_while(|rank| {
                let is_needed = freed < wanted;
                freed += journal.bytes_of(rank.id);
                is_needed
            }));
            yield_now().await;
        }
        for page in chosen.chunks(PAGE) {
            page.iter().for_each(|rank| self.history.lock().evict(*rank));
            yield_now().await;
        }
        true
    }

    /// Forgets the runs that are past retention, and clears all forgotten runs from the journal.
    /// Returns false if the clearing failed; it is then left for the next time.
    async fn clear_forgotten(&self) -> bool {
        let now = self.host.clock();
        while self.history.lock().expire(now) {
            yield_now().await;
        }
        while self.history.lock().make_room(now) {
            yield_now().await;
        }
        // Runs that are forgotten meanwhile wait for the next time, or this might never end.
        let pages = self.history.lock().forgotten.len().div_ceil(PAGE);
        let (mut taken, mut clears) = (Vec::with_capacity(pages), Vec::new());
        for _ in 0..pages {
            let page = self.history.lock().take_forgotten();
            clears.extend(page.iter().map(|(id, stays)| match stays {
                Some(head) => (*id, vec![payload::put_head(head), Change::ClearFrom(Slot::End)]),
                None => (*id, vec![Change::ClearFrom(Slot::Head)]),
            }));
            taken.push(page);
            yield_now().await;
        }
        let Some(journal) = &self.journal else { return true };
        let is_done = journal.forget(clears).await.is_ok();
        for page in taken.into_iter().rev() {
            for run in page.into_iter().rev().filter(|_| !is_done) {
                self.history.lock().forgotten.push_front(run);
            }
            yield_now().await;
        }
        is_done
    }
}
