//! The one task that writes the log: group commit, compaction, and a spare segment in reserve.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::RwLockWriteGuard;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::batch::{Batch, Entry, Position};
use crate::errors::{copy_of, lacks_room};
use crate::files::{Files, Name};
use crate::index::{Key, Medium};
use crate::replay::Found;
use crate::shared::Shared;

const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The first pause before a compaction that has failed is tried again without a commit.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// On a full disk, one part in this many of the last segment is kept for commits that make room.
const RESERVE_SHARE: u32 = 16;

pub(crate) struct Commit {
    pub makes_room: bool,
    pub entries: Vec<(Entry, Bytes)>,
    pub done: oneshot::Sender<io::Result<()>>,
}

pub struct Writer<F> {
    shared: Arc<Shared<F>>,
    queue: mpsc::UnboundedReceiver<Commit>,
    /// The end of the last batch that is surely on disk.
    end: Position,
    /// The oldest segment that is needed.
    oldest: u32,
    /// The oldest segment that is on disk.
    first: u32,
    /// The last segment that may be damaged. All up to it must be compacted.
    damaged: u32,
    moving: Option<Moving>,
    /// Payload files to remove once another batch is on disk.
    unused: Vec<u64>,
}

/// The oldest segment, and the slots that are yet to be copied out of it.
struct Moving {
    bytes: Bytes,
    keys: Vec<Key>,
}

struct Segment<F: Files> {
    file: F::File,
    place: Position,
    before: Position,
}

impl<F: Files> Writer<F> {
    pub(crate) fn new(
        shared: Arc<Shared<F>>,
        queue: mpsc::UnboundedReceiver<Commit>,
        found: &Found,
    ) -> Self {
        let &Found { first, end, .. } = found;
        let damaged = if found.damage.is_empty() { 0 } else { end.segment };
        Self { shared, queue, end, oldest: first, first, damaged, moving: None, unused: Vec::new() }
    }

    /// Writes commits until the journal is dropped.
    pub async fn run(self) {
        let (spares, taken) = mpsc::channel(1);
        tokio::select! {
            biased;
            () = make_spares(self.shared.clone(), self.end.segment + 1, spares) => {}
            () = self.write_all(taken) => {}
        }
    }

    async fn write_all(mut self, mut spares: mpsc::Receiver<(u32, F::File)>) {
        let (mut open, mut is_failing, mut pause) = (None, false, FIRST_PAUSE);
        let half = self.shared.options.segment_bytes as usize / 2;
        loop {
            let mut batch = Batch::new();
            let should_compact = self.should_compact();
            let mut next = if should_compact && !is_failing {
                self.queue.try_recv().ok()
            } else if should_compact || self.first < self.oldest {
                // Each failed write uses up a segment, so the pauses have no upper bound.
                match timeout(pause, self.queue.recv()).await {
                    Ok(None) => return,
                    Ok(commit) => commit,
                    Err(_) => {
                        pause *= 2;
                        _ = self.remove_segments().await;
                        None
                    }
                }
            } else {
                pause = FIRST_PAUSE;
                let Some(commit) = self.queue.recv().await else { return };
                Some(commit)
            };
            let oldest = self.compact(&mut batch).await.unwrap_or_else(|error| {
                tracing::error!("cannot compact the journal: {error}");
                self.oldest
            });
            if next.is_none()
                && batch.entries.is_empty()
                && oldest == self.oldest
                && self.moving.is_none()
            {
                is_failing = true;
                continue;
            }
            let (mut waiting, mut files) = (Vec::new(), Vec::new());
            while let Some(Commit { entries, makes_room, done }) = next {
                let own_files = entries.iter().filter_map(|(entry, _)| entry.payload_file());
                let bytes = entries.iter().map(|(_, payload)| payload.len()).sum::<usize>();
                match self.shortage(batch.length() + bytes).filter(|_| !makes_room) {
                    Some(error) => {
                        // No batch has named these files, so they can go at once.
                        for number in Vec::from_iter(own_files) {
                            _ = self.shared.files.remove(Name::Payload(number)).await;
                        }
                        _ = done.send(Err(error));
                    }
                    None => {
                        files.extend(own_files);
                        entries
                            .into_iter()
                            .for_each(|(entry, payload)| batch.push(entry, &payload));
                        waiting.push(done);
                    }
                }
                next = if batch.length() < half { self.queue.try_recv().ok() } else { None };
            }
            if waiting.is_empty() && batch.entries.is_empty() && oldest == self.oldest {
                continue;
            }
            let written = self.write(batch, oldest, &mut open, &mut spares).await;
            for done in waiting {
                _ = done.send(written.as_ref().map_err(copy_of).copied());
            }
            is_failing = written.is_err();
            if is_failing {
                // The batch may be on disk all the same, until a later one says where the log
                // stood.
                self.unused.extend(files);
                self.moving = None;
            } else if let Err(error) = self.remove_unused().await {
                tracing::error!("cannot free the journal's old files: {error}");
            }
        }
    }

