//! Reads a run's slots, from the journal or from the database.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use levada_journal::{Journal, Slot};
use levada_proto::RunId;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::host::Host;
use crate::shared::RETRY_DELAY;
use crate::shared::database::Database;

/// How many slots are listed in one request.
const LISTED_AT_ONCE: usize = 4096;

pub(crate) struct Slots<'a, H: Host> {
    pub run: RunId,
    pub source: Source<'a, H>,
}

pub(crate) enum Source<'a, H: Host> {
    Journal(&'a Journal<H::Files>),
    /// With the departure of a run that is under way here, reads wait for the database until that
    /// is set. Otherwise they fail with `NotConnected` while it is away.
    Database(&'a H::Database, Option<&'a SetOnce<()>>),
}

impl<H: Host> Slots<'_, H> {
    /// Returns false if the slot is known to be empty without a read.
    pub fn may_have(&self, slot: &Slot) -> bool {
        match self.source {
            Source::Journal(journal) => journal.has(self.run, slot),
            Source::Database(..) => true,
        }
    }

    pub async fn read(&self, slot: Slot) -> io::Result<Option<Bytes>> {
        match self.source {
            Source::Journal(journal) => journal.read(self.run, slot).await,
            Source::Database(database, departure) => {
                Box::pin(patiently(departure, || database.read(self.run, &slot))).await
            }
        }
    }

    /// Lists the slots from `first` on, up to the first that is not wanted.
    pub async fn list(
        &self,
        mut first: Slot,
        is_wanted: fn(&Slot) -> bool,
    ) -> io::Result<Vec<Slot>> {
        let (database, departure) = match self.source {
            Source::Journal(journal) => {
                return Ok(journal.slots_while(self.run, first, is_wanted).await);
            }
            Source::Database(database, departure) => (database, departure),
        };
        let mut slots = Vec::new();
        loop {
            let list = || database.slots(self.run, &first, LISTED_AT_ONCE + 1);
            let mut page = Box::pin(patiently(departure, list)).await?;
            let next = if page.len() > LISTED_AT_ONCE { page.pop() } else { None };
            let next = next.filter(|next| page.iter().chain([next]).all(is_wanted));
            slots.extend(page.into_iter().take_while(is_wanted));
            let Some(next) = next else { return Ok(slots) };
            first = next;
        }
    }
}

/// Asks the database again while it is away, until the run's `departure`.
pub(crate) async fn patiently<T, F: Future<Output = io::Result<T>>>(
    departure: Option<&SetOnce<()>>,
    ask: impl Fn() -> F,
) -> io::Result<T> {
    loop {
        match (ask().await, departure) {
            (Err(error), Some(departure)) if error.kind() == ErrorKind::NotConnected => {
                if timeout(RETRY_DELAY, departure.wait()).await.is_ok() {
                    return Err(error);
                }
            }
            (outcome, _) => return outcome,
        }
    }
}
