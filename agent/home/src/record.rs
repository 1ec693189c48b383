//! What is kept of a run.

use std::sync::Arc;
use std::time::Duration;

use levada_proto::{Durability, NodeId, RunId, Span};
use levada_workflow::Queue;
use serde::{Deserialize, Serialize};

use crate::key::Key;

/// A time in microseconds since 1970, or a duration in microseconds.
pub type Micros = u64;

/// The id under which a coordinator's journal has its queues. No run has it, as serials begin at 1.
pub(crate) const QUEUE_TABLE: RunId = RunId { home: NodeId(0), boot: 0, serial: 0, nonce: 0 };

/// A run's metadata. It is stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Head {
    pub workflow: Arc<str>,
    pub version: Arc<str>,
    pub durability: Durability,
    pub timeout: Option<Duration>,
    /// True if the workflow has a `finally` or an `on_failure`.
    #[serde(rename = "has_finally")]
    pub has_handlers: bool,
    pub key: Option<Arc<Key>>,
    pub parent: Option<Arc<Parent>>,
    /// The time for which a schedule started the run, in seconds since 1970.
    pub scheduled_at: Option<u64>,
    /// The parent of the run's span, if the run is traced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<Span>,
    /// Set if the run counts toward its workflow's `concurrency`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<Arc<QueueEntry>>,
    pub created_at: Micros,
    /// When the run was accepted, or last redriven.
    pub driven_at: Micros,
    /// The number of times that the run was redriven.
    #[serde(rename = "round")]
    pub redrives: u32,
    /// The redrive that call ids name, or None in format 1. Read it with [`Head::id_redrives`].
    #[serde(default, rename = "id_round", skip_serializing_if = "Option::is_none")]
    pub(crate) id_redrives: Option<u32>,
    /// How long the run had lasted before its last redrive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ran_before: Micros,
    /// True if the last redrive asked for the active version, which then holds for the run's
    /// children too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub takes_latest: bool,
    /// True if history has dropped the run, and keeps this head only for its key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_key_only: bool,
    pub ended: Option<Ended>,
}

fn is_default<T: Default + PartialEq>(field: &T) -> bool {
    *field == T::default()
}

impl Head {
    /// True if the run was accepted, or last redriven, by a release that wrote format 1.
    pub(crate) fn is_format_1(&self) -> bool {
        self.id_redrives.is_none()
    }

    /// Returns the redrive that the ids of the run's calls and the names of its children end in. In
    /// format 1, only `run` durability gave a redrive new ids.
    pub(crate) fn id_redrives(&self) -> u32 {
        self.id_redrives.unwrap_or(if self.durability == Durability::Step {
            0
        } else {
            self.redrives
        })
    }

    /// Returns when the run started or was last redriven, or None while it is in its queue. Its
    /// timeout counts from then.
    pub fn started_at(&self) -> Option<Micros> {
        self.entry.as_ref().map_or(Some(self.driven_at), |entry| entry.started_at)
    }

    /// Returns the status that the head alone shows.
    pub fn status(&self) -> Status {
        match (self.ended, self.started_at()) {
            (Some(ended), _) => ended.status,
            (None, Some(_)) => Status::Running,
            (None, None) => Status::Queued,
        }
    }

    /// Returns how long the run had lasted at `time`, without the time in its queue, or from each
    /// end to its redrive.
    pub fn duration_at(&self, time: Micros) -> Duration {
        let since_start = self.started_at().map_or(0, |start| time.saturating_sub(start));
        Duration::from_micros(self.ran_before + since_start)
    }

    /// Returns how long the run took, or None until it has ended.
    pub fn duration(&self) -> Option<Duration> {
        self.ended.map(|ended| self.duration_at(ended.at))
    }

    /// Returns the run's span, if it is traced. Each redrive has its own.
    pub fn span(&self, id: RunId) -> Option<Span> {
        self.trace.map(|above| above.below((id, self.redrives)))
    }
}

/// A run's entry in the queue of a workflow that has `concurrency`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueEntry {
    /// It is random, and new in each redrive.
    pub id: u64,
    pub queue: Queue,
    /// When the run had its turn.
    pub started_at: Option<Micros>,
}

/// What a child run knows of the run that started it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    pub run: RunId,
    /// The child's name, which identifies the step, and the digest of its input.
    pub key: Key,
    /// The depth of nesting: 1 for the child of a run with no parent.
    pub depth: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ended {
    pub status: Status,
    pub at: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl Status {
    pub fn name(self) -> &'static str {
        ["queued", "running", "succeeded", "failed", "cancelled"][self as usize]
    }

    /// Returns the status as words that follow "the run".
    pub(crate) fn as_verb(self) -> &'static str {
        ["is queued", "is running", "succeeded", "failed", "was cancelled"][self as usize]
    }
}
