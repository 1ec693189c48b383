//! Why a home refuses a request.

use std::io::{self, ErrorKind};

use levada_proto::RunId;

use crate::record::Status;

pub(crate) const MAX_SIGNALS: usize = 10_000;
pub(crate) const MAX_BYTES: u64 = 64 << 20;

fn limits() -> String {
    format!("a run may keep {MAX_SIGNALS} signals, of {} MiB in all", MAX_BYTES >> 20)
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("too many runs are under way")]
    Full,
    #[error("{0}")]
    BadInput(String),
    #[error("its `concurrency` allows {0} under way at a time, and skips further runs")]
    AtLimit(u32),
    #[error("the run cannot be recorded: {0}")]
    Disk(String),
    #[error("run {0} has begun, but cannot be recorded, so a crash would lose it: {1}")]
    NotYetDurable(RunId, String),
    #[error(
        "this node holds {0} idempotency keys, the most for its memory; a shorter --history-age makes room"
    )]
    TooManyKeys(usize),
    #[error("run {} began with this Idempotency-Key and {}; its result is no longer kept", .0, .1.as_verb())]
    KeyOnly(RunId, Status),
    /// It does not name the run, since whoever guesses a key must not learn an id from it.
    #[error("a run began with this Idempotency-Key and another input")]
    KeyReused,
    #[error("run {0} began with this Idempotency-Key, on another node")]
    KeyElsewhere(RunId),
    /// The database is away, or this node cannot use it yet.
    #[error("{0}")]
    Unavailable(String),
    #[error("the run is moving to another node; try again")]
    Moved,
    /// The database has an earlier run with the key.
    #[error("a run has just begun with this Idempotency-Key; try again")]
    KeyTaken,
    #[error("no such run is kept")]
    Unknown,
    #[error("only a run that failed or was cancelled can be redriven")]
    NotFailed,
    #[error("its durability is `none`, so its input was not kept")]
    NotDurable,
    #[error("the workflow has no step `{0}`")]
    UnknownStep(String),
    #[error("{0}")]
    NoVersion(String),
    #[error("its version is still being loaded; try again")]
    Loading,
    #[error("{0}")]
    Unreadable(String),
    #[error("the run has ended, and takes no more signals")]
    Ended,
    #[error("a signal was sent with this Idempotency-Key and another payload")]
    SignalKeyReused,
    #[error("{}", limits())]
    MailboxFull,
    #[error("it is a child of run {0}, which is still under way")]
    ParentUnderWay(RunId),
}

impl Refusal {
    /// Words a failed read or write. `other` is for one that has nothing to do with the database.
    pub(crate) fn of(error: &io::Error, other: fn(String) -> Self) -> Self {
        match error.kind() {
            ErrorKind::NotConnected => Self::Unavailable(error.to_string()),
            ErrorKind::ConnectionAborted => Self::Moved,
            _ => other(error.to_string()),
        }
    }
}
