//! What each group of routes is given of the agent.

use std::sync::Arc;
use std::time::Duration;

use levada_memory::MemoryManager;
use tokio_util::sync::CancellationToken;

use super::budget::InputBudget;
use super::masks::Masks;
use super::nodes::Nodes;
use super::readiness::Readiness;
use crate::admission::Admission;
use crate::audit::AuditOutbox;
use crate::home::Home;
use crate::observe::{Metrics, Recorder};
use crate::shards::Shards;
use crate::triggers::{SchedulesHandle, Timetables};

/// The state of the routes that show, cancel and signal a run at its home.
pub(crate) struct Runs {
    pub home: Arc<Home>,
    pub inputs: Arc<InputBudget>,
    pub masks: Arc<Masks>,
    pub audit: AuditOutbox,
    /// Cancelled when the agent is about to exit, and has only runs that wait.
    pub closing: CancellationToken,
}

/// The state of the routes that start and redrive runs.
pub(crate) struct RunStarter {
    pub admission: Arc<Admission>,
    pub runs: Arc<Runs>,
    pub nodes: Arc<Nodes>,
    pub recorder: Arc<Recorder>,
}

/// The state of the routes that gather runs, steps and logs from all nodes.
pub(crate) struct Records {
    pub home: Arc<Home>,
    pub nodes: Arc<Nodes>,
    pub recorder: Arc<Recorder>,
    pub masks: Arc<Masks>,
    pub shards: Shards,
}

/// The state of the routes that say how nodes and workflows are doing.
pub(crate) struct Monitoring {
    pub admission: Arc<Admission>,
    pub nodes: Arc<Nodes>,
    pub memory: Arc<MemoryManager>,
    pub readiness: Arc<Readiness>,
    pub metrics: Arc<Metrics>,
    pub shards: Shards,
}

/// The state of the routes that list and backfill schedules.
pub(crate) struct Scheduling {
    pub admission: Arc<Admission>,
    pub nodes: Arc<Nodes>,
    pub timetables: Arc<Timetables>,
    pub schedules: SchedulesHandle,
    /// How long a firing's run is remembered after its end.
    pub history_age: Duration,
    pub audit: AuditOutbox,
}
