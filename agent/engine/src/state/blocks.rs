//! The state of a `foreach`, `loop` or `try` that is under way.

use levada_proto::Value;
use levada_proto::peer::FailureToken;

use crate::progress::Progress;
use crate::types::OpEnd;

/// The state of a block that is under way.
pub(crate) enum Block {
    Foreach(Foreach),
    /// The number of the loop's next iteration, and how the previous one ended.
    Loop(u32, OpEnd),
    Try(TryState),
}

/// The state of a `foreach`: a sliding window over a list.
pub(crate) struct Foreach {
    /// The list of items, unpacked.
    pub items: Value,
    /// One result for each item that has begun.
    pub results: Vec<Value>,
    pub open: u32,
    /// The number of items that ended with no value. `failure_token` says why.
    pub failed: u32,
    pub failure_token: Option<FailureToken>,
    /// The number of items that failed under `tolerate`.
    pub tolerated: usize,
}

/// The state of a `try` block.
pub(crate) struct TryState {
    pub progress: Progress,
    pub is_unrecorded: bool,
    pub awaits_home: bool,
    pub body: Body,
}

/// The state of the body of the part that `TryState::progress` names.
pub(crate) enum Body {
    Closed,
    Open { is_cancelled: bool },
    Ended(OpEnd),
}
