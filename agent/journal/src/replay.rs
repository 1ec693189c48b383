//! Reads the log at a start.
//!
//! A batch is written only after the one before is on disk. So only the last can be torn, and a bad
//! batch with anything after it is damage.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bytes::Bytes;
use levada_proto::RunId;

use crate::batch::{Entry, FORMAT, HEADER_BYTES, Header, Position};
use crate::files::{Files, Name};
use crate::index::Index;
use crate::slot::Slot;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a newer Levada wrote {0}")]
    Newer(Name),
    /// The journal is damaged. Each string is a sentence about one piece of damage.
    #[error("{}", .0.join(", and "))]
    Damaged(Vec<String>),
}

/// What a replay has found in the log.
#[derive(Default)]
pub struct Found {
    pub index: Index,
    pub heads: BTreeMap<RunId, Bytes>,
    /// The first segment that is on disk, or will be.
    pub first: u32,
    /// The end of the last whole batch.
    pub end: Position,
    pub next_payload: u64,
    pub damage: Vec<String>,
    /// The oldest segment that is needed, according to the last whole batch.
    oldest: u32,
}

pub async fn replay(files: &impl Files, salvage: bool) -> Result<Found, OpenError> {
    let (mut segments, mut payloads) = (BTreeSet::new(), BTreeSet::new());
    for name in files.list().await? {
        match name {
            Name::Segment(number) => segments.insert(number),
            Name::Payload(number) => payloads.insert(number),
        };
    }
    let mut found = Found::default();
    for (number, length) in chain(files, &segments).await?.into_iter().rev() {
        let name = Name::Segment(number);
        found.read(files.read(name, 0, u32::MAX.into()).await?, number, length)?;
    }
    found.first =
        segments.first().copied().filter(|first| *first <= found.end.segment).unwrap_or(1);
    let mut awaited = found.first.min(found.oldest.max(1));
    for &number in &segments {
        found
            .damage
            .extend((number > awaited).then(|| format!("{} is missing", Name::Segment(awaited))));
        awaited = number.saturating_add(1);
    }
    let needed: BTreeSet<u64> = found.index.files().collect();
    for file in needed.difference(&payloads) {
        tracing::error!(
            "the journal's file {} is missing, so a run has lost a value",
            Name::Payload(*file)
        );
    }
    // Compaction copies a payload as it finds it, into a batch that is sound.
    let is_damaged = |run: &RunId, head: &mut Bytes| {
        found
            .index
            .get(&(*run, Slot::Head))
            .is_none_or(|kept| kept.checksum != crc32fast::hash(head))
    };
    let damaged = found.heads.extract_if(.., is_damaged);
    found.damage.extend(damaged.map(|(run, _)| format!("the record of run {run} is damaged")));
    if !found.damage.is_empty() && !salvage {
        return Err(OpenError::Damaged(found.damage));
    }
    found
        .damage
        .iter()
        .for_each(|damage| tracing::error!("going on without part of the journal: {damage}"));

    // What was read may be in the page cache alone, and will now be acknowledged.
    if found.end.segment > 0 {
        files.seal(Name::Segment(found.end.segment), found.end.offset.into()).await?;
    }
    for &spare in segments.iter().rev().take_while(|number| **number > found.end.segment) {
        files.remove(Name::Segment(spare)).await?;
        files.sync_names().await?;
    }
    for &unused in payloads.difference(&needed) {
        files.remove(Name::Payload(unused)).await?;
    }
    found.next_payload = payloads.last().max(needed.last()).map_or(0, |last| last.wrapping_add(1));
    Ok(found)
}

/// Returns the segments that count, newest first, each with its length if a later one gives it. A
/// segment is passed over if no write to it was acknowledged.
async fn chain(
    files: &impl Files,
    segments: &BTreeSet<u32>,
) -> io::Result<Vec<(u32, Option<u32>)>> {
    let (mut chain, mut before) = (Vec::new(), None::<Position>);
    for &segment in segments.iter().rev() {
        if before.is_some_and(|before| before.segment < segment) {
            continue;
        }
        let (name, start) = (Name::Segment(segment), Position { segment, offset: 0 });
        let first = Header::at(&files.read(name, 0, HEADER_BYTES as u64).await?, start);
        let header = match first.filter(|_| !chain.is_empty()) {
            Some(header) => Some(header),
            None => {
                let bytes = files.read(name, 0, u32::MAX.into()).await?;
                let later =
                    Header::find(&bytes, Position { offset: 1, ..start }).map(|(_, header)| header);
                let counts = |first: &Header| {
                    first.format > FORMAT || first.entries(&bytes, start).is_some()
                };
                first.filter(counts).or(later)
            }
        };
        if header.is_some() || !chain.is_empty() {
            let length =
                before.filter(|before| before.segment == segment).map(|before| before.offset);
            chain.push((segment, length));
            before = header.map(|header| header.before);
        }
    }
    Ok(chain)
}

impl Found {
    fn read(
        &mut self,
        mut bytes: Bytes,
        segment: u32,
        length: Option<u32>,
    ) -> Result<(), OpenError> {
        let (name, mut place) = (Name::Segment(segment), Position { segment, offset: 0 });
        bytes.truncate(length.unwrap_or(u32::MAX) as usize);
        while Some(place.offset) != length {
            let header = Header::at(&bytes, place);
            if header.is_some_and(|header| header.format > FORMAT) {
                return Err(OpenError::Newer(name));
            }
            if let Some(header) = header
                && let Some(entries) = header.entries(&bytes, place)
            {
                entries.into_iter().for_each(|(entry, offset, payload)| {
                    self.apply(entry, segment, offset, &payload)
                });
                place.offset += HEADER_BYTES as u32 + header.length;
                (self.end, self.oldest) = (place, header.oldest);
                continue;
            }
            let later = Header::find(&bytes, Position { offset: place.offset + 1, ..place });
            if later.is_some() || length.is_some() {
                self.damage.push(format!("{name} is damaged at byte {}", place.offset));
            } else if bytes[place.offset as usize..].iter().any(|byte| *byte != 0) {
                tracing::warn!(
                    "the journal's last write was cut short, at byte {} of {name}, and is dropped",
                    place.offset
                );
            }
            let Some((next, _)) = later else { break };
            place = next;
        }
        Ok(())
    }

    fn apply(&mut self, entry: Entry, segment: u32, offset: u32, payload: &[u8]) {
        match &entry {
            Entry::Put { run, slot: Slot::Head, .. } => {
                _ = self.heads.insert(*run, Bytes::copy_from_slice(payload))
            }
            Entry::Clear { run, slot: Slot::Head } | Entry::ClearFrom { run, slot: Slot::Head } => {
                self.heads.remove(run);
            }
            _ => {}
        }
        let mut rest = Some(entry);
        while let Some(entry) = rest {
            rest = self.index.apply(entry, segment, offset, &mut Vec::new());
        }
    }
}
