//! How far a `try` has got. In a durable run this is on record before anything acts on it, so a
//! replay does not go back into a part whose handler has begun.

use std::sync::Arc;

use levada_proto::peer::FailureToken;
use levada_proto::value::Entries;
use levada_proto::{Failure, FailureKind, Value};
use levada_workflow::{BodyId, Try};

use crate::types::OpEnd;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Try,
    Catch,
    Finally,
}

const PARTS: [(Part, &str); 3] =
    [(Part::Try, "try"), (Part::Catch, "catch"), (Part::Finally, "finally")];

/// How far a `try` block has got, as its record stores it.
#[derive(Clone)]
pub struct Progress {
    /// The redrive in which this was written.
    pub redrives: u32,
    /// The block's entry in the scopes inside it. When it changes, the steps inside get new records
    /// and call ids.
    pub generation: u32,
    /// False in a record that only sets the generation for when the block begins anew.
    pub has_begun: bool,
    pub part: Part,
    /// The first failure in the current part.
    pub failure: Option<Arc<Failure>>,
    /// What the current part sees as `error`.
    pub error: Option<Arc<Failure>>,
    /// What the `catch` saw as `error`, if that has begun.
    pub caught: Option<Arc<Failure>>,
    /// True while a redrive is finishing the block's handlers. If they run to their end and the
    /// block fails, it begins anew.
    pub begins_anew: bool,
    /// How the block will end if its `finally` succeeds.
    pub held: OpEnd,
}

impl Progress {
    pub fn new(redrives: u32, generation: u32) -> Self {
        let (part, held) = (Part::Try, Ok(Value::Null));
        let (failure, error, caught) = (None, None, None);
        Self {
            redrives,
            generation,
            has_begun: true,
            part,
            failure,
            error,
            caught,
            begins_anew: false,
            held,
        }
    }

    pub(crate) fn body(&self, block: Try) -> Option<BodyId> {
        match self.part {
            Part::Try => Some(block.body),
            Part::Catch => block.catch,
            Part::Finally => block.finally,
        }
    }

    /// Goes on to the next part, or returns the block's end.
    pub(crate) fn leave_part(
        &mut self,
        block: Try,
        end: OpEnd,
        is_stopping: bool,
    ) -> Option<OpEnd> {
        let end = self.failure.take().map_or(end, |failure| Err(FailureToken::Failed(failure)));
        self.begins_anew &= !is_stopping
            && end.as_ref().err().is_none_or(|failure_token| failure_token.failure().is_deliberate);
        self.error = end
            .as_ref()
            .err()
            .map(|failure_token| failure_token.failure().clone())
            .or(self.error.take());
        match (self.part, end) {
            (Part::Try, Err(FailureToken::Failed(_))) if block.catch.is_some() && !is_stopping => {
                (self.part, self.caught) = (Part::Catch, self.error.clone());
            }
            (Part::Try | Part::Catch, end) if block.finally.is_some() => {
                (self.part, self.held) = (Part::Finally, end);
            }
            (Part::Finally, Ok(_)) => return self.end_block(self.held.clone()),
            (_, end) => return self.end_block(end),
        }
        None
    }

    /// True if a part that is over has failed by anything but a `fail` step.
    pub fn has_unintended_failure(&self) -> bool {
        let mut failures =
            self.caught.iter().chain(self.held.as_ref().err().map(FailureToken::failure));
        failures.any(|failure| !failure.is_deliberate)
    }

    fn end_block(&mut self, end: OpEnd) -> Option<OpEnd> {
        match end {
            Err(_) if self.begins_anew => {
                *self = Self::new(self.redrives, self.generation + 1);
                None
            }
            Err(FailureToken::Failed(failure))
                if failure.is_deliberate && self.has_unintended_failure() =>
            {
                let failure = Failure { is_deliberate: false, ..Arc::unwrap_or_clone(failure) };
                Some(Err(FailureToken::Failed(failure.into())))
            }
            end => Some(end),
        }
    }

    /// Like `leave_part`, for the `try` around a whole workflow. Its `finally` is `on_failure`,
    /// which follows only a failure and cannot change the result.
    pub(crate) fn leave_outer_part(&mut self, block: Try, end: OpEnd) -> Option<OpEnd> {
        if self.part == Part::Finally {
            return Some(self.held.clone());
        }
        let failure = self.failure.as_ref().or(end.as_ref().err().map(FailureToken::failure));
        let has_failed = failure.is_some_and(|failure| failure.kind != FailureKind::Cancelled);
        self.leave_part(Try { finally: block.finally.filter(|_| has_failed), ..block }, end, false)
    }

    /// Replaces the failures and the held value with `why`, when they are too large to record.
    pub(crate) fn replace_values(&mut self, why: Arc<Failure>) {
        for failure in self.failure.iter_mut().chain(&mut self.error).chain(&mut self.caught) {
            *failure = why.clone();
        }
        if self.part == Part::Finally {
            (self.error, self.held) = (Some(why.clone()), Err(FailureToken::Failed(why)));
        }
    }

    /// Returns the progress as a record. Records are stored, so a new field needs a default.
    pub fn to_record(&self) -> Value {
        let error = |failure: &Option<Arc<Failure>>| {
            let Some(Value::Map(fields)) = failure.as_ref().map(|failure| failure.to_value())
            else {
                return Value::Null;
            };
            let mut fields = Entries::clone(&fields);
            let is_deliberate = failure.as_ref().is_some_and(|failure| failure.is_deliberate);
            fields.insert("is_deliberate".into(), Value::Bool(is_deliberate));
            Value::map(fields)
        };
        let held = match self.held {
            Ok(_) => "value",
            Err(FailureToken::Failed(_)) => "failed",
            Err(FailureToken::Stopped(_)) => "stopped",
        };
        Value::record([
            ("round", Value::Int(self.redrives.into())),
            ("has_begun", Value::Bool(self.has_begun)),
            ("generation", Value::Int(self.generation.into())),
            ("part", PARTS[self.part as usize].1.into()),
            ("failure", error(&self.failure)),
            ("error", error(&self.error)),
            ("caught", error(&self.caught)),
            ("begins_anew", Value::Bool(self.begins_anew)),
            ("held", held.into()),
            ("value", self.held.clone().unwrap_or_default()),
        ])
    }

    pub fn from_record(record: &Value) -> Option<Self> {
        let text = |key| record.field(key)?.as_text();
        let failure = |key| {
            let fields = record.field(key)?;
            let is_deliberate = matches!(fields.field("is_deliberate"), Some(Value::Bool(true)));
            Some(Arc::new(Failure { is_deliberate, ..*Failure::from_value(fields)? }))
        };
        let held = match text("held")? {
            "value" => Ok(record.field("value")?.clone()),
            "failed" => Err(FailureToken::Failed(failure("error")?)),
            _ => Err(FailureToken::Stopped(failure("error")?)),
        };
        let part = PARTS.into_iter().find(|(_, name)| text("part") == Some(name))?.0;
        // Format 1 has no `caught`. Until a `catch` has failed, `error` is the same.
        let caught = failure("caught").or(failure("error").filter(|_| held.is_ok()));
        Some(Self {
            redrives: record.field("round")?.as_number()?,
            generation: record.field("generation")?.as_number()?,
            has_begun: !matches!(record.field("has_begun"), Some(Value::Bool(false))),
            part,
            caught,
            begins_anew: matches!(record.field("begins_anew"), Some(Value::Bool(true))),
            failure: failure("failure"),
            error: failure("error"),
            held,
        })
    }
}
