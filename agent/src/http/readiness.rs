//! Gives a balancer time to see that the agent is stopping, before any request is refused.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Checks that come closer together than this count as one.
const LEAST_GAP: Duration = Duration::from_millis(500);
/// How long a check is remembered.
const MEMORY: Duration = Duration::from_secs(120);
/// Balancers usually act on this many failed checks in a row.
const CHECKS: u32 = 3;
const SHORTEST_NOTICE: Duration = Duration::from_secs(5);
const LONGEST_NOTICE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Readiness(Mutex<State>);

#[derive(Default)]
struct State {
    checks: VecDeque<Instant>,
    is_stopping: bool,
}

impl Readiness {
    /// Notes a request for `/readyz`. Returns false if the agent is about to stop.
    pub fn check(&self, now: Instant) -> bool {
        let State { checks, is_stopping } = &mut *self.0.lock();
        if checks.back().is_none_or(|last| now - *last >= LEAST_GAP) {
            checks.retain(|check| now - *check < MEMORY);
            checks.push_back(now);
        }
        !*is_stopping
    }

    /// Fails all checks from now on. Returns how long whoever makes them needs to act on that.
    pub fn give_notice(&self, now: Instant) -> Duration {
        let State { checks, is_stopping } = &mut *self.0.lock();
        *is_stopping = true;
        checks.retain(|check| now - *check < MEMORY);
        if checks.len() < CHECKS as usize {
            return Duration::ZERO;
        }
        let gaps = checks.iter().zip(checks.iter().skip(1)).map(|(first, next)| *next - *first);
        let longest = gaps.rev().take(2 * CHECKS as usize).max().unwrap_or_default();
        (longest * CHECKS + LEAST_GAP).clamp(SHORTEST_NOTICE, LONGEST_NOTICE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notice_covers_three_checks_and_is_none_where_nobody_checks() {
        let notice_after = |checks: &[u64], stop: u64| {
            let (readiness, start) = (Readiness::default(), Instant::now());
            let at = |seconds| start + Duration::from_secs(seconds);
            checks.iter().for_each(|second| assert!(readiness.check(at(*second))));
            let notice = readiness.give_notice(at(stop));
            assert!(!readiness.check(at(stop)));
            notice.as_secs()
        };
        assert_eq!(notice_after(&[0, 0, 0, 0], 1), 0);
        assert_eq!(notice_after(&[0, 1, 2], 200), 0);
        assert_eq!(notice_after(&[0, 1, 2], 3), 5);
        assert_eq!(notice_after(&[0, 1, 5, 6, 10, 11], 12), 12);
        assert_eq!(notice_after(&[0, 30, 60], 61), 30);
    }
}
