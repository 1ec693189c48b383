//! The values of secrets that this node has given to instances. A function may have returned one, so
//! it must be masked for as long as its run is kept, even once the secret has another value.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use levada_instance::{EVERY_WORKFLOW, GivenSecret};
use levada_system::{Sealer, blocking, stored};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The most values of one secret that are remembered. The oldest goes first.
const MAX_VALUES: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    name: String,
    revision: u64,
    sealed: String,
    workflows: BTreeSet<String>,
    /// When this node noticed that the secret had another value, or none.
    replaced_at: Option<SystemTime>,
}

pub(super) struct GivenSecrets {
    sealer: Sealer,
    /// Oldest first.
    entries: Mutex<Vec<Entry>>,
    file: Option<tokio::sync::Mutex<PathBuf>>,
}

impl GivenSecrets {
    pub fn open(file: Option<PathBuf>, key: &[u8]) -> io::Result<Self> {
        let entries: Option<Vec<Entry>> = file.as_deref().map(stored::load).transpose()?.flatten();
        let entries = entries.unwrap_or_default().into();
        Ok(Self { sealer: Sealer::new(key), entries, file: file.map(Into::into) })
    }

    /// Notes that an instance of the workflow is about to get this value.
    pub async fn note(&self, name: &str, revision: u64, value: &str, workflow: &str) {
        let is_new = {
            let mut entries = self.entries.lock();
            let is_same = |entry: &Entry| {
                (entry.name == name && entry.revision == revision)
                    && self.sealer.open(name, &entry.sealed).is_some_and(|known| known == value)
            };
            let index = entries.iter().position(is_same).unwrap_or_else(|| {
                let own = (0..entries.len()).filter(|index| entries[*index].name == name);
                if let Some(oldest) = own.rev().nth(MAX_VALUES - 1) {
                    entries.remove(oldest);
                }
                let (name, sealed) = (name.to_owned(), self.sealer.seal(name, value));
                let workflows = BTreeSet::new();
                entries.push(Entry { name, revision, sealed, workflows, replaced_at: None });
                entries.len() - 1
            });
            entries[index].workflows.insert(workflow.to_owned())
        };
        if is_new {
            self.save().await;
        }
    }

    pub fn to(&self, workflows: &[String]) -> Vec<GivenSecret> {
        let is_wanted = |entry: &&Entry| {
            workflows.iter().any(|it| it == EVERY_WORKFLOW || entry.workflows.contains(it))
        };
        let entries = Vec::from_iter(self.entries.lock().iter().filter(is_wanted).cloned());
        let open = |Entry { name, revision, sealed, .. }| {
            Some(GivenSecret { value: self.sealer.open(&name, &sealed)?, name, revision })
        };
        entries.into_iter().filter_map(open).collect()
    }

    /// Forgets the values that have not been their secret's for `age`. `current` returns a secret's
    /// revision.
    pub async fn forget_replaced(&self, age: Duration, current: impl Fn(&str) -> Option<u64>) {
        let mut is_changed = false;
        self.entries.lock().retain_mut(|entry| {
            let is_replaced = current(&entry.name) != Some(entry.revision);
            if is_replaced != entry.replaced_at.is_some() {
                (entry.replaced_at, is_changed) = (is_replaced.then(SystemTime::now), true);
            }
            let is_old = entry.replaced_at.is_some_and(|at| at.elapsed().is_ok_and(|it| it > age));
            is_changed |= is_old;
            !is_old
        });
        if is_changed {
            self.save().await;
        }
    }

    async fn save(&self) {
        let Some(file) = &self.file else { return };
        let locked = file.lock().await;
        let (path, entries) = (locked.clone(), self.entries.lock().clone());
        if let Err(error) = blocking(move || stored::save(&path, &entries)).await {
            tracing::warn!("after a restart, replaced secrets may not be masked: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_latest_values_are_remembered_and_replaced_ones_expire() {
        let given = GivenSecrets::open(None, b"key").unwrap();
        for revision in (1..=40).chain([40]) {
            given.note("KEY", revision, &format!("value {revision}"), "job").await;
        }
        let revisions = |workflow: &str| {
            Vec::from_iter(given.to(&[workflow.into()]).iter().map(|secret| secret.revision))
        };
        given.forget_replaced(Duration::from_secs(3600), |_| Some(40)).await;
        assert_eq!((revisions("job"), revisions("other")), (Vec::from_iter(9..=40), vec![]));
        given.forget_replaced(Duration::ZERO, |_| Some(40)).await;
        assert_eq!(revisions("job"), [40]);
    }
}
