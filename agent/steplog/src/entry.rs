//! What is recorded. These are stored by position, so any change to them is a new format.

use std::borrow::Cow;

use levada_proto::{FailureKind, Mark, Scope};
use serde::{Deserialize, Serialize};

/// A time or a duration in microseconds.
pub type Micros = u64;

/// One attempt at one execution of a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source<'a> {
    pub step: Cow<'a, str>,
    /// The item's index in each enclosing `foreach`.
    pub items: Scope,
    /// The iteration of each enclosing `loop`.
    pub iterations: Scope,
    pub attempt: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step<'a> {
    pub source: Source<'a>,
    pub work: Work<'a>,
    pub mark: Mark,
    /// The step whose end let this one begin.
    pub after: Mark,
    /// When the step was queued, in microseconds since 1970.
    pub queued_at: Micros,
    /// The time in the queue. `cold_start` and `run` follow it, and the three add up to the step's
    /// whole time.
    pub queue: Micros,
    pub cold_start: Micros,
    pub run: Micros,
    pub peak_bytes: Option<u64>,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub outcome: Outcome,
    /// The number of times that the run had been redriven when the step began.
    pub redrive: u32,
}

impl Step<'_> {
    /// Returns what identifies the step's execution within the run. All its attempts share this.
    pub fn execution(&self) -> (u32, Mark) {
        (self.redrive, self.mark)
    }

    /// Returns when the step ended or, if it has not, the time that it has reached.
    pub fn ended_at(&self) -> Micros {
        self.queued_at + self.queue + self.cold_start + self.run
    }

    pub fn into_owned(self) -> Step<'static> {
        let own = |text: Cow<str>| text.into_owned().into();
        let Source { step, items, iterations, attempt } = self.source;
        Step {
            source: Source { step: own(step), items, iterations, attempt },
            work: match self.work {
                Work::Call { function } => Work::Call { function: own(function) },
                Work::Sleep => Work::Sleep,
                Work::Wait { signal } => Work::Wait { signal: own(signal) },
                Work::Child { workflow } => Work::Child { workflow: own(workflow) },
            },
            mark: self.mark,
            after: self.after,
            queued_at: self.queued_at,
            queue: self.queue,
            cold_start: self.cold_start,
            run: self.run,
            peak_bytes: self.peak_bytes,
            input_bytes: self.input_bytes,
            output_bytes: self.output_bytes,
            outcome: self.outcome,
            redrive: self.redrive,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work<'a> {
    Call { function: Cow<'a, str> },
    Sleep,
    Wait { signal: Cow<'a, str> },
    Child { workflow: Cow<'a, str> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Queued,
    Running,
    Succeeded,
    Failed(Box<Error>),
    Cancelled,
}

impl Outcome {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed(_) => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: FailureKind,
    pub class: Option<String>,
    pub message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line<'a> {
    pub source: Source<'a>,
    /// When the line was printed, in microseconds since 1970.
    pub at: Micros,
    pub text: Cow<'a, str>,
    /// The number of times that the run had been redriven when the call began.
    pub redrive: u32,
}
