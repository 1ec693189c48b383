//! Decides when the agent polls for the next event instead of sleeping: while events come in quick
//! succession. Waking a sleeping core takes longer than a whole hop.

use std::time::{Duration, Instant};

use levada_engine::Time;
use levada_instance::POLL_WINDOW;

/// A yield that takes this long means that something else is computing on the core. A sleeping
/// thread would be woken ahead of that work, so polling pauses.
const CROWDED: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Spin {
    last_event: Time,
    until: Time,
    paused_until: Time,
}

impl Spin {
    pub fn note_event(&mut self, now: Time) {
        if now - self.last_event < POLL_WINDOW && now >= self.paused_until {
            self.until = now + POLL_WINDOW;
        }
        self.last_event = now;
    }

    pub fn is_on(&self, now: Time) -> bool {
        now < self.until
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
