//! The small types that all parts of the engine share.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use levada_proto::peer::FailureToken;
use levada_proto::{Epoch, Failure, FailureKind, Mark, OpId, Scope, ShardId, Span, Value};

/// A point in time, measured from any fixed moment.
pub type Time = Duration;

pub type Outcome = Result<Value, Box<Failure>>;

/// How an op ends.
pub(crate) type OpEnd = Result<Value, FailureToken>;

/// The most values and deadlines that a home keeps of one run. A run that reaches this ends.
pub const MAX_RECORDS: u32 = 1_000_000;

/// One attempt of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub u64);

impl CallId {
    pub fn new(serial: u64, shard: ShardId) -> Self {
        Self(serial << u8::BITS | u64::from(shard.0))
    }

    /// Returns the shard whose engine has made the call.
    pub fn shard(self) -> ShardId {
        ShardId(self.0 as u8)
    }
}

/// Set when a call is cancelled, so that one which is on its way to an instance does not begin.
#[derive(Debug, Default)]
pub struct Cancelled(AtomicBool);

impl Cancelled {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Clone for Cancelled {
    fn clone(&self) -> Self {
        Self(self.is_set().into())
    }
}

/// One execution of an op.
#[derive(Clone, Debug)]
pub struct Place {
    pub epoch: Epoch,
    pub op: OpId,
    pub scope: Scope,
}

impl Place {
    pub fn mark(&self) -> Mark {
        Mark::of(self.op, &self.scope)
    }
}

/// What led to a call or a wait, for its record.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    /// The step whose end let the call or wait begin.
    pub after: Mark,
    /// The run's span, if the run is traced.
    pub span: Option<Span>,
    /// The number of times that the run had been redriven.
    pub redrives: u32,
}

/// Returns a failure if the value is too large for a home to keep. An agent that ran out of memory
/// over it would do so again at each recovery.
pub fn too_large(what: &str, value: &Value, limit: u64) -> Option<Box<Failure>> {
    let bytes = Some(value.weight().total_bytes()).filter(|bytes| *bytes > limit)?;
    let (has, most) = (bytes >> 20, limit >> 20);
    let message =
        format!("{what} has {has} MiB, and its home can keep at most {most} MiB of one value");
    Some(Failure::new(FailureKind::OutOfMemory, message))
}

#[derive(Debug)]
pub enum Wait {
    Sleep(Duration),
    Signal { name: Arc<str>, timeout: Option<Duration> },
    Child { workflow: Arc<str>, input: Value },
}

/// The home's answer when asked for a step's record.
#[derive(Debug)]
pub enum Recall {
    /// The recorded value, or null if the value was left out.
    Found(Value),
    /// There is no record. Holds the `call_id`, if any, that the step keeps from before a redrive,
    /// without the run's id.
    Missing(Option<Arc<str>>),
}

/// The time until which the calls that carry this lease may begin. The engine extends or revokes it
/// while they wait.
#[derive(Clone, Debug, Default)]
pub struct Lease(pub(crate) Arc<AtomicU64>);

impl Lease {
    pub fn until(&self) -> Time {
        Duration::from_micros(self.0.load(Relaxed))
    }
}
