//! Tells a function that computes from one that waits, and how many of its calls can use the cores.

use std::time::Duration;

use crate::interface::SAMPLE_TIME;

/// A function is taken to have computed for this long, so that its pool grows only on evidence.
const PRIOR: Duration = Duration::from_millis(10);
/// After this much sampled time, or this many calls if that is longer, earlier samples count half.
const HALF_LIFE: (Duration, u32) = (Duration::from_secs(1), 4);
/// The time between samples of a function that has been seen enough.
const SETTLED_INTERVAL: Duration = Duration::from_millis(100);
/// How many calls may want each core, on average. Above 1, it makes up for the errors of sampling.
const LOAD: f64 = 1.25;

pub(crate) struct CoreUse {
    /// The time for which sampled calls ran on a core or were queued for one.
    computing: Duration,
    sampled: Duration,
}

impl Default for CoreUse {
    fn default() -> Self {
        Self { computing: PRIOR, sampled: PRIOR }
    }
}

impl CoreUse {
    pub fn note(&mut self, computing: Duration, of: Duration, usual_call: Duration) {
        self.computing += computing.min(of);
        self.sampled += of;
        if self.sampled > HALF_LIFE.0.max(usual_call * HALF_LIFE.1) {
            (self.computing, self.sampled) = (self.computing / 2, self.sampled / 2);
        }
    }

    pub fn interval(&self) -> Duration {
        if self.sampled < HALF_LIFE.0 / 2 { SAMPLE_TIME } else { SETTLED_INTERVAL }
    }

    /// Returns the most instances that would finish calls sooner than fewer would.
    pub fn useful_instances(&self, cores: u32) -> u32 {
        let to_fill = LOAD * f64::from(cores) * self.sampled.div_duration_f64(self.computing);
        (to_fill as u32).max(2 * cores)
    }
}
