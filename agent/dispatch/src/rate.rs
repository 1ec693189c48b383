//! Spaces out the calls of a function that has a `rate`.
//!
//! One call at a time is admitted to the scaler. It asks for a rate token only once it has an
//! instance, so that a cold start cannot bunch calls up. The others hold no instance meanwhile.

use std::collections::BTreeSet;
use std::time::Duration;

use levada_engine::{CallId, Time};

use crate::ids::InstanceId;

/// How long before the next token is due a call may take an instance.
const LEAD: Duration = Duration::from_secs(1);

pub(crate) struct RateLimiter {
    spacing: Duration,
    waiting: BTreeSet<CallId>,
    admitted: Option<CallId>,
    /// The instance that waits with the admitted call for a token.
    reserved: Option<InstanceId>,
    /// True while a token is requested. The token goes to whichever call is admitted when it comes.
    has_requested: bool,
    /// No call is admitted before this time.
    closed_until: Time,
}

impl RateLimiter {
    pub fn new(spacing: Duration) -> Self {
        let (waiting, admitted, reserved, has_requested, closed_until) = Default::default();
        Self { spacing, waiting, admitted, reserved, has_requested, closed_until }
    }

    /// Adds a call to the queue. If it was the admitted one, it has lost its instance and waits
    /// again.
    pub fn push(&mut self, call: CallId) {
        self.remove(call);
        self.waiting.insert(call);
    }

    /// Removes a call, and returns the instance that was reserved for it.
    pub fn remove(&mut self, call: CallId) -> Option<InstanceId> {
        self.waiting.remove(&call);
        self.admitted.take_if(|admitted| *admitted == call).and_then(|_| self.reserved.take())
    }

    /// Returns the next call for the scaler, if one may go now.
    pub fn admit(&mut self, now: Time) -> Option<CallId> {
        if self.admitted.is_some() || now < self.closed_until {
            return None;
        }
        self.admitted = self.waiting.pop_first();
        self.admitted
    }

    /// Admits no call before that time.
    pub fn hold_until(&mut self, time: Time) {
        self.closed_until = self.closed_until.max(time);
    }

    /// Returns when `admit` should be tried again.
    pub fn next_deadline(&self) -> Option<Time> {
        (self.admitted.is_none() && !self.waiting.is_empty()).then_some(self.closed_until)
    }

    /// Keeps an instance for the admitted call. Returns true if a token must now be requested.
    pub fn reserve(&mut self, instance: InstanceId) -> bool {
        self.reserved = Some(instance);
        !std::mem::replace(&mut self.has_requested, true)
    }

    /// Spends a token on the admitted call, and returns the call with its instance. If no call has
    /// an instance yet, the token is lost.
    pub fn take_token(&mut self, now: Time) -> Option<(InstanceId, CallId)> {
        self.has_requested = false;
        let going = self.reserved.take().zip(self.admitted)?;
        self.admitted = None;
        self.hold_until(now.saturating_add(self.spacing.saturating_sub(LEAD)));
        Some(going)
    }

    pub fn into_waiting(self) -> impl Iterator<Item = CallId> {
        self.waiting.into_iter()
    }
}
