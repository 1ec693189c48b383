//! Cuts long work into pieces, since the home shares its thread with every run.

use std::time::Duration;

use tokio::task::yield_now;
use tokio::time::Instant;

/// The most runs that are read, added or forgotten while history is locked once.
pub(crate) const PAGE: usize = 512;
const TIME_SLICE: Duration = Duration::from_millis(1);

/// Yields by time, for a loop whose iterations differ much in cost.
pub(crate) struct Pacer(Instant);

impl Pacer {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// Lets other tasks run if a time slice has passed since it last did.
    pub async fn pace(&mut self) {
        if self.0.elapsed() >= TIME_SLICE {
            yield_now().await;
            self.0 = Instant::now();
        }
    }
}

const FIRST_RETRY: Duration = Duration::from_millis(100);
pub(crate) const LAST_RETRY: Duration = Duration::from_secs(3);

pub(crate) fn retry_delays() -> impl Iterator<Item = Duration> + Send {
    std::iter::successors(Some(FIRST_RETRY), |delay| Some((*delay * 2).min(LAST_RETRY)))
}
