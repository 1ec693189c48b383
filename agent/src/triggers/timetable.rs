//! Decides which firings of one schedule become runs, and which are skipped. It has no I/O or
//! clock.

use std::collections::{BTreeSet, VecDeque};
use std::ops::AddAssign;

use levada_proto::cluster::Pauses;
use levada_workflow::{Missed, Overlap, Schedule};
use schemars::JsonSchema;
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
    /// The firing whose run was started last, and may hold up the next.
    pub last: Option<i64>,
    /// True from when `missed: all` falls behind until the last of the late runs has ended.
    #[serde(default)]
    pub is_catching_up: bool,
    /// The firings of backfills that have yet to start their runs.
    #[serde(default)]
    pub backfill: BTreeSet<i64>,
    /// True if `last` came from a backfill.
    #[serde(default)]
    pub is_last_backfilled: bool,
    /// The newest firing that has a run.
    #[serde(default)]
    pub newest: Option<i64>,
    /// All that were skipped since the schedule began.
    #[serde(default)]
    pub skipped: Skipped,
}

/// Counts of firings that start no run, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Skipped {
    pub missed: u64,
    pub overlap: u64,
    pub queue_full: u64,
    pub concurrency: u64,
    pub paused: u64,
}

impl Skipped {
    pub fn by_reason(self) -> [(&'static str, u64); 5] {
        [
            ("missed", self.missed),
            ("overlap", self.overlap),
            ("queue_full", self.queue_full),
            ("concurrency", self.concurrency),
            ("paused", self.paused),
        ]
    }
}

impl AddAssign for Skipped {
    fn add_assign(&mut self, more: Self) {
        self.missed += more.missed;
        self.overlap += more.overlap;
        self.queue_full += more.queue_full;
        self.concurrency += more.concurrency;
        self.paused += more.paused;
    }
}

/// A firing that may start its run now.
#[derive(Clone, Copy)]
pub(super) struct Due {
    pub instant: i64,
    pub is_backfill: bool,
}

/// What holds for all the firings that one call of `advance` deals with.
struct Look {
    /// The firings up to this instant were missed.
    missed_upto: i64,
    /// The missed firing that starts a run all the same, under `missed: latest`.
    made_up: Option<i64>,
    is_running: bool,
}

impl Timetable {
    /// Queues or skips what has come due. This node could not fire before `awake_since`.
    pub(super) fn advance(
        &mut self,
        schedule: &Schedule,
        pauses: &Pauses,
        now: i64,
        awake_since: i64,
        is_running: bool,
    ) -> Skipped {
        let firings = &schedule.firings;
        // The clock was put back. The runs' keys keep a firing from starting twice.
        if self.seen > now + LATE_SECONDS {
            self.seen = now;
        }
        // A firing waits for the run of a backfill, even under `overlap: skip`.
        let is_running = is_running && !self.is_last_backfilled;
        let mut skipped = Skipped { paused: self.drop_paused(pauses), ..Skipped::default() };
        self.is_catching_up &= is_running || !self.queue.is_empty();
        if firings.between(self.seen, now).next().is_none() {
            return skipped;
        }
        let spans = unpaused_spans(pauses, self.seen, now);
        let missed_upto = awake_since.max(now - LATE_SECONDS).clamp(self.seen, now);
        let made_up = (spans.iter().rev().filter(|_| schedule.missed == Missed::Latest))
            .find_map(|&(after, upto)| firings.latest(after, upto.min(missed_upto)));
        let look = Look { missed_upto, made_up, is_running };
        for (after, upto) in spans {
            skipped.paused += firings.count(self.seen, after);
            self.seen = after;
            skipped += self.advance_to(schedule, upto, &look);
            // The batch of a catch-up is full.
            if firings.between(self.seen, upto).next().is_some() {
                break;
            }
        }
        skipped
    }

    /// Drops and counts the firings that were queued before this node had heard of their pause.
    fn drop_paused(&mut self, pauses: &Pauses) -> u64 {
        let (before, oldest) = (self.queue.len(), self.queue.front().copied());
        for pause in pauses.iter().filter(|pause| oldest.is_some_and(|it| it <= *pause.end())) {
            self.queue.retain(|instant| !pause.contains(instant));
        }
        (before - self.queue.len()) as u64
    }

