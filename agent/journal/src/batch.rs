//! The format of a segment: batches, one after another, and then zeros.
//!
//! A batch is a header and entries, each in postcard and followed by its payload. The header is
//! `LVJ`, the format's number, and six little-endian `u32`: the entries' length, their CRC-32, the
//! oldest segment that is needed, the segment and length at which the log stood before this
//! segment, and a CRC-32 of all that and of the batch's own place. Every format keeps that header.

use bytes::{Buf, BufMut, Bytes};
use levada_proto::RunId;
use serde::{Deserialize, Serialize};

use crate::slot::Slot;

const MAGIC: &[u8; 3] = b"LVJ";
pub const FORMAT: u8 = 1;
pub const HEADER_BYTES: usize = 28;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub segment: u32,
    pub offset: u32,
}

/// One change to a run's slots, as the log holds it. Variants are stored by number, so add new ones
/// at the end.
#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    /// Sets a slot's bytes. The payload follows the entry, unless it has a file of its own.
    Put {
        run: RunId,
        slot: Slot,
        length: u64,
        checksum: u32,
        file: Option<u64>,
    },
    Clear {
        run: RunId,
        slot: Slot,
    },
    ClearFrom {
        run: RunId,
        slot: Slot,
    },
    /// Renames a slot. The bytes stay where they lie. If their segment is gone, compaction has put
    /// them again, later in the log.
    Move {
        run: RunId,
        from: Slot,
        to: Slot,
    },
}

impl Entry {
    pub fn run(&self) -> RunId {
        let (Self::Put { run, .. }
        | Self::Clear { run, .. }
        | Self::ClearFrom { run, .. }
        | Self::Move { run, .. }) = self;
        *run
    }

    pub fn payload_file(&self) -> Option<u64> {
        if let Self::Put { file, .. } = self { *file } else { None }
    }
}

#[derive(Clone, Copy)]
pub struct Header {
    pub format: u8,
    pub length: u32,
    checksum: u32,
    pub oldest: u32,
    pub before: Position,
}

impl Header {
    /// Parses the header at `place`. Returns None unless a header was written at this very place.
    pub fn at(segment: &[u8], place: Position) -> Option<Self> {
        let header = segment.get(place.offset as usize..)?.get(..HEADER_BYTES)?;
        let (covered, mut seal) = header.split_at(HEADER_BYTES - 4);
        let mut fields = covered.strip_prefix(MAGIC)?;
        (seal.get_u32_le() == seal_of(covered, place)).then(|| Self {
            format: fields.get_u8(),
            length: fields.get_u32_le(),
            checksum: fields.get_u32_le(),
            oldest: fields.get_u32_le(),
            before: Position { segment: fields.get_u32_le(), offset: fields.get_u32_le() },
        })
    }

    /// Finds the first header at or after `from`.
    pub fn find(segment: &[u8], from: Position) -> Option<(Position, Self)> {
        memchr::memmem::find_iter(segment.get(from.offset as usize..)?, MAGIC).find_map(|skipped| {
            let place = Position { offset: from.offset + skipped as u32, ..from };
            Some((place, Self::at(segment, place)?))
        })
    }

    /// Returns the batch's entries, each with its payload's offset and bytes, or None if they are
    /// not whole.
    pub fn entries(&self, segment: &Bytes, place: Position) -> Option<Vec<(Entry, u32, Bytes)>> {
        let start = place.offset as usize + HEADER_BYTES;
        let mut rest = segment.get(start..)?.get(..self.length as usize)?;
        let (end, mut entries) = (start + rest.len(), Vec::new());
        if crc32fast::hash(rest) != self.checksum {
            return None;
        }
        while !rest.is_empty() {
            let (entry, after) = postcard::take_from_bytes(rest).ok()?;
            let length = if let Entry::Put { length, file: None, .. } = entry { length } else { 0 };
            let (payload, later) = after.split_at_checked(usize::try_from(length).ok()?)?;
            entries.push((entry, (end - after.len()) as u32, segment.slice_ref(payload)));
            rest = later;
        }
        Some(entries)
    }
}

fn seal_of(covered: &[u8], place: Position) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    [covered, &place.segment.to_le_bytes(), &place.offset.to_le_bytes()]
        .iter()
        .for_each(|bytes| checksum.update(bytes));
    checksum.finalize()
}

pub struct Batch {
    bytes: Vec<u8>,
    /// The entries, each with its payload's offset in the batch.
    pub entries: Vec<(Entry, u32)>,
}

impl Batch {
    pub fn new() -> Self {
        Self { bytes: vec![0; HEADER_BYTES], entries: Vec::new() }
    }

    pub fn length(&self) -> usize {
        self.bytes.len()
    }

    pub fn push(&mut self, entry: Entry, payload: &[u8]) {
        postcard::to_io(&entry, &mut self.bytes).expect("a vector takes all that is written");
        self.entries.push((entry, self.bytes.len() as u32));
        self.bytes.extend_from_slice(payload);
    }

    pub fn finish(&mut self, place: Position, oldest: u32, before: Position) -> Bytes {
        let mut bytes = std::mem::take(&mut self.bytes);
        let (header, body) = bytes.split_at_mut(HEADER_BYTES);
        let mut fields = &mut header[..];
        fields.put_slice(MAGIC);
        fields.put_u8(FORMAT);
        for field in
            [body.len() as u32, crc32fast::hash(body), oldest, before.segment, before.offset]
        {
            fields.put_u32_le(field);
        }
        let (covered, seal) = header.split_at_mut(HEADER_BYTES - 4);
        seal.copy_from_slice(&seal_of(covered, place).to_le_bytes());
        bytes.into()
    }
}
