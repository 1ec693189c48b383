//! Waking a sleeping core takes longer than a whole hop. So while events come in quick succession,
//! the agent polls for the next one instead of sleeping.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use levada_engine::Time;

/// The longest that it polls, and the longest gap between events that counts as quick.
const WINDOW: Duration = Duration::from_micros(200);

/// To be off the core this long after yielding means that something is computing there. A sleeper
/// would be woken ahead of that, so polling pauses.
const CROWDED: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(100);

/// Whether the scheduler is polling. If so, other tasks may poll for what they wait for.
#[derive(Clone, Default)]
pub(crate) struct Polling(Arc<AtomicBool>);

impl Polling {
    pub fn may_go_on(&self, began: Instant) -> bool {
        self.0.load(Ordering::Relaxed) && began.elapsed() < WINDOW
    }

    pub(super) fn set(&self, is_on: bool) {
        self.0.store(is_on, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub(super) struct Spin {
    last_event: Time,
    until: Time,
    paused_until: Time,
}

impl Spin {
    pub fn note_event(&mut self, now: Time) {
        if now - self.last_event < WINDOW && now >= self.paused_until {
            self.until = now + WINDOW;
        }
        self.last_event = now;
    }

    pub fn is_on(&self, now: Time) -> bool {
        now < self.until
    }

    /// After a poll that found nothing: lets anything else that waits for this core run.
    pub fn give_way(&mut self, now: Time) {
        let before = Instant::now();
        std::thread::yield_now();
        if before.elapsed() > CROWDED {
            self.paused_until = now + PAUSE;
        }
    }
}
