//! What each workflow's instances take of the node, and whether there is room for one more.
//!
//! Calls are not preempted, so fairness needs room that is kept in advance. A workflow may grow
//! while what stays free is at least an eighth of what it holds. One alone thus gets eight ninths
//! of the node, several get equal parts, and something is always left for the next to come.

use std::collections::BTreeMap;
use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;

/// A workflow may hold this many times what it leaves free.
const HELD_FOR_EACH_FREE: u32 = 8;
/// The same, for a function's first instance and those of its `min_instances`.
const HELD_FOR_EACH_FREE_AT_FIRST: u32 = 32;
/// The least memory that is left free, up to a quarter of the node's: the default `memory`.
const KEPT_BYTES: u64 = 256 << 20;

/// What a node has for instances.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub slots: u32,
    pub memory_bytes: u64,
    pub cores: u32,
}

/// What some instances take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resources {
    pub slots: u32,
    pub memory_bytes: u64,
}

impl Resources {
    pub(crate) fn of_one(memory_bytes: u64) -> Self {
        Self { slots: 1, memory_bytes }
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Self) {
        self.slots += other.slots;
        self.memory_bytes += other.memory_bytes;
    }
}

impl SubAssign for Resources {
    fn sub_assign(&mut self, other: Self) {
        self.slots -= other.slots;
        self.memory_bytes -= other.memory_bytes;
    }
}

/// A new instance that a pool asks for.
#[derive(Clone)]
pub(crate) struct Need {
    pub workflow: Arc<str>,
    /// The function's `memory`, which the instance has until its limit is lowered.
    pub full_bytes: u64,
    /// The limit that it is likely to have then.
    pub likely_bytes: u64,
    /// The most that any instance with a lowered limit could ask back.
    pub growth_bytes: u64,
    /// True if it is the function's first instance, or one of its `min_instances`.
    pub is_basic: bool,
}

/// Instances count here for their current limits.
#[derive(Clone)]
pub(crate) struct Holdings {
    capacity: Capacity,
    workflows: BTreeMap<Arc<str>, Holding>,
    /// The sum over `workflows`.
    held: Resources,
    /// What stopped instances take until they are gone. It counts for no workflow.
    pub ending: Resources,
}

#[derive(Clone, Default)]
struct Holding {
    pools: u32,
    held: Resources,
}

impl Holdings {
    pub fn new(capacity: Capacity) -> Self {
        let (workflows, held, ending) = Default::default();
        Self { capacity, workflows, held, ending }
    }

    /// Returns these holdings as they will be when the stopped instances are gone.
    pub fn once_ended(&self) -> Self {
        Self { ending: Resources::default(), ..self.clone() }
    }

    /// Returns these holdings as they would be with no instance.
    pub fn emptied(&self) -> Self {
        let workflows = self.workflows.keys().map(|name| (name.clone(), Holding::default()));
        Self { workflows: workflows.collect(), ..Self::new(self.capacity) }
    }

    pub fn add_pool(&mut self, workflow: &Arc<str>) {
        self.workflows.entry(workflow.clone()).or_default().pools += 1;
    }

    pub fn remove_pool(&mut self, workflow: &str) {
        self.holding(workflow).pools -= 1;
        self.workflows.retain(|_, holding| holding.pools > 0);
    }

    pub fn add(&mut self, workflow: &str, taken: Resources) {
        self.holding(workflow).held += taken;
        self.held += taken;
    }

    pub fn remove(&mut self, workflow: &str, taken: Resources) {
        self.holding(workflow).held -= taken;
        self.held -= taken;
    }

    /// Returns the greater of a workflow's parts of the slots and of the memory, from 0 to 1.
    pub fn share(&self, workflow: &str) -> f64 {
        self.share_of(self.workflows[workflow].held)
    }

    /// True if `from` would still have as large a share as the needy workflow, after it had given
    /// up `taken` and the other had grown.
    pub fn stays_ahead(&self, from: &str, taken: Resources, need: &Need) -> bool {
        let (mut giver, mut taker) =
            (self.workflows[from].held, self.workflows[&need.workflow].held);
        giver -= taken;
        taker += Resources::of_one(need.likely_bytes);
        self.share_of(giver) >= self.share_of(taker)
    }

    pub fn fits(&self, memory_bytes: u64) -> bool {
        memory_bytes <= self.capacity.memory_bytes
    }

    pub fn has_room(&self, need: &Need) -> bool {
        let mut taken = self.held;
        taken += self.ending;
        // `memory` is a ceiling that a function may never reach, so an empty node always tries it.
        if taken.slots == 0 {
            return true;
        }
        let free_bytes = self.capacity.memory_bytes.saturating_sub(taken.memory_bytes);
        let free_slots = self.capacity.slots.saturating_sub(taken.slots);
        let kept = self.kept_from(need);
        free_slots > kept.slots
            && free_bytes >= need.full_bytes
            && free_bytes - need.likely_bytes >= kept.memory_bytes
    }

    /// Adds as many instances as there is room for, up to `most`, and returns their number.
    pub fn fill(&mut self, need: &mut Need, most: u32) -> u32 {
        let mut added = 0;
        while added < most && self.has_room(need) {
            self.add(&need.workflow, Resources::of_one(need.likely_bytes));
            (added, need.is_basic) = (added + 1, false);
        }
        added
    }

    /// Returns what must still be free when the new instance has started.
    fn kept_from(&self, need: &Need) -> Resources {
        let Resources { slots, memory_bytes } = self.workflows[&need.workflow].held;
        if need.is_basic {
            let part = HELD_FOR_EACH_FREE_AT_FIRST;
            return Resources { slots: slots / part, memory_bytes: memory_bytes / u64::from(part) };
        }
        let part = HELD_FOR_EACH_FREE;
        // On a small node, room for a workflow that may never come would cost too much.
        if self.workflows.len() == 1 && slots < part {
            return Resources { slots: 0, memory_bytes: need.growth_bytes };
        }
        let least_bytes = KEPT_BYTES.min(self.capacity.memory_bytes / 4).max(need.growth_bytes);
        let memory_bytes = (memory_bytes / u64::from(part)).max(least_bytes);
        // A node with two or three slots cannot spare one.
        Resources { slots: slots.div_ceil(part).min(self.capacity.slots / 4), memory_bytes }
    }

    pub fn share_of(&self, held: Resources) -> f64 {
        let of_slots = f64::from(held.slots) / f64::from(self.capacity.slots.max(1));
        of_slots.max(held.memory_bytes as f64 / self.capacity.memory_bytes.max(1) as f64)
    }

    fn holding(&mut self, workflow: &str) -> &mut Holding {
        self.workflows.get_mut(workflow).expect("it has a pool")
    }
}
