//! Measures how much of its slow calls a function spends waiting, for `levada plan`.

use std::fs::read_to_string;
use std::time::{Duration, Instant};

/// Quicker calls would gain little from sharing an instance, and are not measured.
const SLOW_CALL: Duration = Duration::from_millis(20);
/// How much of calls' time one measurement covers. The kernel counts in hundredths of a second.
const WINDOW: Duration = Duration::from_secs(1);

pub(crate) struct Waiting {
    pid: Option<u32>,
    /// The instance's busy time when the window began, and its calls' time since.
    window: Option<(Duration, Duration)>,
}

impl Waiting {
    pub fn new(pid: Option<u32>) -> Self {
        Self { pid, window: None }
    }

    /// Returns the percentage of a window that was spent waiting, if this call ends one.
    pub fn after_call(&mut self, began: Instant) -> Option<i64> {
        let took = began.elapsed();
        let Some((before, calls)) = &mut self.window else {
            if took >= SLOW_CALL {
                self.window = Some((busy_time(self.pid?)?, Duration::ZERO));
            }
            return None;
        };
        *calls += took;
        if *calls < WINDOW {
            return None;
        }
        let busy = busy_time(self.pid?).map_or(*calls, |now| now.saturating_sub(*before));
        let share = calls.saturating_sub(busy).div_duration_f64(*calls);
        self.window = None;
        Some((share * 100.0) as i64)
    }
}

/// Returns how long a process and its ended children have run, and it has queued for a core. None
/// while it has children, whose work would look like waiting.
fn busy_time(pid: u32) -> Option<Duration> {
    let read = |file: &str| read_to_string(format!("/proc/{pid}/{file}")).ok();
    read(&format!("task/{pid}/children")).filter(String::is_empty)?;
    let stat = read("stat")?;
    let ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4).flat_map(str::parse::<u64>);
    let queued = read("schedstat").and_then(|it| it.split(' ').nth(1)?.parse().ok());
    Some(Duration::from_millis(ticks.sum::<u64>() * 10) + Duration::from_nanos(queued.unwrap_or(0)))
}
