//! Lets instances' tasks poll for answers while their shard's driver is polling too.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

/// How long anything usually polls before it sleeps.
pub const POLL_WINDOW: Duration = Duration::from_micros(200);
/// How long a task may keep the thread to itself while it polls. The quickest calls end within it.
const CLOSE_WINDOW: Duration = Duration::from_micros(15);

/// How a driver waits for events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Sleeping,
    Polling,
    /// Polling, for the answer to its only call.
    PollingForOne,
}

/// A driver's way of waiting, as its instances' tasks see it.
#[derive(Clone, Default)]
pub struct Polling(Arc<AtomicU8>);

impl Polling {
    pub fn set(&self, wait: Wait) {
        self.0.store(wait as u8, Ordering::Relaxed);
    }

    pub(crate) fn may_go_on(&self, began: Instant) -> bool {
        self.0.load(Ordering::Relaxed) != Wait::Sleeping as u8 && began.elapsed() < POLL_WINDOW
    }

    /// True if the task may look again at once. A turn of the other tasks takes two system calls.
    pub(crate) fn may_keep_thread(&self, began: Instant) -> bool {
        self.0.load(Ordering::Relaxed) == Wait::PollingForOne as u8
            && began.elapsed() < CLOSE_WINDOW
    }
}
