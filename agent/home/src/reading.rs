//! Looking runs up, and reading their values and ends.

use std::io;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use levada_journal::Slot;
use levada_proto::{Failure, FailureKind, RunId, Value};
use levada_system::{LARGE_BYTES, blocking_if_large};
use tokio::time::sleep;

use crate::end::End;
use crate::filter::Filter;
use crate::history::{History, read_page};
use crate::home::Home;
use crate::host::Host;
use crate::pacing::retry_delays;
use crate::payload;
use crate::refusal::Refusal;
use crate::run::{Run, State};
use crate::shared::database::Lookup;
use crate::slots::Slots;

const READ_RETRIES: usize = 8;
const RECENT_ENDS: usize = 4;

impl<H: Host> Home<H> {
    /// Finds a run in this node's memory. [`Home::locate`] asks the database too.
    pub fn find(&self, id: RunId) -> Option<Run> {
        self.history.lock().get(id).cloned()
    }

    /// Finds a run here or in the database.
    pub async fn locate(&self, id: RunId) -> Result<Option<Run>, Refusal> {
        if let Some(run) = self.find(id).filter(|run| !run.is_in_doubt()) {
            return Ok(Some(run));
        }
        let shared = Box::pin(self.look_up(Lookup::Id(id))).await?;
        Ok(shared.or_else(|| self.find(id)).filter(|run| !run.head.is_key_only))
    }

    /// Lists up to `limit` runs in this node's memory that pass the filter, newest first.
    pub async fn list(&self, filter: &Filter, limit: usize) -> Vec<Run> {
        let is_wanted = |run: &Run| filter.passes(run.id, &run.head, run.status());
        self.scan(|history, from, found| {
            read_page(history.newest_first(from), is_wanted, found, limit)
        })
        .await
    }

    /// Lists the wanted children of a run that are in memory.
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
        slots: &Slots<'_, H>,
        version: &H::Version,
    ) -> Result<Value, Box<Failure>> {
        let lost = || Failure::new(FailureKind::Crashed, "the journal has lost its input");
        self.read_value(slots, version, Slot::Input).await?.ok_or_else(lost)
    }

    /// Reads the value in a slot, if there is one. The value's bytes go into that version's part of
    /// the store. If the database is away, the failure is of the kind `Cancelled`.
    pub(crate) async fn read_value(
        &self,
        slots: &Slots<'_, H>,
        version: &H::Version,
        slot: Slot,
    ) -> Result<Option<Value>, Box<Failure>> {
        if !slots.may_have(&slot) {
            return Ok(None);
        }
        let read = async || {
            let _permit = self.load_permits.acquire().await;
            let Some(bytes) = slots.read(slot.clone()).await? else { return Ok(None) };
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
            if error.kind() == io::ErrorKind::NotConnected {
                return Err(unread(&error));
            }
            let is_final =
                matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound);
            let Some(delay) = delays.next().filter(|_| !is_final) else {
                tracing::error!("run {} cannot go on: {error}", slots.run);
                return Err(unread(&error));
            };
            sleep(delay).await;
        }
    }

    /// Takes large bytes that a slow client may make this home hold for long, and may move them to a
    /// file.
    pub async fn keep_bytes(&self, bytes: Bytes) -> Bytes {
        self.host.keep_bytes(bytes).await
    }

    /// Reads a slot whose bytes a slow client may make this home hold for long.
    pub(crate) async fn read_for_client(
        &self,
        run: RunId,
        slot: Slot,
    ) -> io::Result<Option<Bytes>> {
        // The journal maps large values itself.
        let is_on_heap = self.database().is_some();
        match self.slots(run, None).read(slot).await? {
            Some(bytes) if is_on_heap && bytes.len() as u64 > LARGE_BYTES => {
                Ok(Some(self.host.keep_bytes(bytes).await))
            }
            other => Ok(other),
        }
    }

    /// Returns the run's end, or None while the run is under way, as it is again if it has been
    /// redriven since it was looked up. Fails with `NotFound` if it has been forgotten since, and
    /// with `NotConnected` if the database is away.
    pub async fn end_of(&self, run: &Run) -> io::Result<Option<Arc<End>>> {
        match &run.state {
            State::Live(live) => return Ok(live.end.get().and_then(|end| end.clone().ok())),
            State::InMemory { end, .. } => return Ok(Some(end.clone())),
            State::Elsewhere(_) => return Ok(None),
            State::OnDisk => {}
        }
        let (key, now) = ((run.id, run.head.redrives), self.host.clock());
        let _permit = self.load_permits.acquire().await;
        if let Some((_, end, used_at)) =
            self.recent.lock().0.iter_mut().find(|recent| recent.0 == key)
        {
            *used_at = now;
            return Ok(Some(end.clone()));
        }
        let keep_if_away = |error: io::Error| match error.kind() {
            io::ErrorKind::NotConnected => error,
            _ => io::Error::other(error),
        };
        let away = |why: Refusal| io::Error::new(io::ErrorKind::NotConnected, why);
        let check_unmoved = self.watch_for_move();
        let read = self.read_for_client(run.id, Slot::End).await;
        if !matches!(read, Ok(Some(_))) {
            check_unmoved().map_err(away)?;
        }
        let Some(bytes) = read.map_err(keep_if_away)? else {
            return match self.locate(run.id).await.map_err(away)? {
                None => Err(io::ErrorKind::NotFound.into()),
                Some(now) if now.head.redrives != run.head.redrives => Ok(None),
                Some(_) => Err(io::Error::other("the journal has lost its result")),
            };
        };
        let length = bytes.len() as u64;
        let end = Arc::new(blocking_if_large(length, move || payload::read_end(bytes)).await?);
        // The run may have been redriven to another end since it was looked up.
        if run.head.ended.is_some_and(|known| known.at != end.ended.at) {
            return Ok(None);
        }
        if length > LARGE_BYTES {
            let recent = &mut self.recent.lock().0;
            recent.truncate(RECENT_ENDS - 1);
            recent.push_front((key, end.clone(), now));
        }
        Ok(Some(end))
    }
}

/// Words a failed read of a run's slots. It is of the kind `Cancelled` if the database is away.
pub(crate) fn unread(error: &io::Error) -> Box<Failure> {
    match error.kind() {
        io::ErrorKind::NotConnected => Failure::new(FailureKind::Cancelled, error.to_string()),
        _ => Failure::new(FailureKind::Crashed, format!("it cannot be recovered: {error}")),
    }
}
