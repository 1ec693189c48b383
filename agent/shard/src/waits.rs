//! Times a run's `sleep`, `wait` and `workflow` steps, which no instance sees.

use std::sync::Arc;

use levada_engine::{Lineage, Place, Time, Wait};
use levada_proto::RunId;
use levada_proto::peer::RequestId;
use rustc_hash::FxHashMap;

/// What a step waits for. Unlike the engine's `Wait`, it keeps no value alive.
#[derive(Clone)]
pub enum WaitKind {
    Sleep,
    Signal(Arc<str>),
    Child { workflow: Arc<str>, input_bytes: u64 },
}

impl From<&Wait> for WaitKind {
    fn from(wait: &Wait) -> Self {
        match wait {
            Wait::Sleep(_) => Self::Sleep,
            Wait::Signal { name, .. } => Self::Signal(name.clone()),
            Wait::Child { workflow, input } => Self::Child {
                workflow: workflow.clone(),
                input_bytes: input.weight().total_bytes(),
            },
        }
    }
}

/// A step that is waiting, or has waited.
pub struct WaitRecord<V> {
    pub run: RunId,
    pub version: Arc<V>,
    pub place: Place,
    pub lineage: Lineage,
    pub kind: WaitKind,
    pub since: Time,
}

/// The waits under way, by the engine's number for each.
pub(crate) struct Waits<V> {
    runs: FxHashMap<u64, RunId>,
    by_run: FxHashMap<RunId, FxHashMap<u64, WaitRecord<V>>>,
}

impl<V> Waits<V> {
    pub fn new() -> Self {
        Self { runs: FxHashMap::default(), by_run: FxHashMap::default() }
    }

    pub fn insert(&mut self, request: RequestId, wait: WaitRecord<V>) {
        self.runs.insert(request.call, wait.run);
        self.by_run.entry(wait.run).or_default().insert(request.call, wait);
    }

    pub fn remove(&mut self, request: RequestId) -> Option<WaitRecord<V>> {
        let run = self.runs.remove(&request.call)?;
        let waits = self.by_run.get_mut(&run)?;
        let wait = waits.remove(&request.call);
        if waits.is_empty() {
            self.by_run.remove(&run);
        }
        wait
    }

    pub fn remove_run(&mut self, run: RunId) -> impl Iterator<Item = WaitRecord<V>> {
        self.by_run.remove(&run).into_iter().flatten().map(|(call, wait)| {
            self.runs.remove(&call);
            wait
        })
    }

    /// Counts the runs that have a step waiting.
    pub fn run_count(&self) -> usize {
        self.by_run.len()
    }

    pub fn of_run(&self, run: RunId) -> impl Iterator<Item = &WaitRecord<V>> {
        self.by_run.get(&run).into_iter().flat_map(FxHashMap::values)
    }
}
