//! The engine's outputs.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use levada_proto::peer::{Message, RequestId};
use levada_proto::{Failure, NodeId, OpId, PlanId, RunId, Value};

use crate::evaluation::Evaluation;
use crate::types::{CallId, Lease, Lineage, Outcome, Place, Time, Wait};

#[derive(Debug)]
pub enum Action {
    Call(Call),
    /// `CallEnded` must follow once it has stopped, with any outcome.
    CancelCall(CallId),
    /// Calls that were waiting for their lease may now begin.
    LeaseExtended,
    Send(NodeId, Message),
    /// A value is on its way to a reader. `pushed` if that takes a message.
    Passed {
        plan: PlanId,
        from: OpId,
        to: OpId,
        value: Value,
        pushed: bool,
    },
    /// Run this on another thread, and answer with `Event::Evaluated`.
    Evaluate(Box<Evaluation>),
    /// Only at the run's home.
    Notice(RunId, Notice),
}

/// What the engine tells a run's home.
#[derive(Debug)]
pub enum Notice {
    Ended(Outcome),
    /// This epoch is over, and another must begin, without that node if one is to blame.
    Broken(Option<NodeId>),
    /// This epoch is over, and another must begin with this as its `unwind`.
    Unwind(Box<Failure>),
    /// Answers `Event::Stop`.
    Stopped,
    /// A call has finished, and nobody waits for its record. None if its value is left out.
    Finished {
        step: String,
        value: Option<Value>,
    },
    /// No reader gets the value until it is on disk. `step` is unique within the run.
    Record {
        request: RequestId,
        step: String,
        value: Value,
    },
    Recall {
        request: RequestId,
        step: String,
    },
    Await {
        request: RequestId,
        step: String,
        wait: Wait,
        place: Place,
        lineage: Lineage,
        /// From the first: only what it has got already is wanted.
        is_withdrawn: bool,
    },
    /// That wait should end as soon as it can. It is still answered.
    Withdraw(RequestId),
}

impl Notice {
    /// Whether it is the last of its epoch. No node then begins another call of that.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Broken(_) | Self::Unwind(_) | Self::Stopped)
    }
}

#[derive(Debug)]
pub struct Call {
    pub id: CallId,
    pub run: RunId,
    /// The redrive that its `call_id` names.
    pub id_redrives: u32,
    /// The `call_id` that it keeps from before that redrive, without the run's id.
    pub former_id: Option<Arc<str>>,
    pub plan: PlanId,
    /// An index into the workflow's functions.
    pub function: usize,
    pub place: Place,
    pub attempt: u32,
    pub timeout: Duration,
    pub arguments: Value,
    /// None if its run's home is this node.
    pub lease: Option<Lease>,
    pub lineage: Lineage,
}

impl Call {
    /// What its function may give other systems as an idempotency key. `step` is its op's label.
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

    /// No function may begin it unless this holds. If not, it waits for `Action::LeaseExtended`.
    pub fn may_begin(&self, now: Time) -> bool {
        self.lease.as_ref().is_none_or(|lease| now < lease.until())
    }
}
