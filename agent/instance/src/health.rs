//! Checks an instance's memory between its calls: for a process that the kernel has killed, and for
//! a leak that would soon fail a call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_cgroup::Memory;

/// How much of calls' time passes between two checks, each of which takes a few system calls.
const INTERVAL: Duration = Duration::from_millis(2);
/// A rise of less than this is noise.
const LEAST_RISE_BYTES: u64 = 64 << 10;

#[derive(PartialEq)]
pub(crate) enum Condition {
    Sound,
    /// It keeps more with each call, and should be replaced before the next.
    Worn,
    OutOfMemory,
}

pub(crate) struct Health {
    memory: Option<Arc<Memory>>,
    growth: Growth,
    unchecked: Duration,
}

/// How the memory that an instance holds between calls has risen.
struct Growth {
    limit_bytes: u64,
    highest_bytes: u64,
    /// What it held after its first rise, in which a function may load what it needs.
    settled_bytes: Option<u64>,
}

impl Health {
    /// Begins to follow an instance that has just loaded.
    pub fn new(memory: Option<Arc<Memory>>, limit_bytes: u64) -> Self {
        let highest_bytes = memory.as_ref().and_then(|memory| memory.held().ok()).unwrap_or(0);
        let growth = Growth { limit_bytes, highest_bytes, settled_bytes: None };
        Self { memory, growth, unchecked: Duration::ZERO }
    }

    pub fn after_call(&mut self, began: Instant, has_failed: bool, peak_bytes: u64) -> Condition {
        self.unchecked += began.elapsed();
        let Some(memory) =
            self.memory.as_ref().filter(|_| has_failed || self.unchecked >= INTERVAL)
        else {
            return Condition::Sound;
        };
        self.unchecked = Duration::ZERO;
        if memory.has_killed() {
            return Condition::OutOfMemory;
        }
        let usage = memory.usage().unwrap_or(0);
        // The exact figure costs more, and matters only when the limit is in sight.
        let held =
            if usage > self.growth.limit_bytes / 4 { memory.held().unwrap_or(0) } else { usage };
        match self.growth.is_dangerous(held, peak_bytes.saturating_sub(usage)) {
            true => Condition::Worn,
            false => Condition::Sound,
        }
    }
}

impl Growth {
    /// Notes what is held now. Returns true if two more such rises would leave a call too little.
    fn is_dangerous(&mut self, held_bytes: u64, needed_by_a_call: u64) -> bool {
        let rise = held_bytes.saturating_sub(self.highest_bytes);
        if rise < LEAST_RISE_BYTES {
            return false;
        }
        self.highest_bytes = held_bytes;
        let leaked = held_bytes - *self.settled_bytes.get_or_insert(held_bytes);
        leaked > self.limit_bytes / 32
            && held_bytes + needed_by_a_call + 2 * rise > self.limit_bytes / 10 * 9
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the number of the call after which an instance with 100 MiB is replaced.
    fn replaced_after(mib_held: impl IntoIterator<Item = u64>, mib_a_call: u64) -> Option<usize> {
        let mut growth =
            Growth { limit_bytes: 100 << 20, highest_bytes: 5 << 20, settled_bytes: None };
        let mut held = mib_held.into_iter();
        held.position(|mib| growth.is_dangerous(mib << 20, mib_a_call << 20)).map(|at| at + 1)
    }

    #[test]
    fn a_leak_is_caught_before_the_call_that_would_fail_and_a_loaded_model_is_none() {
        assert!(replaced_after(6..100, 0).is_some_and(|calls| (70..94).contains(&calls)));
        assert!(replaced_after(6..100, 50).is_some_and(|calls| (20..44).contains(&calls)));
        assert_eq!(replaced_after([45, 85], 0), Some(2));
        assert_eq!(replaced_after([88, 89, 88, 89, 90, 89], 5), None);
    }
}
