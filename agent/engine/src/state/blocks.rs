//! The state of a `foreach`, `loop` or `try` that is under way.

use levada_proto::Value;
use levada_proto::peer::FailureToken;

use crate::progress::Progress;
use crate::types::End;

/// One that is under way.
pub(crate) enum Block {
    Foreach(Foreach),
    /// Its next turn, and how the one before ended.
    Loop(u32, End),
    Try(Attempt),
}

/// A window over a list.
pub(crate) struct Foreach {
    /// A list, unpacked.
    pub items: Value,
    /// One for each item that has begun.
    pub results: Vec<Value>,
    pub open: u32,
    /// Items that had no value, and why.
    pub failed: u32,
    pub failure_token: Option<FailureToken>,
}

pub(crate) struct Attempt {
    pub progress: Progress,
    pub is_unrecorded: bool,
    pub awaits_home: bool,
    pub body: Body,
}

/// That of the part which `progress` names.
pub(crate) enum Body {
    Closed,
    Open { is_cancelled: bool },
    Ended(End),
}
