//! The engine's inputs.

use levada_proto::peer::{Message, RequestId};
use levada_proto::{Durability, Failure, NodeId, PlanId, RunId, Span, TermId, Value};

use crate::evaluation::Evaluated;
use crate::types::{CallId, Outcome, Recall, Time};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a box would cost each hop an allocation")]
pub enum Event {
    /// An instance has taken the call, so its timeout begins.
    CallStarted(CallId),
    /// The call must start again through no fault of its own, so its timeout stops.
    CallRequeued(CallId),
    /// Where the call's function is, as its timeout nears. That becomes the timeout's trace.
    CallLocated(CallId, String),
    CallEnded(CallId, Outcome),
    /// A guest call is not running, and will not be run here.
    CallGivenBack(CallId),
    Message(NodeId, Message),
    /// The link to the node is down, and messages to and from it may have been lost. Every node
    /// counts as lost at first.
    NodeLost(NodeId),
    NodeBack(NodeId),
    /// The database lets no other node take over the runs of this term before that time.
    Leased(TermId, Time),
    /// Breaks off this home's epochs on that plan, if their runs wait and are in the database.
    Vacate(PlanId),
    /// Ends the epoch of a run whose home is here, with `Notice::Stopped` unless it is ending
    /// already.
    Stop(RunId),
    /// Asks for a `Notice::Finished` for each finished call of the run's epoch: those so far, and
    /// later ones as they come.
    Collect(RunId),
    /// Ends a run whose home is here with this failure, after its `finally` blocks.
    Unwind(RunId, Box<Failure>),
    /// Answers `Notice::Await`.
    Awaited(RequestId, Outcome),
    /// Answers `Notice::Await` for a step that had ended before this epoch.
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

impl Event {
    /// Returns the call that the event is about, if it comes from the dispatcher.
    pub fn call(&self) -> Option<CallId> {
        match self {
            Self::CallStarted(id)
            | Self::CallRequeued(id)
            | Self::CallLocated(id, _)
            | Self::CallEnded(id, _)
            | Self::CallGivenBack(id) => Some(*id),
            _ => None,
        }
    }
}

/// What the engine needs to begin an epoch of a run.
#[derive(Debug)]
pub struct Start {
    pub run: RunId,
    pub input: Value,
    /// Nodes to do without, besides those that are known to be out of reach.
    pub avoid: Vec<NodeId>,
    pub redrives: u32,
    pub id_redrives: u32,
    pub durability: Durability,
    pub term: Option<TermId>,
    pub max_value_bytes: u64,
    /// True if the run may have records, so that the home is asked before each call.
    pub replays: bool,
    pub scheduled_at: Option<u64>,
    pub span: Option<Span>,
    /// A failure to end the run with, as if `Event::Unwind` came first.
    pub unwind: Option<Box<Failure>>,
}
