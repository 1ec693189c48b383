//! Which epochs of other homes are over.
//!
//! A late message must not bring an aborted epoch back, so the abort leaves a tombstone. The home's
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
    /// The latest of the home's epochs that this node has heard of.
    latest: Option<Epoch>,
    /// The latest epoch that was given up, with all before it, when the home was out of reach.
    given_up: Option<Epoch>,
    /// The first epoch that may be live. The home has said that all before it are over, as far as
    /// this node is concerned.
    first: Option<Epoch>,
    tombstones: BTreeSet<Epoch>,
    beat: Option<LiveEpochs>,
}

/// A home's list of its live epochs.
struct LiveEpochs {
    number: u64,
    next: Epoch,
    /// The serials of the live epochs, sorted.
    serials: Vec<u64>,
}

impl LiveEpochs {
    fn rules_out(&self, epoch: Epoch) -> bool {
        let is_listed = || self.serials.binary_search(&epoch.serial).is_ok();
        epoch < self.next && !(epoch.boot == self.next.boot && is_listed())
    }
}

impl Liveness {
    /// Notes that the epoch has been heard of. Returns true if this node may take part in it.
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

    /// True if the epoch is over, and its home will ask for nothing more of it.
    pub fn is_past(&self, epoch: Epoch) -> bool {
        self.homes.get(&epoch.home).is_some_and(|home| {
            Some(epoch) <= home.given_up
                || Some(epoch) < home.first
                || home.beat.as_ref().is_some_and(|beat| beat.rules_out(epoch))
        })
    }

    /// Leaves a tombstone for the epoch, unless it is known to be over already.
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

    /// Counts the home's epochs before `first` as over. Returns true if that was not known yet.
    pub fn rule_out_before(&mut self, first: Epoch) -> bool {
        let known = &mut self.homes.entry(first.home).or_default().first;
        let is_new = *known < Some(first);
        *known = Some(first).max(*known);
        is_new
    }

    /// Returns the latest epoch of each home that has given this node work.
    pub fn latest_epochs(&self) -> Vec<Epoch> {
        self.homes.values().filter_map(|home| home.latest).collect()
    }

    pub fn given_up(&self, home: NodeId) -> Option<Epoch> {
        self.homes.get(&home)?.given_up
    }

    pub fn tombstones(&self) -> usize {
        self.homes.values().map(|home| home.tombstones.len()).sum()
    }

    pub fn hear_live_epochs(&mut self, number: u64, next: Epoch, serials: Vec<u64>) {
        let age = |beat: &LiveEpochs| (beat.next.boot, beat.number);
        let (home, beat) =
            (self.homes.entry(next.home).or_default(), LiveEpochs { number, next, serials });
        if home.beat.as_ref().is_none_or(|known| age(known) < age(&beat)) {
            home.tombstones.retain(|epoch| !beat.rules_out(*epoch));
            home.beat = Some(beat);
        }
    }

    /// Notes that a node is owed a beat. Returns true if no beat was due before.
    pub fn schedule_live_epochs(&mut self, node: NodeId) -> bool {
        self.owed.insert(node) && self.owed.len() == 1
    }

    /// Returns the next beat's number, and takes the nodes that are owed it.
    pub fn next_beat(&mut self) -> (u64, BTreeSet<NodeId>) {
        self.beats_sent += 1;
        (self.beats_sent, std::mem::take(&mut self.owed))
    }
}
