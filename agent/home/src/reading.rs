//! Looking runs up, and reading their values and ends.

use std::io;
use std::ops::Bound;
use std::sync::Arc;

use levada_journal::Slot;
use levada_proto::{Failure, FailureKind, Pattern, RunId, Value};
use levada_system::{LARGE_BYTES, blocking_if_large};
use tokio::time::sleep;

use crate::history::{History, read_page};
use crate::home::Home;
use crate::host::Host;
use crate::pacing::retry_delays;
use crate::payload;
use crate::record::{End, Micros, Status};
use crate::run::{Run, State};

const READ_RETRIES: usize = 8;
const RECENT_ENDS: usize = 4;

#[derive(Default)]
pub struct Filter {
    pub workflow: Option<String>,
    /// Selects only the runs of workflows that match this.
    pub within: Option<Pattern>,
    pub status: Option<Status>,
    pub key: Option<String>,
    pub parent: Option<RunId>,
    /// Selects only the runs that come before this, by creation time and then id.
    pub before: Option<(Micros, RunId)>,
}

impl<H: Host> Home<H> {
    pub fn find(&self, id: RunId) -> Option<Run> {
        self.history.lock().get(id).cloned()
    }

    /// Lists up to `limit` runs that pass the filter, newest first.
    pub async fn list(
        &self,
        Filter { workflow, within, status, key, parent, before }: &Filter,
        limit: usize,
    ) -> Vec<Run> {
        let is_wanted = |run: &Run| {
            before.is_none_or(|before| (run.head.created_at, run.id) < before)
                && workflow.as_deref().is_none_or(|workflow| *workflow == *run.head.workflow)
                && within.as_ref().is_none_or(|within| within.matches(&run.head.workflow))
                && status.is_none_or(|status| status == run.status())
                && parent.is_none_or(|id| run.head.parent.as_ref().is_some_and(|own| own.run == id))
                && key
                    .as_deref()
                    .is_none_or(|key| run.head.key.as_ref().is_some_and(|own| *own.text == *key))
        };
        self.scan(|history, from, found| {
            read_page(history.newest_first(from), is_wanted, found, limit)
        })
        .await
    }

    /// Lists the wanted children of a run.
    pub(crate) async fn children(&self, parent: RunId, is_wanted: fn(&Run) -> bool) -> Vec<Run> {
        self.scan(|history, from, found| {
            read_page(history.children(parent, from), is_wanted, found, usize::MAX)
        })
        .await
    }

    /// Collects runs from history a page at a time, and lets other tasks run between pages.
    pub(crate) async fn scan<K>(
        &self,
        read: impl Fn(&History, Bound<K>, &mut Vec<Run>) -> Option<Bound<K>>,
    ) -> Vec<Run> {
        let (mut found, mut from) = (Vec::new(), Bound::Unbounded);
        loop {
            let Some(next) = read(&self.history.lock(), from, &mut found) else { return found };
            from = next;
            tokio::task::yield_now().await;
        }
    }

    pub(crate) async fn read_input(
        &self,
        id: RunId,
        version: &H::Version,
    ) -> Result<Value, Box<Failure>> {
        let lost = || Failure::new(FailureKind::Crashed, "the journal has lost its input");
        self.read_value(id, version, Slot::Input).await?.ok_or_else(lost)
    }

    /// Reads the value in a slot, if there is one. The value's bytes go into that version's part of
    /// the store.
    pub(crate) async fn read_value(
        &self,
        id: RunId,
        version: &H::Version,
        slot: Slot,
    ) -> Result<Option<Value>, Box<Failure>> {
        let Some(journal) = self.journal.as_ref().filter(|journal| journal.has(id, &slot)) else {
            return Ok(None);
        };
        let read = async || {
            let _permit = self.load_permits.acquire().await;
            let Some(bytes) = journal.read(id, slot.clone()).await? else { return Ok(None) };
            payload::read_value(bytes, |piece| self.host.store_bytes(version, piece))
                .await
                .map(Some)
        };
        // Retry, since the error may only be a shortage of descriptors or memory.
        let mut delays = retry_delays().take(READ_RETRIES);
        loop {
            let error: io::Error = match read().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let is_final =
                matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound);
            let Some(delay) = delays.next().filter(|_| !is_final) else {
                tracing::error!("run {id} cannot go on: {error}");
                let message = format!("it cannot be recovered: {error}");
                return Err(Failure::new(FailureKind::Crashed, message));
            };
            sleep(delay).await;
        }
    }

    /// Returns the run's end, or None while the run is under way, as it is again if it has been
    /// redriven since it was looked up. Fails with `NotFound` if it has been forgotten since.
    pub async fn end_of(&self, run: &Run) -> io::Result<Option<Arc<End>>> {
        let journal = match (&run.state, &self.journal) {
            (State::Live(live), _) => return Ok(live.end.get().and_then(|end| end.clone().ok())),
            (State::InMemory(end), _) => return Ok(Some(end.clone())),
            (State::OnDisk, journal) => journal.as_ref().ok_or(io::ErrorKind::NotFound)?,
        };
        let (key, now) = ((run.id, run.head.redrives), self.host.clock());
        let _permit = self.load_permits.acquire().await;
        if let Some((_, end, used_at)) =
            self.recent.lock().0.iter_mut().find(|recent| recent.0 == key)
        {
            *used_at = now;
            return Ok(Some(end.clone()));
        }
        let Some(bytes) = journal.read(run.id, Slot::End).await.map_err(io::Error::other)? else {
            return match self.find(run.id) {
                None => Err(io::ErrorKind::NotFound.into()),
                Some(now) if now.head.redrives != run.head.redrives => Ok(None),
                Some(_) => Err(io::Error::other("the journal has lost its result")),
            };
        };
        let length = bytes.len() as u64;
        let end = Arc::new(blocking_if_large(length, move || payload::read_end(bytes)).await?);
        if length > LARGE_BYTES {
            let recent = &mut self.recent.lock().0;
            recent.truncate(RECENT_ENDS - 1);
            recent.push_front((key, end.clone(), now));
        }
        Ok(Some(end))
    }
}
