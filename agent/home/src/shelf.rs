//! Ended runs in the order in which they will be forgotten.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::RunId;

use crate::Micros;

/// A workflow's only run stays this long whatever its size, so that its output can be fetched.
const GRACE: Micros = 60_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

pub(crate) struct Shelf {
    retention: Retention,
    /// What a run counts for at least. This bounds their number.
    floor_bytes: u64,
    bytes: u64,
    by_workflow: BTreeMap<Arc<str>, Row>,
}

#[derive(Default)]
struct Row {
    bytes: u64,
    /// Their sizes, by when they ended.
    runs: BTreeMap<(Micros, RunId), u64>,
}

impl Shelf {
    pub fn new(retention: Retention, floor_bytes: u64) -> Self {
        Self { retention, floor_bytes, bytes: 0, by_workflow: BTreeMap::new() }
    }

    pub fn add(&mut self, workflow: &Arc<str>, id: RunId, ended_at: Micros, bytes: u64) {
        let (row, bytes) =
            (self.by_workflow.entry(workflow.clone()).or_default(), bytes.max(self.floor_bytes));
        row.runs.insert((ended_at, id), bytes);
        row.bytes += bytes;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, workflow: &str, id: RunId, ended_at: Micros) {
        let Some(row) = self.by_workflow.get_mut(workflow) else { return };
        let bytes = row.runs.remove(&(ended_at, id)).unwrap_or(0);
        row.bytes -= bytes;
        self.bytes -= bytes;
        if row.runs.is_empty() {
            self.by_workflow.remove(workflow);
        }
    }

    /// Room is made in the workflow that takes the most, so that a busy one costs no other its history.
    pub fn over_size(&self, now: Micros) -> Option<RunId> {
        let rows = (self.bytes > self.retention.bytes).then(|| self.by_workflow.values())?;
        let row = rows.max_by_key(|row| row.bytes)?;
        let &(ended_at, oldest) = row.runs.keys().next()?;
        (row.runs.len() > 1 || ended_at + GRACE <= now).then_some(oldest)
    }

    pub fn over_age(&self, now: Micros) -> Vec<RunId> {
        let is_old = |(ended_at, _): &&(Micros, RunId)| {
            Duration::from_micros(now.saturating_sub(*ended_at)) >= self.retention.age
        };
        let old = self.by_workflow.values().flat_map(|row| row.runs.keys().take_while(is_old));
        old.map(|(_, id)| *id).collect()
    }
}

#[cfg(test)]
mod tests {
    use levada_proto::NodeId;

    use super::*;

    fn id(serial: u64) -> RunId {
        RunId { home: NodeId(0), boot: 0, serial }
    }

    fn shelf() -> Shelf {
        Shelf::new(Retention { age: Duration::from_secs(3600), bytes: 100 }, 10)
    }

    #[test]
    fn a_busy_workflow_pushes_out_only_its_own_runs() {
        let mut shelf = shelf();
        shelf.add(&"quiet".into(), id(0), 0, 1);
        let mut forgotten = Vec::new();
        for serial in 1..=12 {
            shelf.add(&"busy".into(), id(serial), serial, 1);
            forgotten
                .extend(shelf.over_size(serial).inspect(|id| shelf.remove("busy", *id, id.serial)));
        }
        assert_eq!(forgotten, [1, 2, 3].map(id));
        assert_eq!(shelf.over_age(3_600_000_004), [4, 0].map(id));
    }

    #[test]
    fn a_run_larger_than_the_shelf_stays_for_a_minute_and_costs_no_other() {
        let mut shelf = shelf();
        shelf.add(&"small".into(), id(0), 0, 1);
        shelf.add(&"large".into(), id(1), 5, 1000);
        assert_eq!([GRACE, GRACE + 5].map(|now| shelf.over_size(now)), [None, Some(id(1))]);
    }
}
