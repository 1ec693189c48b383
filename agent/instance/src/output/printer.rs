//! The source of printed lines, and where they go.

use std::sync::Arc;

use levada_engine::{Call, Place};
use levada_proto::RunId;
use levada_steplog::StepLog;
use levada_workflow::Workflow;

use crate::mask::Mask;

/// Where the lines of all instances go.
#[derive(Clone)]
pub struct LogSink {
    pub step_log: Arc<StepLog>,
    /// True if lines also go to the daemon's log, and false if to the terminal.
    pub is_daemon: bool,
}

/// A process that prints.
pub(crate) struct Printer {
    pub sink: LogSink,
    pub workflow: Arc<Workflow>,
    /// Its function's name, or for an installer the file that it installs.
    pub name: String,
    pub mask: Mask,
}

/// The call to which lines belong.
#[derive(Clone)]
pub(crate) struct Author {
    pub run: RunId,
    pub place: Place,
    pub attempt: u32,
    pub redrive: u32,
}

impl Author {
    pub fn of(call: &Call) -> Self {
        Self {
            run: call.run,
            place: call.place.clone(),
            attempt: call.attempt,
            redrive: call.lineage.redrives,
        }
    }
}
