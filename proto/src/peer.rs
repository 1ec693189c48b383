//! What agents tell each other. Messages may arrive late, twice and in any order, and are lost only
//! when their link breaks.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::offload::{Balance, Enlistment, GuestEnd, GuestProgress, OffloadId, OffloadedCall};
use crate::{
    Durability, Epoch, Failure, Mark, NodeId, OpId, PlanId, RunId, Scope, ShardId, Span, TermId,
    Value,
};

#[derive(Clone, Debug)]
pub struct Message {
    pub sequence: Sequence,
    pub kind: MessageKind,
    /// The value that the message carries. It is null unless the receiver reads it.
    pub value: Value,
}

/// A message's sequence number among those from a shard to the same shard of another node.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sequence {
    pub shard: ShardId,
    /// The sender's boot, and how often it has lost the receiver since.
    pub link: (u64, u32),
    /// The message's number, from 0 on each link.
    pub serial: u64,
}

/// All that a node needs to take part in one epoch of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunContext {
    pub run: RunId,
    pub epoch: Epoch,
    pub plan: PlanId,
    /// The number that picks the run's node from each group's nodes.
    pub rotation: u32,
    /// Nodes of the plan whose work goes to others.
    pub without: Vec<NodeId>,
    /// How often the run was redriven.
    pub redrives: u32,
    /// The number of the redrive that its calls' ids name.
    pub id_redrives: u32,
    pub durability: Durability,
    /// The term in which the home holds the run, if that is in a database.
    pub term: Option<TermId>,
    /// The largest value that the home can keep.
    pub max_value_bytes: u64,
    /// True if the home may have records of the run's steps.
    pub replays: bool,
    /// The instant of the schedule's firing that started the run, in seconds since 1970.
    pub scheduled_at: Option<u64>,
    /// The run's own span, if it is traced.
    pub span: Option<Span>,
}

/// Identifies a call in a request to its run's home.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RequestId {
    pub epoch: Epoch,
    pub plan: PlanId,
    pub node: NodeId,
    pub call: u64,
}

/// Why an op inside a `try` has no value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FailureToken {
    /// The op failed, or one that it waits for did.
    Failed(Arc<Failure>),
    /// A cancellation has reached the op, for this reason.
    Stopped(Arc<Failure>),
}

impl FailureToken {
    pub fn failure(&self) -> &Arc<Failure> {
        let (Self::Failed(failure) | Self::Stopped(failure)) = self;
        failure
    }
}

