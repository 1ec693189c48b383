//! Collects rounds of measurements until they are enough to judge a plan by. It has no I/O or
//! clock.

use std::time::{Duration, Instant};

use crate::feedback::Growth;

/// The minimum number of runs in a window.
const MIN_RUNS: f64 = 20.0;
/// The minimum length of a window, unless it is a version's first.
const MIN_TIME: Duration = Duration::from_secs(4);

/// How far behind an agent's metrics may be: the scrape interval and a margin.
pub(super) const LAG: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub(super) struct Window {
    growth: Growth,
    /// When the window began, or `None` until the controller has seen the workflow at rest.
    since: Option<Instant>,
    /// When the window first had enough runs.
    full_at: Option<Instant>,
    /// The time before which rounds are left out, since they partly measure the previous plan.
    pub opens_at: Option<Instant>,
}

impl Window {
    pub fn beginning_at(now: Instant) -> Self {
        Self { since: Some(now), ..Self::default() }
    }

    pub fn opening_at(time: Instant) -> Self {
        Self { opens_at: Some(time), ..Self::default() }
    }

    /// Adds a round. Once the window is complete, returns its growth and length, and begins the
    /// next.
    pub fn add(
        &mut self,
        growth: Growth,
        now: Instant,
        plan_age: Duration,
        is_first: bool,
    ) -> Option<(Growth, Duration)> {
        if self.opens_at.is_some_and(|at| now < at) || self.growth.is_empty() && growth.is_empty() {
            *self = Self { opens_at: self.opens_at, ..Self::beginning_at(now) };
            return None;
        }
        self.growth.add(growth);
        if self.growth.runs() < MIN_RUNS {
            return None;
        }
        let time = self.since.map_or(plan_age, |since| now - since);
        // No more runs may come, so the first window waits until every agent has reported its part
        // of these.
        let full_for = now - *self.full_at.get_or_insert(now);
        let is_complete = if is_first { full_for >= LAG } else { time >= MIN_TIME };
        is_complete.then(|| (std::mem::replace(self, Self::beginning_at(now)).growth, time))
    }
}
