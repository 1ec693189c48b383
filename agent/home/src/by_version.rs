//! An index of the runs that may still need their version: the unfinished and the redrivable ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_proto::control::KeptRuns;
use levada_proto::{Durability, RunId};

use crate::record::{Head, Status};

#[derive(Default)]
pub(crate) struct ByVersion(BTreeMap<Arc<str>, Runs>);

/// The runs of one version. Each is in one of the sets.
#[derive(Default)]
struct Runs {
    /// Unfinished runs whose durability is `none`.
    volatile: BTreeSet<RunId>,
    /// The other unfinished runs.
    recoverable: BTreeSet<RunId>,
    redrivable: BTreeSet<RunId>,
}

impl Runs {
    fn set_for(&mut self, head: &Head) -> &mut BTreeSet<RunId> {
        match (head.ended, head.durability) {
            (Some(_), _) => &mut self.redrivable,
            (None, Durability::None) => &mut self.volatile,
            (None, _) => &mut self.recoverable,
        }
    }

    fn has_durable(&self) -> bool {
        !self.recoverable.is_empty() || !self.redrivable.is_empty()
    }
}

/// True if the run is unfinished or can be redriven.
fn may_run(head: &Head) -> bool {
    head.ended.is_none_or(|ended| {
        ended.status != Status::Succeeded && head.durability != Durability::None
    })
}

impl ByVersion {
    pub fn insert(&mut self, id: RunId, head: &Head) {
        if may_run(head) {
            self.0.entry(head.version.clone()).or_default().set_for(head).insert(id);
        }
    }

    pub fn remove(&mut self, id: RunId, head: &Head) {
        if may_run(head)
            && let Some(runs) = self.0.get_mut(&head.version)
        {
            runs.set_for(head).remove(&id);
            if runs.volatile.is_empty() && !runs.has_durable() {
                self.0.remove(&head.version);
            }
        }
    }

    /// True if a run is under way that a restart would lose.
    pub fn has_volatile(&self) -> bool {
        self.0.values().any(|runs| !runs.volatile.is_empty())
    }

    /// Returns the durable runs that are unfinished.
    pub fn recoverable(&self) -> impl Iterator<Item = RunId> {
        self.0.values().flat_map(|runs| &runs.recoverable).copied()
    }

    pub fn versions(&self) -> BTreeSet<Arc<str>> {
        self.0.keys().cloned().collect()
    }

    /// Returns the versions that a recovery or a redrive may load.
    pub fn durable_versions(&self) -> BTreeSet<Arc<str>> {
        let durable = self.0.iter().filter(|(_, runs)| runs.has_durable());
        durable.map(|(version, _)| version.clone()).collect()
    }

    /// Returns the newest of a version's runs that can be redriven.
    pub fn newest_redrivable(&self, version: &str) -> Option<RunId> {
        self.0.get(version)?.redrivable.last().copied()
    }

    /// Counts the runs of the wanted versions.
    pub fn count(&self, is_wanted: impl Fn(&str) -> bool) -> KeptRuns {
        let mut kept = KeptRuns::default();
        for (_, runs) in self.0.iter().filter(|(version, _)| is_wanted(version)) {
            kept.unfinished.add_all(runs.recoverable.iter().rev().copied());
            kept.unfinished.add_all(runs.volatile.iter().rev().copied());
            kept.redrivable.add_all(runs.redrivable.iter().rev().copied());
        }
        kept
    }
}
