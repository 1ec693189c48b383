//! Which runs a list should have.

use levada_proto::{Pattern, RunId};

use crate::record::{Head, Micros, Status};

#[derive(Default)]
pub struct Filter {
    pub workflow: Option<String>,
    /// Selects only the runs of workflows that match this.
    pub within: Option<Pattern>,
    pub status: Option<Status>,
    pub key: Option<String>,
    pub parent: Option<RunId>,
    /// Selects only the runs that come before this, by creation time and then id.
    pub before: Option<(Micros, RunId)>,
}

impl Filter {
    pub fn passes(&self, id: RunId, head: &Head, status: Status) -> bool {
        let has_key = |key: &str| head.key.as_ref().is_some_and(|own| *own.text == *key);
        self.before.is_none_or(|before| (head.created_at, id) < before)
            && self.has_workflow(&head.workflow)
            && self.status.is_none_or(|wanted| wanted == status)
            && self.parent.is_none_or(|id| head.parent.as_ref().is_some_and(|own| own.run == id))
            && self.key.as_deref().is_none_or(has_key)
    }

    pub fn has_workflow(&self, name: &str) -> bool {
        self.workflow.as_deref().is_none_or(|wanted| wanted == name)
            && self.within.as_ref().is_none_or(|within| within.matches(name))
    }
}
