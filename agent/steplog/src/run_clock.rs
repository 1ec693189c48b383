//! A run's own clock, which starts at its acceptance and stands still from a failure to the
//! redrive.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Micros, Step};

/// For each redrive, the time since 1970 at which the clock would have read zero.
pub struct RunClock(BTreeMap<u32, Micros>);

impl RunClock {
    /// Builds the clock from a run's steps. The pause before a redrive is from the end of the last
    /// step before it to its own first step.
    pub fn new<'a>(accepted_at: Micros, steps: impl Iterator<Item = &'a Step<'a>>) -> Self {
        let mut spans: BTreeMap<u32, Range<Micros>> = BTreeMap::new();
        for step in steps {
            let span = spans.entry(step.redrive).or_insert(step.queued_at..0);
            *span = span.start.min(step.queued_at)..span.end.max(step.ended_at());
        }
        let (mut origins, mut origin, mut busy_until) = (BTreeMap::new(), accepted_at, accepted_at);
        for (redrive, span) in spans {
            if redrive > 0 {
                origin += span.start.saturating_sub(busy_until);
            }
            busy_until = busy_until.max(span.end);
            origins.insert(redrive, origin);
        }
        Self(origins)
    }

    /// Returns what the clock read when one of its steps was queued.
    pub fn start_of(&self, step: &Step) -> Micros {
        self.0.get(&step.redrive).map_or(0, |origin| step.queued_at.saturating_sub(*origin))
    }
}
