//! The entries that a coordinator keeps, in their order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_journal::Slot;
use levada_workflow::{Queue, WhenFull};

use crate::queues::{Joining, Listed, Stage, Turns};

#[derive(Default)]
pub(crate) struct Table {
    entries: BTreeMap<u64, Listed>,
    /// Each queue's entries, by their places.
    queues: BTreeMap<Arc<str>, BTreeSet<(i64, u64)>>,
    /// The entries that are not known to be on disk.
    pub unwritten: BTreeSet<u64>,
    /// The entries under `replace` whose runs may yet be refused, and so replace no other.
    tentative: BTreeSet<u64>,
    /// The slots of entries that have left, which are yet to be cleared.
    pub left: Vec<Slot>,
}

impl Listed {
    /// Returns the entry's slot. Its name holds the whole entry, so a start need read no slot.
    pub(crate) fn slot(&self) -> Slot {
        Slot::Step(serde_json::to_string(self).expect("it is plain data").into())
    }

    pub(crate) fn of_slot(slot: &Slot) -> Option<Self> {
        if let Slot::Step(name) = slot { serde_json::from_str(name).ok() } else { None }
    }
}

impl Table {
    pub fn get(&self, entry: u64) -> Option<&Listed> {
        self.entries.get(&entry)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Returns the entries in the order of their ids, from `first` on.
    pub fn from(&self, first: u64) -> impl Iterator<Item = &Listed> {
        self.entries.range(first..).map(|(_, listed)| listed)
    }

    /// Adds an entry unless it is there. Returns false if its queue is full, and refuses it.
    pub fn join(&mut self, workflow: &Arc<str>, joining: &Joining) -> bool {
        let &Joining { entry, run, ref queue, stage } = joining;
        if stage != Stage::New {
            self.tentative.remove(&entry);
        }
        if self.entries.contains_key(&entry) {
            return true;
        }
        let places = self.queues.get(&queue.name);
        let is_full = places.is_some_and(|places| places.len() >= queue.limit as usize);
        if is_full && stage == Stage::New && queue.when_full == WhenFull::Skip {
            return false;
        }
        let is_tentative = stage == Stage::New && queue.when_full == WhenFull::Replace;
        let place = match stage {
            Stage::Started => places.and_then(BTreeSet::first).map_or(0, |first| first.0 - 1),
            _ => places.and_then(BTreeSet::last).map_or(0, |last| last.0 + 1),
        };
        // Entries that have left may still be on disk, and come back after a crash. Their runs
        // have ended, so it does not matter where they then stand.
        let (workflow, queue) = (workflow.clone(), queue.name.clone());
        self.insert(Listed { entry, run, workflow, queue, place });
        self.unwritten.insert(entry);
        self.tentative.extend(is_tentative.then_some(entry));
        true
    }

    pub fn insert(&mut self, listed: Listed) {
        if self.get(listed.entry).is_some_and(|known| known.place != listed.place) {
            self.remove(listed.entry);
        }
        self.queues.entry(listed.queue.clone()).or_default().insert((listed.place, listed.entry));
        self.entries.insert(listed.entry, listed);
    }

    pub fn remove(&mut self, entry: u64) {
        let Some(listed) = self.entries.remove(&entry) else { return };
        let places = self.queues.get_mut(&listed.queue).expect("the entry is in it");
        places.remove(&(listed.place, entry));
        if places.is_empty() {
            self.queues.remove(&listed.queue);
        }
        self.unwritten.remove(&entry);
        self.tentative.remove(&entry);
        self.left.push(listed.slot());
    }

    pub fn turns(&self, Queue { name, limit, when_full }: &Queue) -> Turns {
        let entries = self.queues.get(name).into_iter().flatten().map(|(_, entry)| *entry);
        let replaced = match when_full {
            WhenFull::Replace => {
                let accepted = entries.clone().filter(|entry| !self.tentative.contains(entry));
                accepted.rev().skip(*limit as usize).collect()
            }
            _ => Vec::new(),
        };
        Turns { due: entries.take(*limit as usize).collect(), replaced }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_replaces_another_only_once_it_has_been_accepted() {
        let queue = Queue { name: "q".into(), limit: 1, when_full: WhenFull::Replace };
        let mut table = Table::default();
        let mut join = |entry, stage| {
            let run = "1-1-1".parse().unwrap();
            assert!(
                table.join(&"app".into(), &Joining { entry, run, queue: queue.clone(), stage })
            );
            table.turns(&queue)
        };
        join(1, Stage::Started);
        assert_eq!(join(2, Stage::New), Turns { due: vec![1], replaced: vec![] });
        assert_eq!(join(2, Stage::Waiting), Turns { due: vec![1], replaced: vec![1] });
    }
}
