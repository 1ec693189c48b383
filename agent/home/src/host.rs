//! What a home needs of the rest of the agent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use levada_engine::{Event, Notice, Start};
use levada_journal::Files;
use levada_proto::{Blob, Durability, NodeId, RunId, TermId};
use levada_workflow::Workflow;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::end::End;
use crate::queues::{Answer, Question};
use crate::record::{Head, Micros, Status};
use crate::shared::database::{Database, Loss};

pub type Notices = mpsc::UnboundedSender<Notice>;

/// The rest of the agent. `HomeHost` in `agent/src/home.rs` implements it.
pub trait Host: Send + Sync + 'static {
    type Files: Files;
    type Database: Database;
    /// A version of a workflow, which can run here for as long as this is held.
    type Version: Send + Sync;

    fn workflow(version: &Self::Version) -> &Workflow;

    fn clock(&self) -> Micros;

    /// Returns bits that nobody can predict.
    fn random(&self) -> u64;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static);

    /// Evaluates a costly expression, on another thread.
    fn evaluate<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + Send {
        levada_system::blocking(work)
    }

    /// Loads a version. An error says why it will never load.
    fn load(&self, version: &str) -> impl Future<Output = Result<Self::Version, String>> + Send;

    /// Returns the workflow's active version, which a new run would use. An error says why there is
    /// none.
    fn active(
        &self,
        workflow: &str,
    ) -> impl Future<Output = Result<Target<Self::Version>, String>> + Send;

    /// Puts bytes from the journal in the store.
    fn store_bytes(
        &self,
        version: &Self::Version,
        bytes: Bytes,
    ) -> impl Future<Output = Blob> + Send;

    /// Takes large bytes that a slow client may make the home hold for long. It may move them from
    /// the heap to a file.
    fn keep_bytes(&self, bytes: Bytes) -> impl Future<Output = Bytes> + Send {
        async { bytes }
    }

    /// Begins an epoch on a plan of that version. The engine answers through `notices`.
    fn start(&self, version: &Self::Version, start: Start, notices: Notices);

    /// Passes an event to the engine.
    fn tell(&self, event: Event);

    /// Counts a run in the metrics. `end` is None as the run begins, and its status and duration as
    /// it ends.
    fn count(&self, version: &Self::Version, end: Option<(Status, Duration)>);

    /// Counts a run that had begun here, and goes on at another home.
    fn count_departure(&self, _version: &Self::Version) {}

    /// Notes that a run which a schedule started has failed.
    fn count_scheduled_failure(&self, _workflow: &str, _at: Micros) {}

    fn count_incident(&self, _incident: Incident) {}

    /// Reports the end of a run that is traced.
    fn trace(&self, _id: RunId, _head: &Head, _end: &End) {}

    /// Lets calls of the term's runs begin until that time.
    fn extend_lease(&self, term: TermId, until: Instant);

    fn stance(&self) -> Stance;

    /// Returns the workflow's coordinator, and the cluster's revision from which it has been that.
    /// Returns None while its queues are being handed on.
    fn coordinator(&self, workflow: &str) -> Option<(NodeId, u64)>;

    /// Has another node's home [answer](crate::Home::answer) a question. It fails with `NotFound`
    /// only if that node has been removed.
    fn ask_peer(
        &self,
        node: NodeId,
        question: Question,
    ) -> impl Future<Output = io::Result<Answer>> + Send;

    /// Returns false while the agent is stopping.
    fn may_start_queued(&self) -> bool;

    /// Returns true while some node's journal has yet to be moved into the database. It may hold
    /// runs that have started, and may still take new ones.
    fn awaits_journals(&self) -> bool;
}

/// What a home does about the runs in the database.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stance {
    /// It keeps those that it has.
    Starting,
    /// It also takes over those that have no home.
    Serving,
    /// It hands those that wait to other homes.
    Leaving,
}

#[derive(Clone, Copy)]
pub enum Incident {
    /// This home has taken over that many runs.
    Takeover(usize),
    TermLost(Loss),
}

/// A version, and what its home must know of it.
pub struct Target<V> {
    pub workflow: Arc<str>,
    pub version_id: Arc<str>,
    pub version: V,
    pub durability: Durability,
    pub timeout: Option<Duration>,
    /// True if the workflow has a `finally` or an `on_failure`.
    pub has_handlers: bool,
}