    /// Queues or skips the firings up to an instant. None of them falls into a pause.
    fn advance_to(&mut self, schedule: &Schedule, upto: i64, look: &Look) -> Skipped {
        let Some(first) = schedule.firings.between(self.seen, upto).next() else {
            return Skipped::default();
        };
        if schedule.missed == Missed::All {
            self.is_catching_up |= first <= look.missed_upto || !self.queue.is_empty();
            let is_skipped = look.is_running && schedule.overlap == Overlap::Skip;
            if self.is_catching_up || !is_skipped {
                self.queue_batch(schedule, upto);
                return Skipped::default();
            }
        }
        self.queue_or_skip(schedule, upto, look)
    }

    /// Queues the next batch of a catch-up. It skips nothing: firings that do not fit stay after
    /// `seen`, for a later batch.
    fn queue_batch(&mut self, schedule: &Schedule, upto: i64) {
        let room = CATCH_UP_BATCH.saturating_sub(self.queue.len());
        for instant in schedule.firings.between(self.seen, upto).take(room) {
            self.queue.push_back(instant);
            self.seen = instant;
        }
        self.is_catching_up |= self.queue.len() > 1;
    }

    fn queue_or_skip(
        &mut self,
        Schedule { firings, overlap, .. }: &Schedule,
        upto: i64,
        look: &Look,
    ) -> Skipped {
        let missed_upto = look.missed_upto.clamp(self.seen, upto);
        let made_up = look.made_up.filter(|instant| (self.seen + 1..=upto).contains(instant));
        let missed = firings.count(self.seen, missed_upto) - u64::from(made_up.is_some());
        let mut skipped = Skipped { missed, ..Skipped::default() };
        for instant in made_up.into_iter().chain(firings.between(missed_upto, upto)) {
            if *overlap == Overlap::Skip && (look.is_running || !self.queue.is_empty()) {
                skipped.overlap += 1;
            } else if self.queue.len() >= MAX_QUEUED {
                skipped.queue_full += 1;
            } else {
                self.queue.push_back(instant);
            }
        }
        self.seen = upto;
        skipped
    }

    /// Returns the firing that may start its run now. A backfill comes last, and ignores a pause.
    pub(super) fn due(
        &self,
        schedule: &Schedule,
        is_paused: bool,
        is_running: bool,
    ) -> Option<Due> {
        let queued = self.queue.front().filter(|_| !is_paused);
        let instant = *queued.or(self.backfill.first())?;
        let may_start = !is_running || schedule.overlap == Overlap::Allow;
        may_start.then_some(Due { instant, is_backfill: queued.is_none() })
    }

    /// Notes that a firing has started its run.
    pub(super) fn start(&mut self, Due { instant, is_backfill }: Due) {
        if !is_backfill {
            self.queue.pop_front();
        }
        self.backfill.remove(&instant);
        self.newest = self.newest.max(self.last).max(Some(instant));
        (self.last, self.is_last_backfilled) = (Some(instant), is_backfill);
    }

    /// Returns the oldest firing that has neither started its run nor been skipped, which may lie
    /// ahead. One that has waited through a pause counts as due at `resumed_at`.
    pub(super) fn owed(&self, schedule: &Schedule, resumed_at: i64) -> Option<i64> {
        let queued = self.queue.front().map(|instant| resumed_at.max(*instant));
        queued.or_else(|| schedule.firings.next_after(self.seen.max(resumed_at)))
    }

    /// True if a firing that is due has yet to start its run.
    pub(super) fn is_behind(&self, schedule: &Schedule, now: i64) -> bool {
        self.owed(schedule, 0).is_some_and(|instant| instant <= now)
    }
}

/// Returns the parts of the time after one instant and up to another that lie outside the pauses,
/// each as such a pair. The last part ends at `upto`, and may be empty.
fn unpaused_spans(pauses: &Pauses, mut after: i64, upto: i64) -> Vec<(i64, i64)> {
    let mut spans = Vec::new();
    for pause in pauses.iter().filter(|pause| *pause.start() <= upto) {
        spans.extend((after < *pause.start()).then_some((after, pause.start() - 1)));
        after = after.max(upto.min(*pause.end()));
    }
    spans.push((after, upto));
    spans
}

#[cfg(test)]
mod tests;
