//! How hard pressed each shard is, and so which one takes a new run.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use levada_engine::Time;

/// A shard is full once it has worked this long without a rest.
const FILLING: Duration = Duration::from_millis(4);
/// The most that one turn counts toward that. In a longer one, its thread had lost its core.
const LONGEST_TURN: Duration = Duration::from_millis(1);
/// How long it stays full, so that a lull does not send the next burst back to it alone.
const COOLING: Duration = Duration::from_millis(50);

/// What a shard shows the router. It has cache lines of its own, as each shard writes one.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Pressure {
    /// In microseconds.
    full_until: AtomicU64,
    /// The runs that it is working on.
    runs: AtomicU32,
    /// The runs that are on their way to it.
    coming: AtomicU32,
}

/// Chooses a new run's shard: the one with the fewest runs, of those that are full and the first
/// that is not.
pub(crate) fn choose(shards: &[Arc<Pressure>], now: Time) -> usize {
    let is_full = |shard: &&Arc<Pressure>| shard.full_until.load(Relaxed) > now.as_micros() as u64;
    let open = shards.iter().take(shards.iter().take_while(is_full).count() + 1);
    let runs = open.map(|shard| shard.runs.load(Relaxed) + shard.coming.load(Relaxed));
    let (index, _) = runs.enumerate().min_by_key(|it| it.1).expect("a node has a shard");
    shards[index].coming.fetch_add(1, Relaxed);
    index
}

/// A shard's own side of its pressure.
#[derive(Default)]
pub(crate) struct Meter {
    pub pressure: Arc<Pressure>,
    /// How long it has worked since its last rest, and when that was last added to.
    worked: (Duration, Time),
}

impl Meter {
    pub fn note_rest(&mut self, now: Time) {
        self.worked = (Duration::ZERO, now);
    }

    pub fn note_work(&mut self, runs: usize, now: Time) {
        let turn = now.saturating_sub(self.worked.1).min(LONGEST_TURN);
        self.worked = (self.worked.0 + turn, now);
        if self.worked.0 >= FILLING {
            self.pressure.full_until.store((now + COOLING).as_micros() as u64, Relaxed);
        }
        self.pressure.runs.store(runs as u32, Relaxed);
    }

    pub fn note_arrival(&self) {
        _ = self.pressure.coming.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        self.pressure.runs.fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn choices(meters: &[Meter], count: usize, now: Time) -> Vec<usize> {
        let shards = Vec::from_iter(meters.iter().map(|meter| meter.pressure.clone()));
        let next = |_| {
            let index = choose(&shards, now);
            meters[index].note_arrival();
            index
        };
        (0..count).map(next).collect()
    }

    #[test]
    fn runs_spread_to_one_more_shard_as_each_fills_and_come_back_after_a_lull() {
        let mut meters: [Meter; 3] = Default::default();
        assert_eq!(choices(&meters, 4, Time::ZERO), [0, 0, 0, 0]);
        (1..=4).for_each(|turn| meters[0].note_work(2, turn * MS));
        assert_eq!(choices(&meters, 4, 5 * MS), [1, 1, 0, 1]);
        (5..=8).for_each(|turn| meters[1].note_work(3, turn * MS));
        assert_eq!(choices(&meters, 4, 9 * MS), [2, 2, 2, 0]);
        assert_eq!(choices(&meters, 2, 60 * MS), [0, 0]);
    }

    #[test]
    fn neither_work_with_rests_nor_one_long_pause_fills_a_shard() {
        let mut meters: [Meter; 2] = Default::default();
        for turn in 1..100 {
            meters[0].note_work(5, turn * MS);
            meters[0].note_rest(turn * MS);
        }
        meters[0].note_work(5, 200 * MS);
        assert_eq!(choices(&meters, 2, 200 * MS), [0, 0]);
    }
}
