//! How long each row measures for.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

static IS_QUICK: AtomicBool = AtomicBool::new(false);

pub fn set_quick(is_quick: bool) {
    IS_QUICK.store(is_quick, Relaxed);
}

pub fn pick<T>(full: T, quick: T) -> T {
    if IS_QUICK.load(Relaxed) { quick } else { full }
}

/// A tenth of that under `--quick`.
pub fn seconds(full: f64) -> Duration {
    Duration::from_secs_f64(pick(full, full / 10.0))
}
