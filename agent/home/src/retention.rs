//! Ended runs in the order in which they will be forgotten.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use levada_proto::RunId;

use crate::record::Micros;

/// How long a client is given to fetch the output of a run that has just ended.
const GRACE: Micros = 60_000_000;
/// Failures leave one part in this many of a workflow's room to the successes of the last minute.
const FRESH_SHARE: u64 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

/// A run's place on a retention queue.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub workflow: &'a Arc<str>,
    pub id: RunId,
    pub ended_at: Micros,
    pub has_failed: bool,
}

/// Orders ended runs as a full disk drops them: successes before failures, and the oldest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    has_failed: bool,
    pub ended_at: Micros,
    pub id: RunId,
}

pub(crate) struct RetentionQueue {
    retention: Retention,
    /// The least that a run counts for. This bounds the number of runs.
    floor_bytes: u64,
    bytes: u64,
    /// Each workflow's successes, and then its failures.
    by_workflow: BTreeMap<Arc<str>, [Row; 2]>,
}

#[derive(Default)]
struct Row {
    bytes: u64,
    /// The runs' sizes, ordered by when the runs ended.
    runs: BTreeMap<(Micros, RunId), u64>,
}

impl Row {
    fn oldest(&self) -> Option<(Micros, RunId)> {
        self.runs.keys().next().copied()
    }
}

impl RetentionQueue {
    pub fn new(retention: Retention, floor_bytes: u64) -> Self {
        Self { retention, floor_bytes, bytes: 0, by_workflow: BTreeMap::new() }
    }

    pub fn add(&mut self, Place { workflow, id, ended_at, has_failed }: Place, bytes: u64) {
        let row =
            &mut self.by_workflow.entry(workflow.clone()).or_default()[usize::from(has_failed)];
        let bytes = bytes.max(self.floor_bytes);
        row.runs.insert((ended_at, id), bytes);
        row.bytes += bytes;
        self.bytes += bytes;
    }

    /// Removes a run, and returns what it counted for. That is 0 if it was not in the queue.
    pub fn remove(&mut self, Place { workflow, id, ended_at, has_failed }: Place) -> u64 {
        let Some(rows) = self.by_workflow.get_mut(workflow) else { return 0 };
        let row = &mut rows[usize::from(has_failed)];
        let bytes = row.runs.remove(&(ended_at, id)).unwrap_or(0);
        row.bytes -= bytes;
        self.bytes -= bytes;
        if rows.iter().all(|row| row.runs.is_empty()) {
            self.by_workflow.remove(workflow);
        }
        bytes
    }

    /// Returns the next run to forget, if the queue is too full. Room is made in the workflow that
    /// takes the most, so that a busy one costs no other its history, and there successes go first.
    pub fn over_size(&self, now: Micros) -> Option<RunId> {
        let all = (self.bytes > self.retention.bytes).then(|| self.by_workflow.values())?;
        let [successes, failures] = all.max_by_key(|rows| rows[0].bytes + rows[1].bytes)?;
        let is_fresh = |(ended_at, _): &(Micros, RunId)| now < ended_at + GRACE;
        let are_few = successes.runs.len() == 1
            || successes.bytes * FRESH_SHARE <= successes.bytes + failures.bytes;
        let success = successes.oldest().filter(|run| !(is_fresh(run) && are_few));
        let failure =
            || failures.oldest().filter(|run| !(is_fresh(run) && failures.runs.len() == 1));
        success.or_else(failure).map(|(_, id)| id)
    }

    /// Like `over_size`, for a queue of large runs, where each workflow's last success and last
    /// failure stay.
    pub fn over_size_but_the_last(&self) -> Option<RunId> {
        let all = (self.bytes > self.retention.bytes).then(|| self.by_workflow.values())?;
        let rows = all.flat_map(|rows| rows.iter().zip([false, true]));
        let spare = rows.filter(|(row, _)| row.runs.len() > 1);
        let (_, (_, id)) =
            spare.filter_map(|(row, has_failed)| Some((has_failed, row.oldest()?))).min()?;
        Some(id)
    }

