//! Decides, from the latency of one window of runs after another, when a workflow gets a new plan.
//! It has no I/O or clock.

use std::time::{Duration, Instant};

use levada_proto::{Group, Plan};

/// The ratio of two latencies that counts as a real difference, if it lasts two windows.
const MARGIN: f64 = 1.25;

/// How long a plan that was taken back may not be tried again.
const BAN: Duration = Duration::from_secs(600);

/// The mean latency and the rate of the runs in one window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    pub seconds: f64,
    pub runs_per_second: f64,
}

/// Why a workflow gets a new plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Measured,
    Regression,
    TakenBack,
    Nodes,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Measured, Self::Regression, Self::TakenBack, Self::Nodes];

    pub fn label(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Regression => "regression",
            Self::TakenBack => "taken_back",
            Self::Nodes => "nodes",
        }
    }

    pub fn sentence(self) -> &'static str {
        match self {
            Self::Measured => "its first runs were measured",
            Self::Regression => "its latency regressed",
            Self::TakenBack => "the last plan measured worse, and was taken back",
            Self::Nodes => "nodes came or went",
        }
    }
}

#[derive(Default)]
pub(super) struct Judge {
    /// True once a plan has been computed from this version's own runs.
    pub has_measured: bool,
    /// The current plan's usual latency.
    baseline: Option<f64>,
    /// The previous window's reading under the current plan.
    last: Option<Reading>,
    /// The previous plan, its last reading and why it was replaced. They are kept until the current
    /// plan has a baseline.
    before: Option<(Plan, Reading, Reason)>,
    /// The groups of the plan that was taken back, and when its ban ends.
    banned: Option<(Vec<Group>, Instant)>,
    /// The groups of a plan that was taken back to no avail, and so is never taken back again.
    never_take_back: Option<Vec<Group>>,
    /// The end of the cooling-off time, before which a regression gets no new plan.
    quiet_until: Option<Instant>,
}

impl Judge {
    /// Takes a window's reading, and returns a plan to change to, if any. `propose` runs the
    /// partitioner.
    pub fn handle_window(
        &mut self,
        reading: Reading,
        now: Instant,
        current: &Plan,
        propose: impl FnOnce() -> Plan,
    ) -> Option<(Plan, Reason)> {
        let last = self.last.replace(reading);
        if !std::mem::replace(&mut self.has_measured, true) {
            let plan = propose();
            let is_different =
                plan.groups != current.groups || current.explanation.estimated_seconds.is_none();
            return is_different.then_some((plan, Reason::Measured));
        }
        let last = last?;
        let (low, high) = (last.seconds.min(reading.seconds), last.seconds.max(reading.seconds));
        let banned = self.banned.clone().filter(|(_, until)| now < *until);
        let is_fresh = |plan: &Plan| {
            plan.groups != current.groups && banned.as_ref().is_none_or(|ban| ban.0 != plan.groups)
        };

        let Some(baseline) = self.baseline else {
            self.baseline = Some((low + high) / 2.0);
            let (earlier, then, why) = self.before.take()?;
            if why == Reason::TakenBack {
                // If going back did not help, it was the work that had changed and not the plan.
                if high * MARGIN < then.seconds {
                    return None;
                }
                self.never_take_back = self.banned.take().map(|(groups, _)| groups);
                return Some((propose(), Reason::Regression))
                    .filter(|(plan, _)| plan.groups != current.groups);
            }
            // A higher rate of runs would explain a higher latency.
            let is_worse = low > then.seconds * MARGIN
                && reading.runs_per_second < then.runs_per_second * MARGIN;
            if !is_worse || earlier.groups == current.groups {
                return None;
            }
            return match propose() {
                plan if is_fresh(&plan) => Some((plan, Reason::Regression)),
                _ if self.never_take_back.as_ref() == Some(&current.groups) => None,
                _ => Some((earlier, Reason::TakenBack)),
            };
        };
        if high * MARGIN < baseline {
            self.baseline = Some(high);
        }
        if low <= baseline * MARGIN || self.quiet_until.is_some_and(|until| now < until) {
            return None;
        }
        // The baseline stays, so a plan is looked for in each window until the latency is back.
        Some((propose(), Reason::Regression)).filter(|(plan, _)| is_fresh(plan))
    }