    async fn write(
        &mut self,
        mut batch: Batch,
        oldest: u32,
        open: &mut Option<Segment<F>>,
        spares: &mut mpsc::Receiver<(u32, F::File)>,
    ) -> io::Result<()> {
        let Shared { files, options, spare_error, .. } = &*self.shared;
        let length = batch.length() as u32;
        // After an error nothing is known of a segment's tail, so it is not put back.
        let mut segment = match open.take() {
            Some(segment) if segment.place.offset + length <= options.segment_bytes => segment,
            full => {
                let mut spare_error = spare_error.subscribe();
                let (segment, file) = tokio::select! {
                    biased;
                    Some(spare) = spares.recv() => spare,
                    Ok(why) = spare_error.wait_for(Option::is_some) => {
                        *open = full;
                        return Err(copy_of(why.as_ref().expect("it was waited for")));
                    }
                };
                Segment { file, place: Position { segment, offset: 0 }, before: self.end }
            }
        };
        let place = segment.place;
        let bytes = batch.finish(place, oldest, segment.before);
        files.write_and_sync(&segment.file, place.offset.into(), bytes).await?;

        let mut index = self.shared.index.write();
        for (entry, offset) in batch.entries {
            // Compaction knows the slots that it has yet to copy by their names.
            self.moving.take_if(|_| matches!(entry, Entry::Move { .. }));
            let mut rest = Some(entry);
            while let Some(entry) = rest {
                rest = index.apply(entry, place.segment, place.offset + offset, &mut self.unused);
                // A reader must not wait for the whole batch. It may see part of a commit that is
                // on disk.
                RwLockWriteGuard::bump(&mut index);
            }
        }
        segment.place.offset += length;
        (self.end, self.oldest, *open) = (segment.place, oldest, Some(segment));
        Ok(())
    }

    /// Returns an error if the disk is full and a batch of this length would take the room reserved
    /// for commits that make room.
    fn shortage(&self, length: usize) -> Option<io::Error> {
        let segment_bytes = self.shared.options.segment_bytes;
        let room = (segment_bytes - segment_bytes / RESERVE_SHARE).saturating_sub(self.end.offset);
        let spare_error = self.shared.spare_error.borrow();
        spare_error
            .as_ref()
            .filter(|error| lacks_room(error) && length > room as usize)
            .map(copy_of)
    }

