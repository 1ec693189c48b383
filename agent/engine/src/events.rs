//! The engine's inputs.

use levada_proto::peer::{Message, RequestId};
use levada_proto::{Durability, Failure, NodeId, RunId, Span, Value};

use crate::evaluation::Evaluated;
use crate::types::{CallId, Outcome, Recall};

#[derive(Debug)]
pub enum Event {
    /// An instance has taken the call, so its timeout begins.
    CallStarted(CallId),
    /// Through no fault of its own it must start again, so its timeout stops.
    CallRequeued(CallId),
    CallEnded(CallId, Outcome),
    Message(NodeId, Message),
    /// Messages to and from it may have been lost. Every node counts as lost at first.
    NodeLost(NodeId),
    NodeBack(NodeId),
    /// Ends the epoch of a run whose home is here, with `Notice::Stopped` unless it is ending already.
    Stop(RunId),
    /// Asks for a `Notice::Finished` for each finished call of its epoch, from now on as they come.
    Collect(RunId),
    /// Ends one with this failure, after its `finally` blocks.
    Unwind(RunId, Box<Failure>),
    /// Answers `Notice::Await`.
    Awaited(RequestId, Outcome),
    /// The same, for a step that had ended before this epoch.
    AwaitedBefore(RequestId, Value),
    /// Answers `Notice::Record`, perhaps with why the value cannot be kept.
    Recorded(RequestId, Option<Box<Failure>>),
    /// Answers `Notice::Recall`.
    Recalled(RequestId, Recall),
    /// Answers `Action::Evaluate`.
    Evaluated(Box<Evaluated>),
    /// `next_deadline` has passed.
    Timer,
}

/// Begins an epoch of a run.
#[derive(Debug)]
pub struct Start {
    pub run: RunId,
    pub input: Value,
    /// Nodes to do without, besides those that are known to be out of reach.
    pub avoid: Vec<NodeId>,
    pub redrives: u32,
    pub id_redrives: u32,
    pub durability: Durability,
    pub max_value_bytes: u64,
    pub replays: bool,
    pub scheduled_at: Option<u64>,
    pub span: Option<Span>,
    /// As if `Event::Unwind` came first.
    pub unwind: Option<Box<Failure>>,
}
