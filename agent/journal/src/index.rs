//! Where the bytes of each slot lie, and how much of each segment is still needed.

use std::collections::BTreeMap;

use levada_proto::RunId;

use crate::batch::Entry;
use crate::slot::Slot;

/// About what an entry takes besides its payload.
const ENTRY_BYTES: u64 = 32;
/// The most slots that are cleared or listed while the index is locked once.
pub const PAGE: usize = 512;

pub type Key = (RunId, Slot);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub medium: Medium,
    pub length: u64,
    pub checksum: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Inline {
        segment: u32,
        offset: u32,
    },
    /// The payload has a file of its own, and `segment` holds its entry.
    OwnFile {
        segment: u32,
        file: u64,
    },
}

impl Location {
    /// Returns the bytes that the slot counts for in its run's size.
    fn bytes(self) -> u64 {
        ENTRY_BYTES + self.length
    }

    /// Returns the slot's segment, and the bytes that the slot takes there.
    fn footprint(self) -> (u32, u64) {
        match self.medium {
            Medium::Inline { segment, .. } => (segment, ENTRY_BYTES + self.length),
            Medium::OwnFile { segment, .. } => (segment, ENTRY_BYTES),
        }
    }

    pub fn file(self) -> Option<u64> {
        if let Medium::OwnFile { file, .. } = self.medium { Some(file) } else { None }
    }
}

#[derive(Default)]
pub struct Index {
    slots: BTreeMap<Key, Location>,
    /// The bytes that are still needed in each segment.
    live: BTreeMap<u32, u64>,
    pub live_bytes: u64,
    /// The size of all the slots of each run that has any.
    run_bytes: BTreeMap<RunId, u64>,
}

impl Index {
    pub fn get(&self, key: &Key) -> Option<Location> {
        self.slots.get(key).copied()
    }

    /// Applies an entry whose payload lies at `offset`, and adds the payload files that are no
    /// longer needed to `unused`. If the entry clears more than a [`PAGE`], returns one that clears
    /// the rest.
    #[must_use]
    pub fn apply(
        &mut self,
        entry: Entry,
        segment: u32,
        offset: u32,
        unused: &mut Vec<u64>,
    ) -> Option<Entry> {
        let (run, kept, mut rest) = (entry.run(), entry.payload_file(), None);
        let gone: Vec<Location> = match entry {
            Entry::Put { run, slot, length, checksum, file } => {
                let medium = file.map_or(Medium::Inline { segment, offset }, |file| {
                    Medium::OwnFile { segment, file }
                });
                let location = Location { medium, length, checksum };
                *self.live.entry(segment).or_default() += location.footprint().1;
                self.live_bytes += location.footprint().1;
                *self.run_bytes.entry(run).or_default() += location.bytes();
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
                let keys;
                (keys, rest) = self.page(run, slot);
                keys.into_iter().filter_map(|slot| self.slots.remove(&(run, slot))).collect()
            }
        };
        for location in gone {
            let (segment, bytes) = location.footprint();
            self.live_bytes -= bytes;
            subtract(&mut self.live, segment, bytes);
            subtract(&mut self.run_bytes, run, location.bytes());
            unused.extend(location.file().filter(|file| Some(*file) != kept));
        }
        rest.map(|slot| Entry::ClearFrom { run, slot })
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
        self.run_bytes.get(&run).copied().unwrap_or(0)
    }

    pub fn runs(&self) -> Vec<RunId> {
        self.run_bytes.keys().copied().collect()
    }

    /// Returns a [`PAGE`] of a run's slots from `first` on, and the slot that follows them.
    pub fn page(&self, run: RunId, first: Slot) -> (Vec<Slot>, Option<Slot>) {
        let keys = self.slots.range((run, first)..).take_while(|(key, _)| key.0 == run);
        let mut slots = keys.map(|((_, slot), _)| slot.clone());
        (slots.by_ref().take(PAGE).collect(), slots.next())
    }
}

/// Lowers a sum, and removes it at zero.
fn subtract<K: Ord + Copy>(sums: &mut BTreeMap<K, u64>, key: K, bytes: u64) {
    if *sums.entry(key).and_modify(|sum| *sum -= bytes).or_default() == 0 {
        sums.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use levada_proto::NodeId;

    use super::*;

    fn id(serial: u64) -> RunId {
        RunId { home: NodeId(0), boot: 0, serial, nonce: 0 }
    }

    fn put(serial: u64, slot: Slot, length: u64) -> Entry {
        Entry::Put { run: id(serial), slot, length, checksum: 0, file: None }
    }

    /// Applies an entry whole, and returns how many pages that took.
    fn apply(index: &mut Index, entry: Entry) -> usize {
        let (mut rest, mut pages) = (Some(entry), 0);
        while let Some(entry) = rest {
            (rest, pages) = (index.apply(entry, 1, 0, &mut Vec::new()), pages + 1);
        }
        pages
    }

    #[test]
    fn the_size_of_a_run_follows_each_kind_of_change() {
        let mut index = Index::default();
        let changes = [
            (put(1, Slot::Head, 10), 10 + ENTRY_BYTES),
            (put(2, Slot::Head, 7), 10 + ENTRY_BYTES),
            (put(1, Slot::Head, 20), 20 + ENTRY_BYTES),
            (put(1, Slot::Input, 5), 25 + 2 * ENTRY_BYTES),
            (Entry::Move { run: id(1), from: Slot::Input, to: Slot::End }, 25 + 2 * ENTRY_BYTES),
            (Entry::Move { run: id(1), from: Slot::End, to: Slot::Head }, 5 + ENTRY_BYTES),
            (Entry::Clear { run: id(1), slot: Slot::Head }, 0),
        ];
        for (entry, bytes) in changes {
            apply(&mut index, entry);
            assert_eq!(index.bytes_of(id(1)), bytes);
        }
        assert_eq!(index.runs(), [id(2)]);
    }

    #[test]
    fn many_slots_are_cleared_a_page_at_a_time() {
        let mut index = Index::default();
        let signals = (0..=2 * PAGE as u64).map(|number| put(1, Slot::Signal(number), 1));
        for entry in signals.chain([put(1, Slot::Head, 1), put(2, Slot::Input, 1)]) {
            apply(&mut index, entry);
        }
        assert_eq!(apply(&mut index, Entry::ClearFrom { run: id(1), slot: Slot::Input }), 3);
        assert_eq!(index.page(id(1), Slot::Head), (vec![Slot::Head], None));
        assert_eq!(index.live_bytes, 2 * (1 + ENTRY_BYTES));
    }
}