    /// True if the oldest segment should be compacted now. Copying is put off until half of the log
    /// is dead, by when retention has emptied most segments. On a full disk it begins when a
    /// segment's worth is dead, if there is room for the copies.
    fn should_compact(&self) -> bool {
        let index = self.shared.index.read();
        let older = u64::from(self.end.segment.saturating_sub(self.oldest));
        let segment_bytes = u64::from(self.shared.options.segment_bytes);
        let is_worth_copying = if self.shared.spare_error.borrow().is_none() {
            self.moving.is_some() || older.saturating_sub(2) * segment_bytes > 2 * index.live_bytes
        } else {
            let room = segment_bytes.saturating_sub(self.end.offset.into());
            let live_before = index.live_bytes - index.live_in(self.end.segment);
            older * segment_bytes >= live_before + segment_bytes
                && index.live_in(self.oldest) < room
        };
        self.oldest <= self.damaged
            || older > 0 && (!index.is_needed(self.oldest) || is_worth_copying)
    }

    /// Adds some of the oldest segment's slots to the batch. Returns the oldest segment that is
    /// needed once the batch is written.
    async fn compact(&mut self, batch: &mut Batch) -> io::Result<u32> {
        if !self.should_compact() {
            return Ok(self.oldest);
        }
        if !self.shared.index.read().is_needed(self.oldest) {
            self.moving = None;
            return Ok(self.oldest + 1);
        }
        let mut moving = match self.moving.take() {
            Some(moving) => moving,
            None => {
                let bytes =
                    self.shared.files.read(Name::Segment(self.oldest), 0, u32::MAX.into()).await?;
                Moving { bytes, keys: self.shared.index.read().keys_in(self.oldest) }
            }
        };
        let index = self.shared.index.read();
        while batch.length() < 2 * self.shared.options.inline_bytes() {
            let Some(key) = moving.keys.pop() else { return Ok(self.oldest + 1) };
            let Some(location) = index.get(&key) else { continue };
            let payload = match location.medium {
                Medium::Inline { segment, offset } if segment == self.oldest => {
                    let payload = moving
                        .bytes
                        .get(offset as usize..)
                        .and_then(|rest| rest.get(..location.length as usize));
                    payload.ok_or_else(|| {
                        io::Error::other(format!("{} was cut short", Name::Segment(segment)))
                    })?
                }
                Medium::OwnFile { segment, .. } if segment == self.oldest => &[],
                _ => continue,
            };
            // Keep the original checksum, so that damage is not made to look sound.
            let ((run, slot), file) = (key, location.file());
            batch.push(
                Entry::Put {
                    run,
                    slot,
                    length: location.length,
                    checksum: location.checksum,
                    file,
                },
                payload,
            );
        }
        self.moving = Some(moving);
        Ok(self.oldest)
    }

    async fn remove_unused(&mut self) -> io::Result<()> {
        self.remove_segments().await?;
        while let Some(&number) = self.unused.last() {
            self.shared.files.remove(Name::Payload(number)).await?;
            self.unused.pop();
        }
        Ok(())
    }

    /// Removes the segments that are not needed, oldest first, since a segment may clear what an
    /// earlier one holds.
    async fn remove_segments(&mut self) -> io::Result<()> {
        let files = &self.shared.files;
        while self.first < self.oldest {
            files.remove(Name::Segment(self.first)).await?;
            files.sync_names().await?;
            self.first += 1;
        }
        Ok(())
    }
}

/// Keeps a spare segment ready for the writer. A segment is filled with zeros beforehand: its room
/// is then certain, and a sync has no metadata to write.
async fn make_spares<F: Files>(
    shared: Arc<Shared<F>>,
    first: u32,
    spares: mpsc::Sender<(u32, F::File)>,
) {
    let Shared { files, spare_error, .. } = &*shared;
    let make = async |name| {
        let file = shared.make_zeros(name, shared.options.segment_bytes).await?;
        files.sync_names().await.map(|()| file)
    };
    let mut number = first;
    while let Ok(slot) = spares.reserve().await {
        match make(Name::Segment(number)).await {
            Ok(file) => {
                slot.send((number, file));
                number += 1;
                spare_error.send_if_modified(|spare_error| spare_error.take().is_some());
            }
            Err(error) => {
                _ = files.remove(Name::Segment(number)).await;
                spare_error.send_replace(Some(error));
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }
}
