//! What a client asks of a home: a new run, a signal or a redrive.

use std::sync::Arc;

use levada_proto::{Span, Value};
use levada_workflow::Queue;

use crate::host::{Host, Target};
use crate::key::Key;
use crate::record::Parent;

pub struct Request<H: Host> {
    pub target: Target<H::Version>,
    pub key: Option<Key>,
    pub parent: Option<Parent>,
    pub scheduled_at: Option<u64>,
    /// The parent of the run's span, if the run is traced.
    pub trace: Option<Span>,
    pub input: Value,
    /// What [`check_input`](crate::check_input) has returned.
    pub queue: Option<Queue>,
    /// True if nothing will be acknowledged before the run's end, so a short run need be written
    /// only then.
    pub is_awaited: bool,
    /// The input's share of the budget for request bodies. It is held until the run has ended.
    pub charge: Box<dyn Send + Sync>,
}

impl<H: Host> Request<H> {
    /// Makes the request for a run that no client waits for.
    pub fn new(target: Target<H::Version>, input: Value) -> Self {
        Self {
            target,
            key: None,
            parent: None,
            scheduled_at: None,
            trace: None,
            input,
            queue: None,
            is_awaited: false,
            charge: Box::new(()),
        }
    }
}

pub struct Signal {
    pub name: Arc<str>,
    pub key: Option<Key>,
    pub payload: Value,
}

#[derive(Clone, Default)]
pub struct Redrive {
    /// True to go on with the workflow's active version, and have child runs do so too.
    pub takes_latest: bool,
    /// The step that is done again, with all that follows it.
    pub from: Option<String>,
}
