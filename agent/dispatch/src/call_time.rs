//! Estimates how long a function's calls take, discounting the times that they waited for a core.

use std::time::Duration;

/// The cap on one call in the recent average: this many times the average, plus this duration.
const LATE_CALL: (u32, Duration) = (3, Duration::from_micros(50));
/// A recent average above this means slow calls. A cluster of late calls does not lift it so far.
const BEYOND_NOISE: Duration = Duration::from_millis(1);
/// After this much work, earlier calls count half.
const HALF_LIFE: Duration = Duration::from_millis(300);
/// The weight of the recent average in `mean`, in calls, so that a short long run decides little.
const RECENT_WEIGHT: u32 = 200;

#[derive(Default)]
pub(crate) struct CallTime {
    recent: Option<Duration>,
    long_run: LongRun,
}

/// Totals of the calls since the recent average was last above `BEYOND_NOISE`.
#[derive(Default)]
struct LongRun {
    /// The calls' total time without the longest, which may have been a stall.
    work: Duration,
    longest: Duration,
    calls: u32,
}

impl CallTime {
    pub fn note(&mut self, took: Duration) {
        let late = |mean: Duration| mean * LATE_CALL.0 + LATE_CALL.1;
        self.recent = Some(self.recent.map_or(took, |mean| (mean * 7 + took.min(late(mean))) / 8));
        if self.recent > Some(BEYOND_NOISE) {
            self.long_run = LongRun::default();
        } else {
            self.long_run.note(took);
        }
    }

    /// Returns what the next call is likely to take.
    pub fn recent(&self) -> Option<Duration> {
        self.recent
    }

    /// Returns what each of many calls is likely to take, rare slow ones included.
    pub fn mean(&self) -> Option<Duration> {
        let LongRun { work, calls, .. } = self.long_run;
        Some((work + self.recent? * RECENT_WEIGHT) / (calls + RECENT_WEIGHT))
    }
}

impl LongRun {
    fn note(&mut self, took: Duration) {
        self.work += took.min(self.longest);
        self.longest = took.max(self.longest);
        self.calls += 1;
        if self.work > HALF_LIFE || self.calls > u32::MAX / 2 {
            *self = Self { work: self.work / 2, longest: self.longest / 2, calls: self.calls / 2 };
        }
    }
}
