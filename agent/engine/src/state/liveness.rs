//! Which epochs of other homes are over.
//!
//! A late message must not bring an aborted epoch back, so that leaves a tombstone. The home's
//! next beat lists its live epochs, and then stands in for all of its tombstones.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::{Epoch, NodeId};

#[derive(Default)]
pub(crate) struct Liveness {
    homes: BTreeMap<NodeId, Home>,
    beats_sent: u64,
    owed: BTreeSet<NodeId>,
}

#[derive(Default)]
struct Home {
    /// The latest of its epochs that this node has heard of.
    latest: Option<Epoch>,
    /// This one and those before were given up when the home was out of reach.
    given_up: Option<Epoch>,
    /// The home has said that all before this one are over, as far as this node is concerned.
    first: Option<Epoch>,
    tombstones: BTreeSet<Epoch>,
    beat: Option<Beat>,
}

struct Beat {
    number: u64,
    next: Epoch,
    /// Sorted.
    serials: Vec<u64>,
}

impl Beat {
    fn rules_out(&self, epoch: Epoch) -> bool {
        let is_listed = || self.serials.binary_search(&epoch.serial).is_ok();
        epoch < self.next && !(epoch.boot == self.next.boot && is_listed())
    }
}

impl Liveness {
    /// Whether this node may take part in it.
    pub fn admits(&mut self, epoch: Epoch, home_is_up: bool) -> bool {
        let home = self.homes.entry(epoch.home).or_default();
        home.latest = home.latest.max(Some(epoch));
        if !home_is_up {
            self.give_up(epoch.home);
        }
        !self.is_over(epoch)
    }

    pub fn is_over(&self, epoch: Epoch) -> bool {
        let is_buried = |home: &Home| home.tombstones.contains(&epoch);
        self.is_past(epoch) || self.homes.get(&epoch.home).is_some_and(is_buried)
    }

    /// Whether it is over, and its home will ask for nothing more of it.
    pub fn is_past(&self, epoch: Epoch) -> bool {
        self.homes.get(&epoch.home).is_some_and(|home| {
            Some(epoch) <= home.given_up
                || Some(epoch) < home.first
                || home.beat.as_ref().is_some_and(|beat| beat.rules_out(epoch))
        })
    }

    pub fn bury(&mut self, epoch: Epoch, home_is_up: bool) {
        if self.admits(epoch, home_is_up) {
            self.homes.entry(epoch.home).or_default().tombstones.insert(epoch);
        }
    }

    /// Counts all that has been heard of from this home as over.
    pub fn give_up(&mut self, home: NodeId) {
        if let Some(home) = self.homes.get_mut(&home) {
            home.given_up = home.latest;
            home.tombstones.clear();
        }
    }

    /// Returns whether that is news.
    pub fn rule_out_before(&mut self, first: Epoch) -> bool {
        let known = &mut self.homes.entry(first.home).or_default().first;
        let is_first_copy = *known < Some(first);
        *known = Some(first).max(*known);
        is_first_copy
    }

    /// For each home that has given this node work.
    pub fn latest_epochs(&self) -> Vec<Epoch> {
        self.homes.values().filter_map(|home| home.latest).collect()
    }

    pub fn given_up(&self, home: NodeId) -> Option<Epoch> {
        self.homes.get(&home)?.given_up
    }

    pub fn tombstones(&self) -> usize {
        self.homes.values().map(|home| home.tombstones.len()).sum()
    }

    pub fn hear_beat(&mut self, number: u64, next: Epoch, serials: Vec<u64>) {
        let age = |beat: &Beat| (beat.next.boot, beat.number);
        let (home, beat) =
            (self.homes.entry(next.home).or_default(), Beat { number, next, serials });
        if home.beat.as_ref().is_none_or(|known| age(known) < age(&beat)) {
            home.tombstones.retain(|epoch| !beat.rules_out(*epoch));
            home.beat = Some(beat);
        }
    }

    /// True if no beat was due before.
    pub fn owe_beat(&mut self, node: NodeId) -> bool {
        self.owed.insert(node) && self.owed.len() == 1
    }

    /// The beat's number, and who is to hear it.
    pub fn next_beat(&mut self) -> (u64, BTreeSet<NodeId>) {
        self.beats_sent += 1;
        (self.beats_sent, std::mem::take(&mut self.owed))
    }
}
