//! The entries of the table of calls: where each call is, and how its time was spent.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Call, Time};
use levada_proto::{Failure, FailureKind};
use levada_workflow::Function;

use crate::ids::{InstanceId, PoolId, Version};

/// A call, from when the engine asks for it until the engine hears of its end.
pub(crate) struct Entry<V> {
    pub call: Arc<Call>,
    pub version: Arc<V>,
    /// The instance that was last chosen for it. The call may since be back in a queue.
    pub instance: Option<InstanceId>,
    /// The number of instances that died just before they got the call.
    pub missed_deliveries: u32,
    /// How often its function has asked to be tried again later.
    pub deferrals: u32,
    /// Where its function was as its timeout neared.
    pub trace: Option<String>,
    /// When the call was submitted, and later when an instance last took it.
    pub since: Time,
    pub began_at: Option<Time>,
    /// When it last went on after waiting for memory, or `Time::MAX` while it waits.
    pub resumed_at: Time,
    pub queued_at: Time,
    cold_start: Duration,
    /// Starts up to this time are already counted in `cold_start`.
    counted_until: Time,
}

/// What has happened to a call up to some time.
pub struct CallRecord<V> {
    pub call: Arc<Call>,
    pub version: Arc<V>,
    pub queued_at: Time,
    /// The part of its wait in which its instance was starting.
    pub cold_start: Duration,
    /// When its function began to run, if it has.
    pub began_at: Option<Time>,
    pub until: Time,
    /// How long its instance had the call. None if the instance did not answer.
    pub answered_after: Option<Duration>,
    pub peak_bytes: Option<u64>,
}

impl<V: Version> Entry<V> {
    pub fn new(version: &Arc<V>, call: Call, now: Time) -> Self {
        let queued_at = now.saturating_sub(call.queued_for);
        Self {
            call: Arc::new(call),
            version: version.clone(),
            instance: None,
            missed_deliveries: 0,
            deferrals: 0,
            trace: None,
            since: queued_at,
            began_at: None,
            resumed_at: Time::ZERO,
            queued_at,
            cold_start: Duration::ZERO,
            counted_until: now,
        }
    }

    /// True if it was cancelled while an instance had it. The entry stays until the instance lets
    /// go.
    pub fn is_cancelled(&self) -> bool {
        self.call.cancelled.is_set()
    }

    pub fn pool(&self) -> PoolId {
        PoolId::of(&*self.version, self.call.function)
    }

    pub fn function(&self) -> &Function {
        &self.version.workflow().functions[self.call.function]
    }

    /// Counts the part of an instance's start for which this call waited.
    pub fn count_cold_start(&mut self, start: Range<Time>) {
        self.cold_start +=
            start.end.saturating_sub(start.start.max(self.since).max(self.counted_until));
        self.counted_until = self.counted_until.max(start.end);
    }

    /// Returns the failure of a cancelled call: a timeout if its time is up. The engine stops a
    /// call in the same way for a timeout as for any other cancellation.
    pub fn why_cancelled(&self, now: Time) -> Box<Failure> {
        let timeout = self.call.timeout;
        match self.began_at.filter(|at| now.saturating_sub(self.resumed_at.max(*at)) >= timeout) {
            Some(_) => {
                let message = format!("it took longer than its `timeout` of {timeout:?}");
                Box::new(Failure {
                    trace: self.trace.clone(),
                    ..*Failure::new(FailureKind::Timeout, message)
                })
            }
            None => Failure::new(FailureKind::Cancelled, ""),
        }
    }

    pub fn record(&self, now: Time) -> CallRecord<V> {
        CallRecord {
            call: self.call.clone(),
            version: self.version.clone(),
            queued_at: self.queued_at,
            cold_start: self.cold_start,
            began_at: self.began_at,
            until: now,
            answered_after: None,
            peak_bytes: None,
        }
    }
}
