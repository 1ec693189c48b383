//! Measures how long the threads that serve runs are kept from their other tasks.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::Gauge;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

/// The period of the timer by whose lateness a pause is seen. A pause may read this much too short.
const INTERVAL: Duration = Duration::from_millis(10);
/// The period once no run has had an event for this long. A quick timer would triple the CPU time of
/// an idle agent.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A pause is shown for at least this long, and at most twice that.
const SHOWN_FOR: Duration = Duration::from_secs(60);

/// Keeps a gauge at the longest recent pause of any thread.
pub(crate) struct Pauses {
    gauge: Gauge,
    by_thread: Mutex<Vec<Duration>>,
}

impl Pauses {
    pub fn new(gauge: Gauge, threads: usize) -> Arc<Self> {
        Arc::new(Self { gauge, by_thread: vec![Duration::ZERO; threads].into() })
    }

    fn show(&self, thread: usize, pause: Duration) {
        let mut by_thread = self.by_thread.lock();
        by_thread[thread] = pause;
        self.gauge.set(by_thread.iter().copied().fold(pause, Duration::max).as_secs_f64());
    }

    /// Watches the thread that polls this. `activity` is notified of each event of a run there.
    pub async fn watch(self: Arc<Self>, thread: usize, activity: Arc<Notify>) {
        let (mut earlier, mut idle_at) = (Duration::ZERO, Instant::now());
        loop {
            let (ends_at, mut longest) = (Instant::now() + SHOWN_FOR, Duration::ZERO);
            while let now = Instant::now()
                && now < ends_at
            {
                let due = now + if now < idle_at { INTERVAL } else { IDLE_INTERVAL };
                if now < idle_at {
                    sleep_until(due).await;
                } else if timeout_at(due, activity.notified()).await.is_ok() {
                    idle_at = Instant::now() + IDLE_INTERVAL;
                }
                longest = longest.max(due.elapsed());
                self.show(thread, longest.max(earlier));
            }
            earlier = longest;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_is_shown_for_a_minute_or_two() {
        let (gauge, activity) = (Gauge::new("any", "any").unwrap(), Arc::new(Notify::new()));
        let pauses = Pauses::new(gauge.clone(), 2);
        tokio::spawn(pauses.clone().watch(0, activity.clone()));
        // A thread with no run does not hide the pause of another.
        tokio::spawn(pauses.watch(1, Arc::default()));
        sleep(Duration::from_millis(50_100)).await;
        assert!(gauge.get() < 0.002);
        activity.notify_one();
        sleep(Duration::from_millis(25)).await;
        advance(Duration::from_millis(300)).await;
        sleep(SHOWN_FOR).await;
        assert!((0.289..=0.3).contains(&gauge.get()));
        sleep(SHOWN_FOR + 3 * IDLE_INTERVAL).await;
        assert!(gauge.get() < 0.002);
    }
}
