//! Moves the journal's runs into the database.
//!
//! They are copied one by one, and no home can claim an unfinished one until all are there. One
//! batch then marks the node as moved in, and only after that is the journal cleared. So after a
//! crash the copying is done again, or else the clearing.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use levada_journal::{Change, Files, Journal, Slot};
use levada_proto::{Blob, RunId};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

use crate::home::Home;
use crate::host::Host;
use crate::pacing::{LAST_RETRY, retry_delays};
use crate::payload;
use crate::record::Head;
use crate::run::Run;
use crate::shared::database::{Claim, Condition, Database};
use crate::shared::{Hold, RETRY_DELAY, Session, Term};

const SETTLE_POLL: Duration = Duration::from_millis(50);
/// How many runs are copied at once, if none is larger than `PART_BYTES`.
const COPIED_AT_ONCE: usize = 64;
/// A commit ends with the slot that takes it past this.
const PART_BYTES: u64 = 512 << 10;

impl<H: Host> Home<H> {
    /// Moves the journal in unless that has been done, and lets the term take new runs.
    pub(super) async fn move_in(
        self: &Arc<Self>,
        session: &Session<H::Database>,
        term: &Arc<Term>,
    ) -> io::Result<()> {
        let Some(journal) = self.journal.as_ref().filter(|_| !session.has_moved_in.load(Relaxed))
        else {
            *session.term.lock() = Some(term.clone());
            return Ok(());
        };
        self.leave_journal(session).await;
        let _clearing = self.disk.clearing.lock().await;
        let (runs, node) = (journal.runs(), self.options.node);
        let has_moved_in = loop {
            match session.database.has_moved_in(node).await {
                Ok(answer) => break answer,
                Err(_) => sleep(RETRY_DELAY).await,
            }
        };
        if !has_moved_in && !runs.is_empty() {
            tracing::info!("moving {} run(s) from the journal into the database", runs.len());
            for page in runs.chunks(COPIED_AT_ONCE) {
                let are_small = page.iter().all(|id| journal.bytes_of(*id) <= PART_BYTES);
                for part in page.chunks(if are_small { COPIED_AT_ONCE } else { 1 }) {
                    try_join_all(part.iter().map(|id| self.copy(journal, session, term, *id)))
                        .await?;
                }
            }
        }
        let claimed = term.claim(Claim::Journal).await?;
        self.adopt(term, claimed).await;
        session.has_moved_in.store(true, Relaxed);
        *session.term.lock() = Some(term.clone());
        if !runs.is_empty() {
            tracing::info!("the database now has all of this node's runs");
            let clears = runs.into_iter().map(|id| (id, vec![Change::ClearFrom(Slot::Head)]));
            let (home, clears) = (self.clone(), Vec::from_iter(clears));
            self.host.spawn(async move {
                let journal = home.journal.as_ref().expect("it was read");
                while journal.forget(clears.clone()).await.is_err() {
                    sleep(LAST_RETRY).await;
                }
            });
        }
        Ok(())
    }

    /// Lets the journal's runs work until they end or wait, and then takes them out of memory.
    async fn leave_journal(&self, session: &Session<H::Database>) {
        session.is_journal_closed.store(true, Relaxed);
        let deadline = Instant::now() + self.options.move_patience;
        let under_way = || self.history.lock().durable_under_way();
        let is_settled = |run: &Run| {
            run.is_waiting() && run.live().is_some_and(|it| !it.cancelled.initialized())
        };
        while Instant::now() < deadline && !under_way().iter().all(is_settled) {
            sleep(SETTLE_POLL).await;
        }
        let runs = under_way();
        runs.iter().for_each(Run::depart);
        for run in runs {
            _ = run.wait().await;
        }
        session.is_in_use.store(true, Relaxed);
        while self.history.lock().remove_stored() {
            yield_now().await;
        }
    }

    async fn copy(
        &self,
        journal: &Journal<H::Files>,
        session: &Session<H::Database>,
        term: &Arc<Term>,
        id: RunId,
    ) -> io::Result<()> {
        let head = read(journal, id, Slot::Head).await.map(|bytes| serde_json::from_slice(&bytes));
        let Some(Ok(head)): Option<serde_json::Result<Head>> = head else { return Ok(()) };
        let head = Head { is_key_only: head.is_key_only || id.home != self.options.node, ..head };
        let mut slots = journal.slots(id, Slot::End).await.into_iter();
        loop {
            let (mut changes, mut bytes) = (vec![payload::put_head(&head)], 0);
            while bytes < PART_BYTES
                && let Some(slot) = slots.next()
            {
                let Some(content) = read(journal, id, slot.clone()).await else { continue };
                bytes += content.len() as u64 + 1;
                changes.push(Change::Put(slot, vec![Blob::Heap(content)]));
            }
            let is_whole = slots.len() == 0;
            let hold = Hold::new(term.clone(), Condition::Import { is_whole });
            match hold.commit(session, id, &changes).await {
                // It was copied whole before a crash, or another node has brought more than its key.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
                Ok(()) if !is_whole => {}
                outcome => return outcome,
            }
        }
    }
}

/// Reads a slot, for as long as that takes. Returns None if it is empty or damaged.
async fn read(journal: &Journal<impl Files>, id: RunId, slot: Slot) -> Option<Bytes> {
    for delay in retry_delays() {
        match journal.read(id, slot.clone()).await {
            Ok(bytes) => return bytes,
            Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound) => {
                tracing::error!("run {id} is moved without a part that cannot be read: {error}");
                break;
            }
            Err(_) => sleep(delay).await,
        }
    }
    None
}
