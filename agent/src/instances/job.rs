//! A call from when it is queued until it ends, and its record.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Call, Time};
use levada_proto::{Failure, FailureKind};
use levada_steplog::{Outcome, Step, Work};

use crate::catalog::Version;
use crate::recorder::{self, Recorder, micros};

pub(super) struct Job {
    pub call: Arc<Call>,
    pub version: Arc<Version>,
    /// When it was queued, and then when it was given to an instance.
    pub since: Time,
    pub missed_deliveries: u32,
    pub began_at: Option<Time>,
    pub peak_bytes: Option<u64>,
    queued_at: Time,
    /// The part of its wait in which its instance was starting.
    cold_start: Duration,
    noted: Time,
}

impl Job {
    pub fn new(version: &Arc<Version>, call: Call, now: Time) -> Self {
        Self {
            call: Arc::new(call),
            version: version.clone(),
            since: now,
            missed_deliveries: 0,
            began_at: None,
            peak_bytes: None,
            queued_at: now,
            cold_start: Duration::ZERO,
            noted: now,
        }
    }

    pub fn note_start(&mut self, start: Range<Time>) {
        // One that is given back may be told of a start again.
        self.cold_start += start.end.saturating_sub(start.start.max(self.since).max(self.noted));
        self.noted = self.noted.max(start.end);
    }

    pub fn record(&self, recorder: &Recorder, outcome: &levada_engine::Outcome, now: Time) {
        let Call { run, lineage, .. } = *self.call;
        recorder.note(run, &self.version.workflow, lineage, || {
            let (outcome, output_bytes) = recorder::outcome(outcome);
            Step { outcome, output_bytes, ..self.so_far(recorder, now) }
        });
    }

    /// The engine stops a call in the same way for its timeout as for any other reason.
    pub fn why_stopped(&self, now: Time) -> Box<Failure> {
        let timeout = self.call.timeout;
        match self.began_at.filter(|at| now - *at >= timeout) {
            Some(_) => Failure::new(
                FailureKind::Timeout,
                format!("it took longer than its `timeout` of {timeout:?}"),
            ),
            None => Failure::new(FailureKind::Cancelled, ""),
        }
    }

    pub fn so_far(&self, recorder: &Recorder, now: Time) -> Step<'_> {
        let (Call { place, attempt, function, arguments, lineage, .. }, workflow) =
            (&*self.call, &self.version.workflow);
        let began_at = self.began_at.unwrap_or(now);
        Step {
            source: recorder::source(workflow, place, *attempt),
            work: Work::Call { function: workflow.functions[*function].name.as_str().into() },
            mark: place.mark(),
            after: lineage.after,
            queued_at: recorder.at(self.queued_at),
            queue: micros((began_at - self.queued_at).saturating_sub(self.cold_start)),
            cold_start: micros(self.cold_start),
            run: micros(now - began_at),
            peak_bytes: self.peak_bytes,
            input_bytes: arguments.weight().total_bytes(),
            output_bytes: 0,
            outcome: if self.began_at.is_some() { Outcome::Running } else { Outcome::Queued },
            redrive: lineage.redrives,
        }
    }
}
