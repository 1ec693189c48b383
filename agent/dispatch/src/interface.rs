//! What the dispatcher asks of its caller, and what instances report to it.

use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Call, CallId, Outcome};
use levada_proto::{Failure, OpId, PlanId};

use crate::calls::CallRecord;
use crate::ids::{DeviceId, InstanceId, PoolId};

/// The most calls that an instance holds, including the running one.
pub const PIPELINE_DEPTH: usize = 32;
/// An instance gives back pipelined calls that have waited this long in it.
pub const PIPELINE_PATIENCE: Duration = Duration::from_millis(2);
/// How long a call waits before it may be offloaded, and the least that offloading must save.
pub const OFFLOAD_DELAY: Duration = Duration::from_millis(100);
/// How long another node's call may be queued here with no instance starting, before it goes back.
pub(crate) const GUEST_PATIENCE: Duration = Duration::from_secs(1);

/// How long an instance is watched for `Effect::Sample`.
pub const SAMPLE_TIME: Duration = Duration::from_millis(20);

/// What the dispatcher asks its caller to do or to record.
pub enum Effect<V> {
    /// Start an instance of that function. Its last report must be `Gone`.
    StartInstance { id: InstanceId, version: Arc<V>, function: usize, devices: Vec<DeviceId> },
    /// End the instance at once.
    StopInstance(InstanceId),
    /// Have the instance run this call, after those that it already has.
    Deliver(InstanceId, Arc<Call>),
    /// Have the instance give back the pipelined calls that it has not begun.
    Withdraw(InstanceId),
    /// Tell the instance that this call is cancelled, and interrupt it after half of its `grace`.
    Cancel(InstanceId, CallId),
    /// Measure how much of its calls' time the instance wants a core, and report `Sampled`.
    Sample(InstanceId),
    /// Grant no token of the function's `rate` for that long, on any node.
    HoldRate { version: Arc<V>, function: usize, time: Duration },
    /// Wait for a token of the function's `rate`, and then tell the dispatcher.
    RequestRateToken { pool: PoolId, version: Arc<V>, function: usize },
    /// The instances that a new plan wanted are ready, or the error says which could not start.
    Warmed(PlanId, Result<(), String>),
    /// For the metrics: an instance has taken a call.
    CallTaken { version: Arc<V>, op: OpId, queued_for: Duration },
    /// For the metrics: a call hit its lowered memory limit, and runs again.
    CallRepeated { version: Arc<V>, function: usize },
    /// For the metrics: a call waits for memory to grow in.
    CallPaused { version: Arc<V>, function: usize },
    /// For the metrics: a call goes to another node.
    CallOffloaded { version: Arc<V>, function: usize },
    /// For the metrics and the step log: a call has ended.
    CallEnded(CallRecord<V>, Outcome),
}

/// What an instance's supervisor tells the dispatcher.
pub enum Report {
    /// The instance has loaded its function, and takes calls.
    Started {
        took: Duration,
    },
    StartFailed(Box<Failure>),
    /// Comes before `Started` if the program takes one call at a time, whatever its settings say.
    CannotShare,
    /// The instance is shared, and should get no more calls.
    Retiring,
    /// Where a call's function is, as its timeout nears.
    Located(CallId, String),
    /// Another call has kept this one from running, so its timeout begins anew.
    HeldUp(CallId),
    /// Of this much time in calls, the instance ran on a core or was queued for one that long.
    Sampled {
        computing: Duration,
        of: Duration,
    },
    /// The instance's memory limit has moved, or it has begun or ceased to wait for a higher one.
    Memory {
        limit_bytes: u64,
        is_paused: bool,
    },
    /// The process of an `exec` call has started.
    Begun(CallId),
    Answered {
        call: CallId,
        outcome: Outcome,
        peak_bytes: Option<u64>,
        /// The call's time by the instance's own clock, if it tells that.
        took: Option<Duration>,
    },
    /// The instance has not begun this call, because the call may not begin or it is retiring.
    Declined(CallId),
    /// The instance has not begun these pipelined calls, and never will.
    GivenBack(Vec<CallId>),
    /// The instance has died. The failure is None if it died before it got its call.
    Lost(Option<Box<Failure>>),
    /// The instance's call was refused memory that had been reclaimed, and must run again.
    HitLoweredLimit,
    /// A secret has changed, or the instance leaks or cannot have its memory back. Another must take the call.
    Outdated,
    /// Nothing of the instance is left, and its slot is free.
    Gone,
}
