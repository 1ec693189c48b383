//! Lets instances' tasks poll for answers while their shard's driver is polling too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The longest that anything polls before it sleeps.
pub const POLL_WINDOW: Duration = Duration::from_micros(200);

/// Whether the driver is polling for events instead of sleeping.
#[derive(Clone, Default)]
pub struct Polling(Arc<AtomicBool>);

impl Polling {
    pub fn set(&self, is_on: bool) {
        self.0.store(is_on, Ordering::Relaxed);
    }

    pub(crate) fn may_go_on(&self, began: Instant) -> bool {
        self.0.load(Ordering::Relaxed) && began.elapsed() < POLL_WINDOW
    }
}
