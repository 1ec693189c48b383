//! How far a `try` has got. Under `step` durability this is on record before anything acts on it, so
//! a replay does not go back into a part whose handler has begun.

use std::sync::Arc;

use levada_proto::peer::Halt;
use levada_proto::{Failure, Value};
use levada_workflow::{BodyId, Try};

use crate::End;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Try,
    Catch,
    Finally,
}

const PARTS: [(Part, &str); 3] =
    [(Part::Try, "try"), (Part::Catch, "catch"), (Part::Finally, "finally")];

pub(super) struct Progress {
    /// Its entry in the scopes inside, whose steps have other records and call ids when it changes.
    pub generation: u32,
    part: Part,
    /// The first in that part.
    pub failure: Option<Arc<Failure>>,
    /// What that part sees as `error`.
    pub error: Option<Arc<Failure>>,
    /// How the block will end if its `finally` succeeds.
    held: End,
}

impl Progress {
    pub fn new(generation: u32) -> Self {
        Self { generation, part: Part::Try, failure: None, error: None, held: Ok(Value::Null) }
    }

    pub fn body(&self, block: Try) -> Option<BodyId> {
        match self.part {
            Part::Try => Some(block.body),
            Part::Catch => block.catch,
            Part::Finally => block.finally,
        }
    }

    /// Goes on to the next part, or gives the block's end.
    pub fn leave_part(&mut self, block: Try, end: End, is_stopping: bool) -> Option<End> {
        let end = self.failure.take().map_or(end, |failure| Err(Halt::Failed(failure)));
        self.error = end.as_ref().err().map(|halt| halt.failure().clone()).or(self.error.take());
        match (self.part, end) {
            (Part::Try, Err(Halt::Failed(_))) if block.catch.is_some() && !is_stopping => {
                self.part = Part::Catch;
            }
            (Part::Try | Part::Catch, end) if block.finally.is_some() => {
                (self.part, self.held) = (Part::Finally, end);
            }
            (Part::Finally, Ok(_)) => return Some(self.held.clone()),
            (_, end) => return Some(end),
        }
        None
    }

    /// For when they are too large to record.
    pub fn replace_values(&mut self, why: Arc<Failure>) {
        for failure in self.failure.iter_mut().chain(&mut self.error) {
            *failure = why.clone();
        }
        if self.part == Part::Finally {
            (self.error, self.held) = (Some(why.clone()), Err(Halt::Failed(why)));
        }
    }

    /// This is stored, so a new field needs a default.
    pub fn to_record(&self, round: u32) -> Value {
        let error =
            |failure: &Option<Arc<Failure>>| failure.as_ref().map_or(Value::Null, |f| f.to_value());
        let held = match self.held {
            Ok(_) => "value",
            Err(Halt::Failed(_)) => "failed",
            Err(Halt::Stopped(_)) => "stopped",
        };
        Value::record([
            ("round", Value::Int(round.into())),
            ("generation", Value::Int(self.generation.into())),
            ("part", PARTS[self.part as usize].1.into()),
            ("failure", error(&self.failure)),
            ("error", error(&self.error)),
            ("held", held.into()),
            ("value", self.held.clone().unwrap_or_default()),
        ])
    }

    /// After a redrive, a block whose handler has run begins anew, and any other forgets its failure.
    pub fn from_record(record: &Value, round: u32) -> Option<Self> {
        let text = |key| record.field(key)?.as_text();
        let failure = |key| Failure::from_value(record.field(key)?).map(Arc::from);
        let written_in: u32 = record.field("round")?.as_number()?;
        let generation = record.field("generation")?.as_number()?;
        let (part, _) = PARTS.into_iter().find(|(_, name)| text("part") == Some(name))?;
        if written_in < round {
            return Some(Self::new(if part == Part::Try { generation } else { written_in + 1 }));
        }
        let held = match text("held")? {
            "value" => Ok(record.field("value")?.clone()),
            "failed" => Err(Halt::Failed(failure("error")?)),
            _ => Err(Halt::Stopped(failure("error")?)),
        };
        Some(Self { generation, part, failure: failure("failure"), error: failure("error"), held })
    }
}
