//! The handle through which a home commits changes and reads slots.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use levada_proto::value::drop_elsewhere_if_large;
use levada_proto::{Blob, RunId};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::task::coop::consume_budget;

use crate::batch::Entry;
use crate::errors::copy_of;
use crate::files::{Files, Name};
use crate::index::{Location, Medium};
use crate::replay::{self, OpenError};
use crate::shared::{Options, Shared};
use crate::slot::{Change, Slot};
use crate::writer::{Commit, Writer};

/// The bytes of a file that are checked or written at a time, so that other tasks can run in
/// between.
const CHUNK_BYTES: usize = 1 << 20;
/// The most payload files that are written at once. Each may need a piece of a value in memory.
const PAYLOADS_AT_ONCE: usize = 4;

/// A handle for committing changes to runs' slots, and for reading them.
pub struct Journal<F> {
    shared: Arc<Shared<F>>,
    /// The writer's queue. It is unbounded, since each sender waits for its commit.
    commits: mpsc::UnboundedSender<Commit>,
    next_payload: AtomicU64,
    payload_permits: Semaphore,
}

impl<F: Files> Journal<F> {
    /// Replays the log and opens the journal. The caller must run the writer, or no commit ends.
    pub async fn open(files: F, options: Options) -> Result<(Opened<F>, Writer<F>), OpenError> {
        let mut found = replay::replay(&files, options.salvage).await?;
        let (index, heads) =
            (std::mem::take(&mut found.index).into(), std::mem::take(&mut found.heads));
        let shared =
            Arc::new(Shared { files, options, index, spare_error: watch::Sender::default() });
        let (commits, queue) = mpsc::unbounded_channel();
        let (next_payload, payload_permits) =
            (found.next_payload.into(), Semaphore::new(PAYLOADS_AT_ONCE));
        let journal = Self { shared: shared.clone(), commits, next_payload, payload_permits };
        let writer = Writer::new(shared, queue, &found);
        Ok((Opened { journal, heads: heads.into_iter().collect() }, writer))
    }

    /// Commits changes to a run's slots atomically, and returns once they are on disk. After an
    /// error they may yet show at the next start, unless a later commit succeeds.
    pub async fn commit(&self, run: RunId, changes: Vec<Change>) -> io::Result<()> {
        let entries = self.entries(run, changes).await?;
        self.send(entries, false).await
    }

    /// Commits changes that clear runs, in their order and in as few batches as it can. These may
    /// use the room that a full disk denies to other commits.
    pub async fn forget(&self, clears: Vec<(RunId, Vec<Change>)>) -> io::Result<()> {
        let mut outcomes = Vec::with_capacity(clears.len());
        for (run, changes) in clears {
            outcomes.push(self.send(self.entries(run, changes).await?, true));
        }
        let mut first_error = Ok(());
        for outcome in outcomes {
            first_error = first_error.and(outcome.await);
        }
        first_error
    }

    /// Returns once the files of all that has been cleared are gone.
    pub async fn remove_unused(&self) -> io::Result<()> {
        // The writer removes them before it takes another commit.
        self.send(Vec::new(), true).await
    }

    fn send(
        &self,
        entries: Vec<(Entry, Bytes)>,
        makes_room: bool,
    ) -> impl Future<Output = io::Result<()>> + use<F> {
        let (done, outcome) = oneshot::channel();
        _ = self.commits.send(Commit { entries, makes_room, done });
        async { outcome.await.map_err(io::Error::other)? }
    }

    async fn entries(&self, run: RunId, changes: Vec<Change>) -> io::Result<Vec<(Entry, Bytes)>> {
        let mut entries = Vec::with_capacity(changes.len());
        for change in changes {
            consume_budget().await;
            let entry = match change {
                Change::Clear(slot) => Ok((Entry::Clear { run, slot }, Bytes::new())),
                Change::ClearFrom(slot) => Ok((Entry::ClearFrom { run, slot }, Bytes::new())),
                Change::Put(slot, pieces) => self.put(run, slot, pieces).await,
                Change::Move { from, to } => Ok((Entry::Move { run, from, to }, Bytes::new())),
            };
            match entry {
                Ok(entry) => entries.push(entry),
                Err(error) => {
                    for number in entries.iter().filter_map(|(entry, _)| entry.payload_file()) {
                        _ = self.shared.files.remove(Name::Payload(number)).await;
                    }
                    return Err(error);
                }
            }
        }
        Ok(entries)
    }

    pub fn has(&self, run: RunId, slot: &Slot) -> bool {
        self.shared.index.read().get(&(run, slot.clone())).is_some()
    }

    pub async fn read(&self, run: RunId, slot: Slot) -> io::Result<Option<Bytes>> {
        let key = (run, slot);
        let locate = || self.shared.index.read().get(&key);
        while let Some(location) = locate() {
            match self.read_at(location).await {
                // The slot was moved or cleared meanwhile.
                Err(_) if locate() != Some(location) => {}
                read => return read.map(Some),
            }
        }
        Ok(None)
    }

    /// Returns the size of all of a run's slots.
    pub fn bytes_of(&self, run: RunId) -> u64 {
        self.shared.index.read().bytes_of(run)
    }

