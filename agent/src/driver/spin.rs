//! Decides when the agent polls for the next event instead of sleeping: while events come in quick
//! succession. Waking a sleeping core takes longer than a whole hop.

use std::time::{Duration, Instant};

use levada_engine::Time;
use levada_instance::POLL_WINDOW;

/// The window while the gaps between events are just too long for the usual one, as they are when
/// each run waits for a commit.
const LONG_WINDOW: Duration = Duration::from_micros(700);
/// A yield that takes this long means that something else is computing on the core. A sleeping
/// thread would be woken ahead of that work, so polling pauses.
const CROWDED: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Spin {
    /// When the work on the latest event ended.
    waits_since: Time,
    window: Duration,
    /// True if the latest gap was one that polling could bridge.
    was_quick: bool,
    paused_until: Time,
}

impl Spin {
    /// Notes an event of a run, and the time for which the driver has worked on it.
    pub fn note_event(&mut self, came_at: Time, done_at: Time) {
        let gap = came_at.saturating_sub(std::mem::replace(&mut self.waits_since, done_at));
        self.window = if gap < POLL_WINDOW {
            self.window.max(POLL_WINDOW)
        } else if gap < LONG_WINDOW {
            LONG_WINDOW
        } else if self.was_quick {
            // The run that ends a lull is likely to be as quick as the one before it.
            POLL_WINDOW
        } else {
            Duration::ZERO
        };
        self.was_quick = gap < LONG_WINDOW;
    }

    pub fn is_on(&self, now: Time) -> bool {
        (self.paused_until..self.waits_since + self.window).contains(&now)
    }

    /// Lets anything else that waits for this core run, after a poll that found nothing.
    pub fn give_way(&mut self, now: Time) {
        let before = Instant::now();
        std::thread::yield_now();
        if before.elapsed() > CROWDED {
            self.paused_until = now + PAUSE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns for how many microseconds it polls after events with these gaps.
    fn polls_after(gaps: &[u64]) -> u64 {
        let (mut spin, mut now) = (Spin::default(), Time::from_secs(1));
        for gap in gaps {
            now += Duration::from_micros(*gap);
            spin.note_event(now, now);
        }
        (0..).find(|us| !spin.is_on(now + Duration::from_micros(*us))).unwrap()
    }

    #[test]
    fn it_polls_only_as_long_as_recent_gaps_make_worthwhile() {
        assert_eq!(polls_after(&[5000, 5000]), 0);
        assert_eq!(polls_after(&[5000, 10]), 200);
        assert_eq!(polls_after(&[10, 400, 10]), 700);
        assert_eq!(polls_after(&[10, 400, 5000]), 200);
        assert_eq!(polls_after(&[10, 400, 5000, 5000]), 0);
    }
}
