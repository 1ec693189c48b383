//! What agents tell each other. Messages may arrive late, twice and in any order, and are lost only
//! when their link breaks.

pub mod wire;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Failure, NodeId, OpId, PlanId, RunId, Scope, Value};

#[derive(Clone, Debug)]
pub struct Message {
    pub stamp: Stamp,
    pub news: News,
    /// Null unless the receiver reads it.
    pub value: Value,
}

/// Counts the messages from one node to another.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stamp {
    /// The sender's boot, and how often it has lost the receiver since.
    pub link: (u64, u32),
    /// From 0 on each link.
    pub serial: u64,
}

/// All that a node needs to take part in one epoch of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub run: RunId,
    pub epoch: Epoch,
    pub plan: PlanId,
    /// The run's choice among a group's nodes.
    pub turn: u32,
    /// Nodes of the plan whose work goes to others.
    pub without: Vec<NodeId>,
    /// How often calls that had succeeded were repeated by a redrive.
    pub round: u32,
    /// The home may have records of its steps.
    pub replays: bool,
}

/// Names a call to its run's home.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub epoch: Epoch,
    pub plan: PlanId,
    pub node: NodeId,
    pub call: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    /// An op has ended, with the message's value.
    Ended {
        ticket: Ticket,
        op: OpId,
        scope: Scope,
    },
    /// To the home: a step has failed for good. The message's value is the failure's data.
    Failed {
        epoch: Epoch,
        failure: Box<Failure>,
    },
    /// To the home: this epoch cannot go on with that node.
    Stuck {
        epoch: Epoch,
        node: NodeId,
    },
    /// To a home: messages between the sender and `other` may have been lost, in its epochs up to this.
    Cut {
        other: NodeId,
        upto: Epoch,
    },
    /// From the home: stop this epoch's calls and drop its state.
    Abort {
        epoch: Epoch,
    },
    /// From a home: of its epochs before `next`, only these serials are live. Newer `beat`s win.
    Live {
        beat: u64,
        next: Epoch,
        serials: Vec<u64>,
    },
    /// To the home: put the message's value on disk as this call's.
    Record {
        receipt: Receipt,
        op: OpId,
        scope: Scope,
    },
    Recorded {
        receipt: Receipt,
    },
    /// To the home: has this call a record?
    Recall {
        receipt: Receipt,
        op: OpId,
        scope: Scope,
    },
    /// If so, it is the message's value.
    Recalled {
        receipt: Receipt,
        found: bool,
    },
    /// The sender is stopping, and should be given no new work.
    Leaving,
    /// Answers `Leaving`, once none of the sender's runs needs the receiver.
    Released,
}

impl News {
    /// For news with a value that steps will read.
    pub fn reader(&self) -> Option<(Epoch, PlanId)> {
        match self {
            Self::Ended { ticket, .. } => Some((ticket.epoch, ticket.plan)),
            Self::Record { receipt, .. } | Self::Recalled { receipt, .. } => {
                Some((receipt.epoch, receipt.plan))
            }
            _ => None,
        }
    }
}
