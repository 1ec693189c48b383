//! The signals that a run waits for now.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::record::Micros;

/// The most waits that are shown for one run.
const SHOWN: usize = 100;

/// A `wait` step that is under way.
#[derive(Clone)]
pub struct Awaited {
    pub step: String,
    /// The index of each `foreach` around the step.
    pub items: Vec<u32>,
    pub signal: Arc<str>,
    /// When its `timeout` ends, if it has one.
    pub until: Option<Micros>,
}

/// A run's waits, by the keys of their steps.
#[derive(Default)]
pub(crate) struct AwaitedSignals(Mutex<BTreeMap<String, Awaited>>);

/// Takes a wait off the list when it is dropped.
pub(crate) struct Listing<'a>(&'a AwaitedSignals, &'a str);

impl AwaitedSignals {
    pub fn list<'a>(&'a self, key: &'a str, awaited: Awaited) -> Listing<'a> {
        self.0.lock().insert(key.to_owned(), awaited);
        Listing(self, key)
    }

    pub fn first(&self) -> Vec<Awaited> {
        let mut first = Vec::from_iter(self.0.lock().values().take(SHOWN).cloned());
        first.sort_by(|one, other| (&one.step, &one.items).cmp(&(&other.step, &other.items)));
        first
    }
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(self.1);
    }
}
