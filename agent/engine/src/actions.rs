//! The engine's outputs.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use levada_proto::offload::Balance;
use levada_proto::peer::{Message, RequestId};
use levada_proto::{Failure, NodeId, OpId, PlanId, RunId, Value};

use crate::evaluation::Evaluation;
use crate::types::{CallId, Cancelled, Lease, Lineage, Outcome, Place, Time, Wait};

/// Something that the engine asks its caller to do.
#[derive(Debug)]
pub enum Action {
    Call(Call),
    /// Stops a call. `Event::CallEnded` must follow once the call has stopped, with any outcome.
    CancelCall(CallId),
    /// A peer asks for room for its calls, or has room for this node's.
    Balance(NodeId, Balance),
    /// Calls that were waiting for their lease may now begin.
    LeaseExtended,
    Send(NodeId, Message),
    /// Reports that a value is on its way to a reader. `pushed` is true if that takes a message.
    Passed {
        plan: PlanId,
        from: OpId,
        to: OpId,
        value: Value,
        pushed: bool,
    },
    /// Asks to run the evaluation on another thread, and to answer with `Event::Evaluated`.
    Evaluate(Box<Evaluation>),
    /// Tells the run's task something. It occurs only at the run's home.
    Notice(RunId, Notice),
}

/// What the engine tells a run's home.
#[derive(Debug)]
pub enum Notice {
    Ended(Outcome),
    /// This epoch is over, and another must begin, without the given node if one is to blame.
    Broken(Option<NodeId>),
    /// This epoch is over, and another must begin with this failure as its `unwind`.
    Unwind(Box<Failure>),
    /// Answers `Event::Stop`.
    Stopped,
    /// A call has finished, and nobody waits for its record. `value` is None if the value is left
    /// out.
    Finished {
        step: String,
        value: Option<Value>,
    },
    /// Asks to record a step's value, which no reader gets until it is on disk. `step` is unique
    /// within the run.
    Record {
        request: RequestId,
        step: String,
        value: Value,
    },
    /// Asks for a step's record. `Event::Recalled` answers.
    Recall {
        request: RequestId,
        step: String,
    },
    /// Asks the home to carry out a sleep, a wait for a signal, or a child run.
    Await {
        request: RequestId,
        step: String,
        wait: Wait,
        place: Place,
        lineage: Lineage,
        /// True if the wait is withdrawn from the start, so only a result that exists already is
        /// wanted.
        is_withdrawn: bool,
    },
    /// Asks to end a wait as soon as possible. The wait is still answered.
    Withdraw(RequestId),
}

impl Notice {
    /// True if this is the last notice of its epoch. No node then begins another call of that
    /// epoch.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Broken(_) | Self::Unwind(_) | Self::Stopped)
    }
}

/// One attempt at calling a function.
#[derive(Clone, Debug)]
pub struct Call {
    pub id: CallId,
    pub run: RunId,
    /// The number of the redrive that the `call_id` names.
    pub id_redrives: u32,
    /// The `call_id` that the call keeps from before that redrive, without the run's id.
    pub former_id: Option<Arc<str>>,
    pub plan: PlanId,
    /// An index into the workflow's functions.
    pub function: usize,
    pub place: Place,
    pub attempt: u32,
    pub timeout: Duration,
    pub arguments: Value,
    /// The lease under which the call may begin. None if the run's home is this node.
    pub lease: Option<Lease>,
    pub lineage: Lineage,
    /// How long it has already waited, before it was offloaded or given back.
    pub queued_for: Duration,
    pub source: CallSource,
    pub cancelled: Cancelled,
}

/// Why a call is on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSource {
    /// Its op is here.
    Own,
    /// Its owner had no room for it, and takes it back if it would wait here too.
    Overflow,
    /// Its owner cannot run it.
    Stranded,
}

impl Call {
    /// Returns the id that the function may give other systems as an idempotency key. `step` is the
    /// op's label.
    pub fn call_id(&self, step: &str) -> impl Display {
        fmt::from_fn(move |f| {
            if let Some(former) = &self.former_id {
                return write!(f, "{}.{former}", self.run);
            }
            write!(f, "{}.{step}", self.run)?;
            self.place.scope.iter().try_for_each(|entry| write!(f, ".{entry}"))?;
            if self.id_redrives > 0 { write!(f, "~{}", self.id_redrives) } else { Ok(()) }
        })
    }

    /// True if a function may begin the call now. If not, it is cancelled or must wait for
    /// `Action::LeaseExtended`.
    pub fn may_begin(&self, now: Time) -> bool {
        !self.cancelled.is_set() && self.lease.as_ref().is_none_or(|lease| now < lease.until())
    }
}
