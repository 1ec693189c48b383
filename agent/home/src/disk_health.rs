//! What is wrong with the disk, and which new runs are refused for that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use levada_proto::RunId;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Disk {
    /// Why new durable runs are refused, if they are.
    pub trouble: Mutex<Option<String>>,
    /// The runs whose ends cannot be written, by workflow, each with the reason for refusing new
    /// runs.
    pub stuck: Mutex<BTreeMap<Arc<str>, BTreeMap<RunId, String>>>,
    /// Held while runs are cleared from the journal.
    pub clearing: tokio::sync::Mutex<()>,
    /// The number of times that room has been made.
    pub times_freed: AtomicU64,
}

impl Disk {
    pub fn refusal(&self, workflow: &str) -> Option<String> {
        let stuck = self.stuck.lock();
        let own = stuck.get(workflow).and_then(|runs| runs.values().next());
        self.trouble.lock().clone().or(own.cloned())
    }
}

/// A guard that keeps a workflow from taking new runs.
pub(crate) struct Stuck<'a> {
    pub disk: &'a Disk,
    pub workflow: Arc<str>,
    pub id: RunId,
}

impl Drop for Stuck<'_> {
    fn drop(&mut self) {
        let mut stuck = self.disk.stuck.lock();
        if let Some(runs) = stuck.get_mut(&self.workflow) {
            runs.remove(&self.id);
            if runs.is_empty() {
                stuck.remove(&self.workflow);
            }
        }
    }
}
