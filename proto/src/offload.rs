//! What nodes tell each other to offload a call: to run it on a node other than its op's.
//!
//! The op's node is the call's owner, and goes on timing and retrying it. The node that runs it is
//! the helper, where it is a guest call.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Failure, Mark, OpId, PlanId, Scope};

/// Asks for room for a function's calls, or offers some.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Balance {
    /// Any plan of the function's version.
    pub plan: PlanId,
    pub function: usize,
    pub calls: u32,
    pub kind: BalanceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BalanceKind {
    /// The calls would wait long on the sender.
    Queued,
    /// The calls cannot run on the sender, and have found no room so far.
    Stranded,
    /// The sender could begin that many soon.
    Room,
}

/// Names an offloaded call among those of its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OffloadId {
    pub epoch: Epoch,
    pub plan: PlanId,
    pub call: u64,
    /// Tells this offload from an earlier one of the same call.
    pub serial: u64,
}

/// What a helper needs to run one attempt of a call, besides its arguments and its run context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OffloadedCall {
    pub id: OffloadId,
    pub op: OpId,
    pub scope: Scope,
    pub attempt: u32,
    pub former_id: Option<Arc<str>>,
    pub after: Mark,
    pub queued_for: Duration,
    /// True if its owner cannot run it.
    pub is_stranded: bool,
    /// Why its arguments could not be moved, if they could not.
    pub arguments_error: Option<String>,
}

/// A home's answer to a node that wants to use a helper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Enlistment {
    /// The helper will hear of the epoch's abort.
    Allowed,
    /// The home cannot reach the helper now.
    Unreachable,
    /// The helper can take no call of this epoch.
    Refused,
}

/// How far a guest call has got.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GuestProgress {
    Queued,
    Started,
    /// Where its function is, as its timeout nears.
    Located(String),
}

/// A helper's last word on a guest call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GuestEnd {
    /// The message's value is the call's.
    Succeeded,
    /// The message's value is the failure's data.
    Failed(Box<Failure>),
    /// The call is not running, as the helper has no room for it after all.
    GivenBack,
    /// The call has not begun, and the helper can take none of its epoch.
    Refused,
    /// The helper has given the epoch up, perhaps while the call was running.
    Dropped,
}