/// How much of a call's value is in its record, when the run does not wait for that record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kept {
    /// The whole value.
    Whole,
    /// Only that the call has finished. That is enough once its one reader is on record too.
    Omitted,
    /// The value could not be moved, so there is no record.
    Lost,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MessageKind {
    /// An op has ended. The message's value is its own, or its failure's data. For the `Finish` of
    /// a part of a `try`, `failure_token` says only that a cancellation was sent.
    Ended {
        context: RunContext,
        op: OpId,
        scope: Scope,
        failure_token: Option<FailureToken>,
        cause: Mark,
    },
    /// To a `try`: a step has failed in the part with this `Finish`. The message's value is the
    /// data.
    Raised {
        epoch: Epoch,
        finish: OpId,
        scope: Scope,
        failure: Arc<Failure>,
    },
    /// From a `try`: stop the steps of the part with this `Finish`.
    CancelScope {
        context: RunContext,
        finish: OpId,
        scope: Scope,
        reason: Arc<Failure>,
    },
    /// To the home: a step outside any `try` has failed. The message's value is the failure's data.
    Failed {
        epoch: Epoch,
        failure: Box<Failure>,
    },
    /// To the home: this epoch cannot go on with that node.
    NodeUnreachable {
        epoch: Epoch,
        node: NodeId,
    },
    /// To a home: messages between the sender and `other` may have been lost, in the home's epochs
    /// up to `upto`.
    LinkLost {
        other: NodeId,
        upto: Epoch,
    },
    /// From the home: stop this epoch's calls, hand over its records and drop its state. With
    /// `is_awaited`, the answer waits until the calls inside `try` blocks have stopped.
    Abort {
        epoch: Epoch,
        is_awaited: bool,
    },
    /// Answers `Abort`, with how many `Finished` the sender has sent in that epoch.
    Aborted {
        epoch: Epoch,
        records: u64,
    },
    /// From the home: send the records that are held for this epoch, and each later one at once.
    Collect {
        epoch: Epoch,
    },
    /// To the home: a call has finished with the message's value, and nobody waits for its record.
    Finished {
        epoch: Epoch,
        plan: PlanId,
        op: OpId,
        scope: Scope,
        kept: Kept,
    },
    /// From a home: these epochs have succeeded, so their records are not needed.
    Succeeded {
        epochs: Vec<Epoch>,
    },
    /// To a home: asks for a lease for the runs of that term, which will count from this time of
    /// the sender's.
    Renew {
        asked_at: Duration,
        term: Option<TermId>,
    },
    /// Answers `Renew`. The lease covers no epoch before `first`: those broke when the home lost
    /// the receiver.
    Renewed {
        asked_at: Duration,
        term: Option<TermId>,
        length: Duration,
        first: Epoch,
    },
    /// From a home: of its epochs before `next`, only these serials are live. Newer `beat`s win.
    Live {
        beat: u64,
        next: Epoch,
        serials: Vec<u64>,
    },
    /// To the home: put the message's value on disk as this call's record.
    Record {
        request: RequestId,
        op: OpId,
        scope: Scope,
    },
    /// Answers `Record`: the value is on disk, or `refusal` says why it never will be.
    Recorded {
        request: RequestId,
        refusal: Option<Box<Failure>>,
    },
    /// To the home: asks whether this call has a record.
    Recall {
        request: RequestId,
        op: OpId,
        scope: Scope,
    },
    /// Answers `Recall`. If `found`, the record is the message's value. If not, the call may keep
    /// its id from before a redrive, `former_id`.
    Recalled {
        request: RequestId,
        found: bool,
        former_id: Option<Arc<str>>,
    },
    Balance(Balance),
    /// To the home: the sender wants to offload calls of this epoch to that node.
    Enlist {
        epoch: Epoch,
        helper: NodeId,
    },
    /// Answers `Enlist`.
    Enlisted {
        epoch: Epoch,
        helper: NodeId,
        answer: Enlistment,
    },
    /// To a helper: run this call, with the message's value as its arguments.
    Offload {
        context: RunContext,
        call: Box<OffloadedCall>,
    },
    /// To a helper: stop this call.
    CancelGuest(OffloadId),
    /// To an owner. Of one call's reports, that with the highest `number` is the latest.
    GuestProgress {
        id: OffloadId,
        number: u32,
        progress: GuestProgress,
    },
    /// To an owner: the helper is done with this call.
    GuestEnded {
        id: OffloadId,
        end: GuestEnd,
    },
    /// The sender is stopping, and should be given no new work.
    Leaving,
    /// Answers `Leaving`, once none of the sender's runs needs the receiver.
    Released,
}

impl MessageKind {
    /// True if this kind is sent on a timer, however many runs there are.
    pub fn is_upkeep(&self) -> bool {
        matches!(
            self,
            Self::Live { .. }
                | Self::Succeeded { .. }
                | Self::Renew { .. }
                | Self::Renewed { .. }
                | Self::Balance(_)
        )
    }

    /// Returns the epoch and the plan of a message whose value steps will read.
    pub fn reader(&self) -> Option<(Epoch, PlanId)> {
        match self {
            Self::Ended { context, .. } | Self::Offload { context, .. } => {
                Some((context.epoch, context.plan))
            }
            Self::GuestEnded { id, .. } => Some((id.epoch, id.plan)),
            Self::Finished { epoch, plan, .. } => Some((*epoch, *plan)),
            Self::Record { request, .. } | Self::Recalled { request, .. } => {
                Some((request.epoch, request.plan))
            }
            _ => None,
        }
    }
}
