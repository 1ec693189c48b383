//! Where the bytes of each slot lie, and how much of each segment is still needed.

use std::collections::BTreeMap;

use levada_proto::RunId;

use crate::Slot;
use crate::batch::Entry;

/// About what an entry takes besides its payload.
const ENTRY_BYTES: u64 = 32;

pub type Key = (RunId, Slot);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub lies: Lies,
    pub length: u64,
    pub checksum: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lies {
    Inline {
        segment: u32,
        offset: u32,
    },
    /// `segment` has its entry.
    Apart {
        segment: u32,
        file: u64,
    },
}

impl Location {
    /// Its segment, and its share of that.
    fn footprint(self) -> (u32, u64) {
        match self.lies {
            Lies::Inline { segment, .. } => (segment, ENTRY_BYTES + self.length),
            Lies::Apart { segment, .. } => (segment, ENTRY_BYTES),
        }
    }

    pub fn file(self) -> Option<u64> {
        if let Lies::Apart { file, .. } = self.lies { Some(file) } else { None }
    }
}

#[derive(Default)]
pub struct Index {
    slots: BTreeMap<Key, Location>,
    /// By segment.
    live: BTreeMap<u32, u64>,
    pub live_bytes: u64,
}

impl Index {
    pub fn get(&self, key: &Key) -> Option<Location> {
        self.slots.get(key).copied()
    }

    /// `offset` is its payload's. Adds the payload files that are no longer needed to `unused`.
    pub fn apply(&mut self, entry: Entry, segment: u32, offset: u32, unused: &mut Vec<u64>) {
        let kept = entry.payload_file();
        let gone: Vec<Location> = match entry {
            Entry::Put { run, slot, length, checksum, file } => {
                let lies = file
                    .map_or(Lies::Inline { segment, offset }, |file| Lies::Apart { segment, file });
                let location = Location { lies, length, checksum };
                *self.live.entry(segment).or_default() += location.footprint().1;
                self.live_bytes += location.footprint().1;
                self.slots.insert((run, slot), location).into_iter().collect()
            }
            Entry::Clear { run, slot } => self.slots.remove(&(run, slot)).into_iter().collect(),
            Entry::Move { run, from, to } => {
                let moved = self.slots.remove(&(run, from));
                moved
                    .and_then(|location| self.slots.insert((run, to), location))
                    .into_iter()
                    .collect()
            }
            Entry::ClearFrom { run, slot } => {
                let keys: Vec<Key> = self.from(run, slot).map(|(key, _)| key.clone()).collect();
                keys.iter().filter_map(|key| self.slots.remove(key)).collect()
            }
        };
        for location in gone {
            let (segment, bytes) = location.footprint();
            self.live_bytes -= bytes;
            if *self.live.entry(segment).and_modify(|live| *live -= bytes).or_default() == 0 {
                self.live.remove(&segment);
            }
            unused.extend(location.file().filter(|file| Some(*file) != kept));
        }
    }

    pub fn is_needed(&self, segment: u32) -> bool {
        self.live.contains_key(&segment)
    }

    pub fn live_in(&self, segment: u32) -> u64 {
        self.live.get(&segment).copied().unwrap_or(0)
    }

    pub fn keys_in(&self, segment: u32) -> Vec<Key> {
        let inside = self.slots.iter().filter(|(_, location)| location.footprint().0 == segment);
        inside.map(|(key, _)| key.clone()).collect()
    }

    pub fn files(&self) -> impl Iterator<Item = u64> {
        self.slots.values().filter_map(|location| location.file())
    }

    pub fn bytes_of(&self, run: RunId) -> u64 {
        self.from(run, Slot::Head).map(|(_, location)| ENTRY_BYTES + location.length).sum()
    }

    pub fn runs(&self) -> Vec<RunId> {
        let mut runs: Vec<RunId> = self.slots.keys().map(|(run, _)| *run).collect();
        runs.dedup();
        runs
    }

    pub fn from(&self, run: RunId, slot: Slot) -> impl Iterator<Item = (&Key, &Location)> {
        self.slots.range((run, slot)..).take_while(move |(key, _)| key.0 == run)
    }
}
