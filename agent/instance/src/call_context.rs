//! What a function is told of its call.

use std::fmt::{self, Display};
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use levada_engine::Call;
use levada_workflow::Workflow;

pub(crate) struct CallContext<'a> {
    pub call: &'a Call,
    pub step: &'a str,
    /// When the call times out, as the time since 1970.
    pub deadline: Duration,
}

impl<'a> CallContext<'a> {
    pub fn new(workflow: &'a Workflow, call: &'a Call) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self {
            call,
            step: &workflow.graph.op(call.place.op).label,
            deadline: now.saturating_add(call.timeout),
        }
    }

    /// Appends the context as JSON. Ids and the labels of calls are plain ASCII, so they need no
    /// escapes.
    pub fn put_json(&self, out: &mut Vec<u8>) {
        let Self { call: Call { run, attempt, .. }, step, .. } = self;
        let (deadline, id) = (self.deadline_seconds(), self.call_id());
        _ = write!(out, r#"{{"run_id":"{run}","step":"{step}","attempt":{attempt},"#);
        _ = write!(out, r#""deadline":{deadline},"call_id":"{id}","serial":{}}}"#, self.call.id.0);
    }

    pub fn call_id(&self) -> impl Display {
        self.call.call_id(self.step)
    }

    pub fn deadline_seconds(&self) -> impl Display {
        fmt::from_fn(|f| {
            write!(f, "{}.{:06}", self.deadline.as_secs(), self.deadline.subsec_micros())
        })
    }
}