    /// Lists a run's slots from `first` on.
    pub async fn slots(&self, run: RunId, first: Slot) -> Vec<Slot> {
        self.slots_while(run, first, |_| true).await
    }

    /// Lists a run's slots from `first` on, up to the first that is not wanted. It yields between
    /// pages.
    pub async fn slots_while(
        &self,
        run: RunId,
        mut first: Slot,
        is_wanted: impl Fn(&Slot) -> bool,
    ) -> Vec<Slot> {
        let mut slots = Vec::new();
        loop {
            let (page, next) = self.shared.index.read().page(run, first);
            let next = next.filter(|next| page.iter().chain([next]).all(&is_wanted));
            slots.extend(page.into_iter().take_while(&is_wanted));
            let Some(next) = next else { return slots };
            first = next;
            tokio::task::yield_now().await;
        }
    }

    /// Returns the runs that have any slot.
    pub fn runs(&self) -> Vec<RunId> {
        self.shared.index.read().runs()
    }

    pub fn segment_bytes(&self) -> u64 {
        self.shared.options.segment_bytes.into()
    }

    /// Returns why the next segment cannot be set aside, if it cannot.
    pub fn spare_error(&self) -> Option<io::Error> {
        self.shared.spare_error.borrow().as_ref().map(copy_of)
    }

    pub async fn wait_for_spare_error(&self, is_there: bool) {
        _ = self
            .shared
            .spare_error
            .subscribe()
            .wait_for(|spare_error| spare_error.is_some() == is_there)
            .await;
    }

    /// Tests for room on the disk: writes a file of a quarter of a segment, and removes it.
    pub async fn try_room(&self) -> io::Result<()> {
        let name = Name::Payload(self.next_payload.fetch_add(1, Ordering::Relaxed));
        let made = self.shared.make_zeros(name, self.shared.options.segment_bytes / 4).await;
        made.and(self.shared.files.remove(name).await)
    }

    async fn put(&self, run: RunId, slot: Slot, pieces: Vec<Blob>) -> io::Result<(Entry, Bytes)> {
        let (files, length) = (&self.shared.files, pieces.iter().map(Blob::len).sum::<usize>());
        if length <= self.shared.options.inline_bytes() || slot == Slot::Head {
            let mut bytes = Vec::with_capacity(length);
            for piece in pieces {
                bytes.extend_from_slice(&files.contents(piece).await?);
            }
            let checksum = crc32fast::hash(&bytes);
            return Ok((
                Entry::Put { run, slot, length: length as u64, checksum, file: None },
                bytes.into(),
            ));
        }
        let number = self.next_payload.fetch_add(1, Ordering::Relaxed);
        let written = self.write_payload(Name::Payload(number), pieces).await;
        if written.is_err() {
            _ = files.remove(Name::Payload(number)).await;
        }
        let entry =
            Entry::Put { run, slot, length: length as u64, checksum: written?, file: Some(number) };
        Ok((entry, Bytes::new()))
    }

    /// Writes and syncs a payload file, and returns its checksum.
    async fn write_payload(&self, name: Name, pieces: Vec<Blob>) -> io::Result<u32> {
        let (files, _permit) = (&self.shared.files, self.payload_permits.acquire().await);
        let (file, mut offset) = (files.create(name).await?, 0);
        let (mut checksum, mut chunk) = (crc32fast::Hasher::new(), Vec::new());
        let mut flush = async |chunk: Vec<u8>| {
            checksum.update(&chunk);
            offset += chunk.len() as u64;
            files.write(&file, offset - chunk.len() as u64, chunk.into()).await
        };
        for piece in pieces {
            consume_budget().await;
            let mut bytes = files.contents(piece).await?;
            for part in bytes.chunks(CHUNK_BYTES) {
                chunk.extend_from_slice(part);
                if chunk.len() >= CHUNK_BYTES {
                    flush(std::mem::take(&mut chunk)).await?;
                }
            }
            drop_elsewhere_if_large(bytes.len() as u64, &mut bytes);
        }
        flush(chunk).await?;
        futures_util::future::try_join(files.sync(&file), files.sync_names()).await?;
        Ok(checksum.finalize())
    }

    async fn read_at(&self, Location { medium, length, checksum }: Location) -> io::Result<Bytes> {
        let (name, offset) = match medium {
            Medium::Inline { segment, offset } => (Name::Segment(segment), offset.into()),
            Medium::OwnFile { file, .. } => (Name::Payload(file), 0),
        };
        let bytes = self.shared.files.read(name, offset, length).await?;
        let mut found = crc32fast::Hasher::new();
        for (index, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
            if index > 0 {
                tokio::task::yield_now().await;
            }
            found.update(chunk);
        }
        if bytes.len() as u64 != length || found.finalize() != checksum {
            let damage = format!("the journal's file {name} is damaged at byte {offset}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, damage));
        }
        Ok(bytes)
    }
}

pub struct Opened<F> {
    pub journal: Journal<F>,
    /// The head of each run, in the order of the runs' ids.
    pub heads: Vec<(RunId, Bytes)>,
}
