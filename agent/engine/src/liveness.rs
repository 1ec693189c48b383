//! Which nodes are lost, and which runs of other homes have ended.
//!
//! A late message must not bring an aborted run back, so the run leaves a tombstone. The home's
//! next beat lists its live runs, and then stands in for all of its tombstones.

use std::collections::BTreeSet;

use levada_proto::{NodeId, RunId};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(crate) struct Liveness {
    lost: FxHashSet<NodeId>,
    tombstones: FxHashSet<RunId>,
    heard: FxHashMap<NodeId, Beat>,
    beats_sent: u64,
    owed: BTreeSet<NodeId>,
}

struct Beat {
    number: u64,
    next: RunId,
    /// Sorted.
    serials: Vec<u64>,
}

impl Beat {
    fn rules_out(&self, run: RunId) -> bool {
        let listed = run.boot == self.next.boot && self.serials.binary_search(&run.serial).is_ok();
        run.home == self.next.home && run < self.next && !listed
    }
}

impl Liveness {
    pub fn is_lost(&self, node: NodeId) -> bool {
        self.lost.contains(&node)
    }

    pub fn set_lost(&mut self, node: NodeId, lost: bool) {
        if lost {
            self.lost.insert(node);
        } else {
            self.lost.remove(&node);
        }
    }

    pub fn has_ended(&self, run: RunId) -> bool {
        self.is_lost(run.home)
            || self.tombstones.contains(&run)
            || self.heard.get(&run.home).is_some_and(|beat| beat.rules_out(run))
    }

    pub fn bury(&mut self, run: RunId) {
        if !self.has_ended(run) {
            self.tombstones.insert(run);
        }
    }

    pub fn tombstones(&self) -> usize {
        self.tombstones.len()
    }

    pub fn hear_beat(&mut self, number: u64, next: RunId, serials: Vec<u64>) {
        let age = |beat: &Beat| (beat.next.boot, beat.number);
        let beat = Beat { number, next, serials };
        if self.heard.get(&next.home).is_none_or(|known| age(known) < age(&beat)) {
            self.tombstones.retain(|run| !beat.rules_out(*run));
            self.heard.insert(next.home, beat);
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
