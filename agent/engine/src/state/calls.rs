//! The state of an op that waits for an instance or for the home.

use std::sync::Arc;
use std::time::Duration;

use levada_proto::peer::FailureToken;
use levada_proto::{Mark, OpId, Value};
use levada_workflow::OpKind;

use super::offloads::Offload;
use crate::routes::Routes;
use crate::types::{Place, Time};

/// An op that waits for an instance, or for the home.
pub(crate) struct OpenCall {
    pub place: Place,
    /// The call's arguments while another attempt may follow, or its value while that is being
    /// recorded.
    pub kept: Value,
    pub attempt: u32,
    pub stage: Stage,
    /// The `call_id` that the call keeps from before a redrive, without the run's id.
    pub former_id: Option<Arc<str>>,
    /// How the call will end, once it has been told to stop. During a recall: how it will end if
    /// there is no record, because its arguments cannot be computed.
    pub failure_token: Option<FailureToken>,
    /// The step whose end let the call begin.
    pub after: Mark,
    /// Where its function was as its timeout neared.
    pub trace: Option<Box<str>>,
    /// Set while this attempt is with another node.
    pub offload: Option<Box<Offload>>,
}

impl OpenCall {
    pub fn new(place: Place, kept: Value, stage: Stage) -> Self {
        Self {
            place,
            kept,
            attempt: 1,
            stage,
            former_id: None,
            failure_token: None,
            after: Mark::default(),
            trace: None,
            offload: None,
        }
    }

    pub(crate) fn time_running(&self, routes: &Routes, now: Time) -> Duration {
        let Stage::Running { until } = self.stage else { return Duration::ZERO };
        now.saturating_add(call_settings(routes, self.place.op).timeout).saturating_sub(until)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        matches!(self.stage, Stage::Stopping)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Recalling,
    Queued,
    Running { until: Time },
    BackingOff { until: Time },
    Stopping,
    Recording,
    Waiting,
}

/// Returns the function, timeout and retry policy of a call op.
pub(crate) fn call_settings(routes: &Routes, op: OpId) -> &levada_workflow::Call {
    match &routes.graph().op(op).kind {
        OpKind::Call(call) => call,
        _ => unreachable!("only a call op makes calls"),
    }
}
