//! Decides which firings of one schedule become runs, and which are skipped. It has no I/O or
//! clock.

use std::collections::VecDeque;

use levada_workflow::{Missed, Overlap, Schedule};
use serde::{Deserialize, Serialize};

/// The most firings that are queued. Further ones are skipped, except under `missed: all`.
const MAX_QUEUED: usize = 1000;
/// A catch-up queues this many firings at a time, so that it does not hold up other schedules.
const CATCH_UP_BATCH: usize = 100;
/// A firing that is noticed later than this was missed, as when the machine was suspended.
const LATE_SECONDS: i64 = 60;

/// How far one schedule has got. Instants are seconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Timetable {
    /// The instant up to which all firings are started, skipped or queued. In a catch-up it lags
    /// behind the clock.
    pub seen: i64,
    pub queue: VecDeque<i64>,
    /// The latest firing that became a run.
    pub last: Option<i64>,
    /// True from when `missed: all` falls behind until the last of the late runs has ended.
    #[serde(default)]
    pub is_catching_up: bool,
}

/// Counts of firings that will start no run, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Skipped {
    pub missed: u64,
    pub overlap: u64,
    pub queue_full: u64,
}

impl Skipped {
    pub fn by_reason(self) -> [(&'static str, u64); 3] {
        [("missed", self.missed), ("overlap", self.overlap), ("queue_full", self.queue_full)]
    }
}

impl Timetable {
    /// Queues or skips what has come due. This node could not fire before `awake_since`.
    pub(super) fn advance(
        &mut self,
        schedule: &Schedule,
        now: i64,
        awake_since: i64,
        is_running: bool,
    ) -> Skipped {
        // The clock was put back. The runs' keys keep a firing from starting twice.
        if self.seen > now + LATE_SECONDS {
            self.seen = now;
        }
        self.is_catching_up &= is_running || !self.queue.is_empty();
        let Some(first) = schedule.firings.between(self.seen, now).next() else {
            return Skipped::default();
        };
        let missed_upto = awake_since.max(now - LATE_SECONDS).clamp(self.seen, now);
        if schedule.missed == Missed::All {
            self.is_catching_up |= first <= missed_upto || !self.queue.is_empty();
            let is_skipped = is_running && schedule.overlap == Overlap::Skip;
            if self.is_catching_up || !is_skipped {
                self.queue_batch(schedule, now);
                return Skipped::default();
            }
        }
        self.queue_or_skip(schedule, missed_upto, now, is_running)
    }

    /// Queues the next batch of a catch-up. It skips nothing: firings that do not fit stay after
    /// `seen`, for a later batch.
    fn queue_batch(&mut self, schedule: &Schedule, now: i64) {
        let room = CATCH_UP_BATCH.saturating_sub(self.queue.len());
        for instant in schedule.firings.between(self.seen, now).take(room) {
            self.queue.push_back(instant);
            self.seen = instant;
        }
        self.is_catching_up |= self.queue.len() > 1;
    }

    fn queue_or_skip(
        &mut self,
        Schedule { firings, missed, overlap, .. }: &Schedule,
        missed_upto: i64,
        now: i64,
        is_running: bool,
    ) -> Skipped {
        let made_up = firings.latest(self.seen, missed_upto).filter(|_| *missed == Missed::Latest);
        let missed = firings.count(self.seen, missed_upto) - u64::from(made_up.is_some());
        let mut skipped = Skipped { missed, ..Skipped::default() };
        for instant in made_up.into_iter().chain(firings.between(missed_upto, now)) {
            if *overlap == Overlap::Skip && (is_running || !self.queue.is_empty()) {
                skipped.overlap += 1;
            } else if self.queue.len() >= MAX_QUEUED {
                skipped.queue_full += 1;
            } else {
                self.queue.push_back(instant);
            }
        }
        self.seen = now;
        skipped
    }

    /// Returns the firing that may start its run now.
    pub(super) fn due(&self, schedule: &Schedule, is_running: bool) -> Option<i64> {
        self.queue.front().copied().filter(|_| !is_running || schedule.overlap == Overlap::Allow)
    }

    /// True if a firing that is due has yet to start its run.
    pub(super) fn is_behind(&self, schedule: &Schedule, now: i64) -> bool {
        !self.queue.is_empty() || schedule.firings.between(self.seen, now).next().is_some()
    }
}

#[cfg(test)]
mod tests;
