//! Which firings of one schedule are to become runs. It has no I/O or clock.

use std::collections::VecDeque;

use levada_workflow::{Missed, Overlap, Schedule};
use serde::{Deserialize, Serialize};

const MAX_QUEUED: usize = 1000;
/// A firing that is noticed later than this was missed, as when the machine was suspended.
const LATE_SECONDS: i64 = 60;

/// Instants are seconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Timetable {
    /// The firings up to here are dealt with, or queued.
    pub seen: i64,
    pub queue: VecDeque<i64>,
    /// The latest that became a run.
    pub last: Option<i64>,
}

impl Timetable {
    /// Queues what has come due. This node could not fire before `awake_since`.
    pub fn advance(&mut self, schedule: &Schedule, now: i64, awake_since: i64, is_running: bool) {
        // The clock was wrong. Keys see to it that nothing fires twice.
        if self.seen > now + LATE_SECONDS {
            self.seen = now;
        }
        if schedule.next_after(self.seen).is_none_or(|next| next > now) {
            return;
        }
        let missed_upto = awake_since.max(now - LATE_SECONDS).clamp(self.seen, now);
        let made_up = match schedule.missed {
            Missed::Skip => 0,
            Missed::Latest => 1,
            Missed::All => MAX_QUEUED,
        };
        let missed = schedule.latest(self.seen, missed_upto, made_up).into_iter();
        let on_time = schedule.latest(missed_upto, now, MAX_QUEUED).into_iter();
        for (instant, is_owed) in missed
            .map(|at| (at, schedule.missed == Missed::All))
            .chain(on_time.map(|at| (at, false)))
        {
            let overlaps = is_running || !self.queue.is_empty();
            if (is_owed || !overlaps || schedule.overlap != Overlap::Skip)
                && self.queue.len() < MAX_QUEUED
            {
                self.queue.push_back(instant);
            }
        }
        self.seen = now;
    }

    pub fn due(&self, schedule: &Schedule, is_running: bool) -> Option<i64> {
        self.queue.front().copied().filter(|_| !is_running || schedule.overlap == Overlap::Allow)
    }
}

#[cfg(test)]
mod tests {
    use levada_workflow::Workflow;

    use super::*;

    /// In minutes. It was last up at 0, is back at 3.5, and looks each half minute until 8.
    fn fired(settings: &str, run_seconds: i64) -> Vec<i64> {
        let yaml = format!("name: t\nsteps: []\nschedules: [{{cron: '* * * * *', {settings}}}]");
        let schedule = &Workflow::parse(&yaml, "t".as_ref()).unwrap().schedules[0];
        let (mut table, mut busy_until, mut fired) = (Timetable::default(), 0, Vec::new());
        for now in (210..=480).step_by(30) {
            table.advance(schedule, now, 210, now < busy_until);
            while let Some(instant) = table.due(schedule, now < busy_until) {
                table.queue.pop_front();
                fired.push(instant / 60);
                busy_until = now + run_seconds;
            }
        }
        fired
    }

    #[test]
    fn missed_firings_are_skipped_or_made_up_for() {
        assert_eq!(fired("missed: skip", 0), [4, 5, 6, 7, 8]);
        assert_eq!(fired("", 0), [3, 4, 5, 6, 7, 8]);
        assert_eq!(fired("missed: all", 0), [1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(fired("missed: all", 10), [1, 2, 3, 5, 6, 7, 8]);
    }

    #[test]
    fn a_firing_during_a_run_is_skipped_queued_or_allowed() {
        assert_eq!(fired("missed: skip", 90), [4, 6, 8]);
        assert_eq!(fired("missed: skip, overlap: queue", 90), [4, 5, 6]);
        assert_eq!(fired("missed: skip, overlap: allow", 90), [4, 5, 6, 7, 8]);
    }
}