    pub fn over_age(&self, now: Micros) -> impl Iterator<Item = RunId> {
        let is_old = move |(ended_at, _): &&(Micros, RunId)| {
            Duration::from_micros(now.saturating_sub(*ended_at)) >= self.retention.age
        };
        let rows = self.by_workflow.values().flatten();
        rows.flat_map(move |row| row.runs.keys().take_while(is_old)).map(|(_, id)| *id)
    }

    /// Returns the bytes that the queue's runs count for, which is no less than they take.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns the runs that rank after `after`, in order.
    pub fn ranked(&self, after: Option<Rank>) -> impl Iterator<Item = Rank> {
        let rows = self.by_workflow.values().flat_map(|rows| rows.iter().zip([false, true]));
        let rows = rows.filter(move |(_, has_failed)| {
            after.is_none_or(|after| after.has_failed <= *has_failed)
        });
        let ranked = rows.map(move |(row, has_failed)| {
            let after = after.filter(|after| after.has_failed == has_failed);
            let from = after.map_or(Unbounded, |after| Excluded((after.ended_at, after.id)));
            let runs = row.runs.range((from, Unbounded));
            runs.map(move |(&(ended_at, id), _)| Rank { has_failed, ended_at, id })
        });
        ranked.kmerge()
    }
}

#[cfg(test)]
mod tests {
    use levada_proto::NodeId;

    use super::*;

    /// A queue under test, in which each run ends at the microsecond of its serial.
    struct Rig {
        queue: RetentionQueue,
        runs: Vec<(Arc<str>, bool)>,
    }

    impl Rig {
        fn new() -> Self {
            let retention = Retention { age: Duration::from_secs(3600), bytes: 100 };
            Self { queue: RetentionQueue::new(retention, 10), runs: Vec::new() }
        }

        fn place(runs: &[(Arc<str>, bool)], serial: u64) -> Place<'_> {
            let (workflow, has_failed) = &runs[serial as usize];
            let id = RunId { home: NodeId(0), boot: 0, serial, nonce: 0 };
            Place { workflow, id, ended_at: serial, has_failed: *has_failed }
        }

        fn add(&mut self, count: usize, workflow: &str, has_failed: bool, bytes: u64) {
            for _ in 0..count {
                self.runs.push((workflow.into(), has_failed));
                self.queue.add(Self::place(&self.runs, self.runs.len() as u64 - 1), bytes);
            }
        }

        fn forgotten(&mut self, next: impl Fn(&RetentionQueue) -> Option<RunId>) -> Vec<u64> {
            let forget = || {
                let serial = next(&self.queue)?.serial;
                self.queue.remove(Self::place(&self.runs, serial));
                Some(serial)
            };
            std::iter::from_fn(forget).collect()
        }
    }

    #[test]
    fn a_busy_workflow_pushes_out_only_its_own_runs() {
        let mut rig = Rig::new();
        rig.add(1, "quiet", false, 1);
        rig.add(12, "busy", false, 1);
        assert_eq!(rig.forgotten(|queue| queue.over_size(13)), [1, 2, 3]);
        assert_eq!(Vec::from_iter(rig.queue.over_age(3_600_000_004).map(|id| id.serial)), [4, 0]);
    }

    #[test]
    fn successes_go_before_failures_but_not_before_they_can_be_fetched() {
        let mut rig = Rig::new();
        rig.add(10, "app", true, 1);
        rig.add(3, "app", false, 1);
        assert_eq!(rig.forgotten(|queue| queue.over_size(13)), [10, 11, 0]);
        rig.add(1, "app", true, 1);
        assert_eq!(rig.forgotten(|queue| queue.over_size(2 * GRACE)), [12]);
    }

    #[test]
    fn of_large_runs_the_last_success_and_the_last_failure_stay() {
        let mut rig = Rig::new();
        rig.add(2, "video", true, 1000);
        rig.add(2, "video", false, 1000);
        rig.add(1, "other", false, 1000);
        assert_eq!(rig.forgotten(RetentionQueue::over_size_but_the_last), [2, 0]);
    }
}
