//! What homes and coordinators ask each other about queues.

use std::sync::Arc;

use levada_proto::RunId;
use levada_workflow::Queue;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    /// A home's update for the workflow's coordinator. It is safe to repeat.
    Update(Update),
    /// A coordinator asks which of these entries no longer belong to a run under way.
    Stale(Vec<(RunId, u64)>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Update {
    pub workflow: Arc<str>,
    /// The entries of runs that have ended. They leave first.
    pub leaving: Vec<u64>,
    /// In their order.
    pub joining: Vec<Joining>,
    pub watched: Vec<Queue>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Joining {
    pub entry: u64,
    pub run: RunId,
    pub queue: Queue,
    pub stage: Stage,
}

/// How far a run has got, which matters if the coordinator does not have its entry.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// It has not been accepted, and may be refused.
    New,
    Waiting,
    /// It has started, and so goes to the front.
    Started,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    /// The entries that are in no queue: those that `skip` has refused, or the stale ones.
    pub absent: Vec<u64>,
    /// One for each queue that was watched.
    pub turns: Vec<Turns>,
}

/// The entries of one queue whose runs must act.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turns {
    /// The first `limit`.
    pub due: Vec<u64>,
    /// Under `replace`, all but the last `limit`.
    pub replaced: Vec<u64>,
}

/// An entry as the coordinator stores it, and hands it on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    pub entry: u64,
    pub run: RunId,
    pub workflow: Arc<str>,
    pub queue: Arc<str>,
    /// Its place in the queue's order.
    pub place: i64,
}