    /// Notes that another plan has taken the place of `replaced`.
    pub fn changed(&mut self, replaced: Plan, reason: Reason, now: Instant, cooling_off: Duration) {
        if reason == Reason::TakenBack {
            self.banned = Some((replaced.groups.clone(), now + BAN));
        }
        let last = self.last.take().filter(|_| reason != Reason::Nodes);
        self.before = last.map(|reading| (replaced, reading, reason));
        self.baseline = None;
        self.quiet_until = now.checked_add(cooling_off);
    }
}

#[cfg(test)]
mod tests {
    use levada_proto::NodeId;

    use super::*;

    /// Runs a judge, and returns each change of plan with its window. A plan is known by one
    /// number. `world` gives, for a window and the plan in force, the latency and the plan that the
    /// partitioner would propose.
    fn changes(
        windows: u32,
        mut world: impl FnMut(u32, u16) -> (f64, u16),
    ) -> Vec<(u32, u16, Reason)> {
        let plan = |number| {
            let group = Group { steps: Vec::new(), nodes: vec![NodeId(number)], spread: None };
            Plan { groups: vec![group], ..Plan::default() }
        };
        let (mut judge, mut current, start) = (Judge::default(), plan(0), Instant::now());
        let change = |window: u32| {
            let now = start + Duration::from_secs(4) * window;
            let (seconds, best) = world(window, current.groups[0].nodes[0].0);
            let (next, reason) = judge.handle_window(
                Reading { seconds, runs_per_second: 10.0 },
                now,
                &current,
                || plan(best),
            )?;
            judge.changed(
                std::mem::replace(&mut current, next),
                reason,
                now,
                Duration::from_secs(20),
            );
            Some((window, current.groups[0].nodes[0].0, reason))
        };
        (0..windows).filter_map(change).collect()
    }

    #[test]
    fn a_lasting_regression_gets_a_new_plan_and_a_spike_does_not() {
        let world = |window: u32, plan: u16| match (window, plan) {
            (10, _) | (20.., 1) => (5.0, 2),
            (..20, _) => (1.0, 1),
            _ => (1.0, 2),
        };
        assert_eq!(changes(100, world), [(0, 1, Reason::Measured), (21, 2, Reason::Regression)]);
    }

    #[test]
    fn noise_moves_nothing_even_if_the_model_wavers() {
        let world = |window: u32, _| {
            ([1.0, 1.2, 0.85, 1.6, 0.9][window as usize % 5], 1 + (window % 2) as u16)
        };
        assert_eq!(changes(1000, world), [(0, 1, Reason::Measured)]);
    }

    #[test]
    fn a_new_plan_waits_out_the_cooling_off() {
        let world = |window: u32, plan: u16| {
            if window > 2 && plan < 2 { (5.0, 2) } else { (1.0, plan.max(1)) }
        };
        assert_eq!(changes(100, world), [(0, 1, Reason::Measured), (5, 2, Reason::Regression)]);
    }

    #[test]
    fn a_plan_that_measures_worse_is_taken_back_for_good() {
        let world = |window: u32, plan: u16| {
            (if plan == 1 || (50..60).contains(&window) { 2.0 } else { 1.0 }, 1)
        };
        assert_eq!(changes(1000, world), [(0, 1, Reason::Measured), (2, 0, Reason::TakenBack)]);
    }

    #[test]
    fn a_plan_that_was_blamed_for_heavier_work_returns_and_stays() {
        let world = |window: u32, _| (2f64.powi(window.min(8) as i32), 1);
        let expected =
            [(0, 1, Reason::Measured), (2, 0, Reason::TakenBack), (4, 1, Reason::Regression)];
        assert_eq!(changes(1000, world), expected);
    }
}
