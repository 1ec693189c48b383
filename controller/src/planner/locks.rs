//! A lock for each workflow. Whoever changes a workflow's version or plan holds it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use levada_partition::Measurements;
use levada_proto::{NodeId, Offer};
use levada_workflow::Workflow;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::judge::Judge;
use super::window::Window;

/// The nodes that take work, each with what it offers.
pub(super) type WorkingNodes = Vec<(NodeId, Arc<Offer>)>;

/// What the planner knows of one workflow.
#[derive(Default)]
pub(crate) struct Planning {
    /// The active version's graph, once it has been needed.
    pub(super) workflow: Option<Arc<Workflow>>,
    pub measured: Option<Arc<Measurements>>,
    pub(super) judge: Judge,
    pub(super) window: Window,
    /// The nodes that took work when the plan was last checked.
    pub(super) nodes: WorkingNodes,
    /// When to try again, after a new plan could not be rolled out.
    pub(super) retry_at: Option<Instant>,
    /// The nodes that were there when that attempt began. A change of them ends the wait.
    pub(super) failed_with: WorkingNodes,
}

impl Planning {
    /// Starts over for a new version, and keeps only the measurements.
    pub fn begin_version(&mut self, workflow: Arc<Workflow>) {
        *self = Self {
            workflow: Some(workflow),
            measured: self.measured.take(),
            window: Window::beginning_at(Instant::now()),
            ..Self::default()
        };
    }
}

#[derive(Default)]
pub(super) struct Locks(parking_lot::Mutex<HashMap<String, Arc<Mutex<Planning>>>>);

/// The guard of a workflow's lock.
pub(crate) type Locked = OwnedMutexGuard<Planning>;

impl Locks {
    pub async fn lock(&self, workflow: &str) -> Locked {
        let lock = self.0.lock().entry(workflow.to_owned()).or_default().clone();
        lock.lock_owned().await
    }

    pub fn try_lock(&self, workflow: &str) -> Option<Locked> {
        self.0.lock().entry(workflow.to_owned()).or_default().clone().try_lock_owned().ok()
    }

    /// Forgets each workflow that is neither deployed nor locked.
    pub fn retain(&self, is_deployed: impl Fn(&str) -> bool) {
        self.0.lock().retain(|name, lock| Arc::strong_count(lock) > 1 || is_deployed(name));
    }
}

/// Returns true if another task waits for the lock.
pub(crate) fn is_awaited(locked: &Locked) -> bool {
    // The map has one reference, the holder one, and each waiter one.
    Arc::strong_count(OwnedMutexGuard::mutex(locked)) > 2
}
