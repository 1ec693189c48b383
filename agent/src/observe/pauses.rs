//! Measures how long the thread that serves runs is kept from its other tasks.

use std::time::Duration;

use prometheus::Gauge;
use tokio::time::{Instant, sleep_until};

/// The timer's interval. A pause is seen by how late the timer fires, so it may read up to this
/// much too short.
const INTERVAL: Duration = Duration::from_millis(10);
/// A pause is shown for at least this long, and at most twice that.
const SHOWN_FOR: Duration = Duration::from_secs(60);

/// Keeps the gauge at the longest recent pause of the thread that polls this.
pub(crate) async fn watch_pauses(gauge: Gauge) {
    let mut earlier = Duration::ZERO;
    loop {
        let (ends_at, mut longest) = (Instant::now() + SHOWN_FOR, Duration::ZERO);
        while let due = Instant::now() + INTERVAL
            && due < ends_at
        {
            sleep_until(due).await;
            longest = longest.max(due.elapsed());
            gauge.set(longest.max(earlier).as_secs_f64());
        }
        earlier = longest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_is_shown_for_a_minute_or_two() {
        let gauge = Gauge::new("any", "any").unwrap();
        tokio::spawn(watch_pauses(gauge.clone()));
        tokio::time::sleep(Duration::from_secs(50)).await;
        assert!(gauge.get() < 0.002);
        tokio::time::advance(Duration::from_secs(3)).await;
        tokio::time::sleep(SHOWN_FOR).await;
        assert!((2.98..=3.0).contains(&gauge.get()));
        tokio::time::sleep(SHOWN_FOR).await;
        assert!(gauge.get() < 0.002);
    }
}
