//! How long to poll for the agent before sleeping. Waking takes longer than a short call.

use std::time::{Duration, Instant};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

const USUAL: Duration = Duration::from_micros(200);
/// For waits that are just too long for that, as they are when each run waits for a commit.
const LONG: Duration = Duration::from_micros(700);
/// To be off the core this long after yielding means that something is computing there. A sleeper
/// would be woken ahead of that, so polling pauses.
const CROWDED: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(100);
/// The least time between two moves off the agent's core.
const MOVE_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Patience {
    window: Duration,
    /// True if the latest wait was one that polling could bridge.
    was_quick: bool,
    paused_until: Instant,
    may_move_at: Instant,
}

impl Patience {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { window: Duration::ZERO, was_quick: false, paused_until: now, may_move_at: now }
    }

    /// Polls until `must_stop`, or for as long as recent waits make worthwhile.
    pub fn poll(&mut self, agent_core: usize, must_stop: impl Fn() -> bool) {
        let began = Instant::now();
        if self.window.is_zero() || began < self.paused_until {
            return;
        }
        // Two that poll on one core each get half of it, even though they yield.
        if began >= self.may_move_at && sched_getcpu() == agent_core {
            self.may_move_at = began + MOVE_INTERVAL;
            _ = leave_core(agent_core);
        }
        while !must_stop() && began.elapsed() < self.window {
            std::thread::yield_now();
        }
        if began.elapsed() > self.window + CROWDED {
            self.paused_until = Instant::now() + PAUSE;
        }
    }

    pub fn note_wait(&mut self, waited: Duration) {
        self.window = match waited {
            _ if waited < USUAL => self.window.max(USUAL),
            _ if waited < LONG => LONG,
            // The run that ends a lull is likely to be as quick as the one before it.
            _ if self.was_quick => USUAL,
            _ => Duration::ZERO,
        };
        self.was_quick = waited < LONG;
    }
}

/// Moves this thread to another core, if it may use one. The kernel stays free to move it back.
fn leave_core(core: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut others = allowed;
    others.unset(core);
    sched_setaffinity(None, &others)?;
    sched_setaffinity(None, &allowed)
}
