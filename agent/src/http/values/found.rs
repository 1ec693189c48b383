//! Lays out all that was found of one step as its attempts, with secrets masked.

use std::collections::BTreeMap;
use std::sync::Arc;

use levada_home::End;
use levada_instance::Mask;
use levada_proto::cluster::Member;
use levada_proto::{Failure, NodeId, RunId, Value};
use levada_steplog::{FailedAttempt, Outcome, Position, SMALL_ARGUMENTS_BYTES, Snapshot, Step};
use schemars::JsonSchema;
use serde::Serialize;

use super::shown::{INLINE_BYTES, Masked, ShownValue};
use super::sources::Execution;
use super::whole::Location;
use crate::http::masks::mask_logged;
use crate::http::steps::kind_and_target;

/// The JSON of arguments in one answer, past which earlier attempts get a preview.
const ANSWER_BYTES: usize = 4 << 20;

#[derive(Serialize, JsonSchema)]
pub(super) struct AttemptValues {
    /// Null if only the run's home knows of it, as of a result that a redrive has kept.
    attempt: Option<u32>,
    redrive: u32,
    node: Option<String>,
    /// `call`, `sleep`, `wait` or `workflow`.
    kind: &'static str,
    /// Its function, signal or workflow.
    target: Option<String>,
    /// `queued`, `running`, `succeeded`, `failed` or `cancelled`.
    status: &'static str,
    /// Of a call, or the input of a child run. Null if they are not on record.
    arguments: Option<ShownValue>,
    /// Null if it is not on record.
    result: Option<ShownValue>,
    error: Option<AttemptError>,
}

#[derive(Serialize, JsonSchema)]
struct AttemptError {
    kind: &'static str,
    r#type: Option<String>,
    message: String,
    /// Python's traceback; after a crash, the last that the instance printed.
    trace: Option<String>,
    /// A command's exit status, or the data of a child run's `fail` step.
    data: serde_json::Value,
}

/// An attempt, as its node has it.
pub(super) struct Logged {
    pub node: Member,
    pub step: Step<'static>,
    /// Its entry as a failure.
    pub entry: Option<(Position, FailedAttempt)>,
}

impl Logged {
    pub fn has_whole_arguments(&self) -> bool {
        self.entry.as_ref().is_some_and(|(_, entry)| {
            entry.large.is_some() || entry.arguments.as_ref().is_some_and(|it| it.is_whole)
        })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.step.outcome, Outcome::Failed(_))
    }
}

/// All that has been found of one step, before it is masked.
pub(super) struct Found {
    pub run: RunId,
    pub redrives: u32,
    pub wanted: Execution,
    pub attempts: Vec<Logged>,
    /// The large arguments that were fetched, by their node and their position there.
    pub large: BTreeMap<(NodeId, Position), Snapshot>,
    /// The step's arguments and result by the home's records.
    pub arguments: Option<Value>,
    pub result: Option<Value>,
    /// The run's end, if this step may have failed the run.
    pub end: Option<Arc<End>>,
    /// The step's kind and target in the run's version.
    pub work: Option<(&'static str, Option<String>)>,
}

impl Found {
    /// Masks all that was found, and lays it out as attempts. Blocks.
    pub fn describe(&self, mask: &Mask) -> Vec<AttemptValues> {
        let [arguments, result] = [(&self.arguments, false), (&self.result, true)]
            .map(|(value, is_result)| self.show_recorded(value.as_ref()?, is_result, mask));
        // The records are of the step's latest execution, and so of its last attempt and those that
        // it has retried.
        let last = self.attempts.last().map(|last| &last.step).filter(|last| {
            last.redrive == self.redrives
                && (result.is_none() || matches!(last.outcome, Outcome::Succeeded))
        });
        let mut retried = last.map(|last| (last.execution(), last.source.attempt));
        let (mut attempts, mut room, mut masked) = (Vec::new(), ANSWER_BYTES, BTreeMap::new());
        for logged @ Logged { step, .. } in self.attempts.iter().rev() {
            let is_latest = retried == Some((step.execution(), step.source.attempt));
            retried = retried.filter(|_| is_latest).map(|(of, attempt)| (of, attempt - 1));
            let most_bytes = room.clamp(SMALL_ARGUMENTS_BYTES as usize * 2, INLINE_BYTES);
            let mut attempt = self.describe_logged(logged, mask, &mut masked, most_bytes);
            if is_latest && !logged.has_whole_arguments() && arguments.is_some() && room > 0 {
                attempt.arguments.clone_from(&arguments);
            }
            room =
                room.saturating_sub(attempt.arguments.as_ref().map_or(0, ShownValue::text_bytes));
            attempts.push(attempt);
        }
        attempts.reverse();
        match (last, attempts.last_mut()) {
            (Some(step), Some(attempt)) => {
                attempt.result = result;
                let is_the_runs = |failure: &Failure| match &step.outcome {
                    Outcome::Failed(error) => failure.message.starts_with(&error.message),
                    _ => false,
                };
                let has_entry = self.attempts.last().is_some_and(|last| last.entry.is_some());
                if !has_entry && self.failure().is_some_and(is_the_runs) {
                    attempt.error = self.runs_error(mask);
                }
            }
            _ => attempts.extend(self.describe_recorded(arguments, result, mask)),
        }
        attempts
    }

    fn describe_logged(
        &self,
        logged @ Logged { node, step, entry }: &Logged,
        mask: &Mask,
        masked: &mut BTreeMap<(NodeId, Position), Option<Masked>>,
        most_bytes: usize,
    ) -> AttemptValues {
        let size = step.input_bytes;
        let arguments = entry.as_ref().and_then(|(position, entry)| {
            let links = (logged.has_whole_arguments())
                .then(|| Location::StepLog(node.id, *position, size).links(self.run));
            let whole = entry.large.map(|large| (node.id, large)).and_then(|key| {
                let read = || Masked::kept(self.large.get(&key)?, size, mask).ok();
                masked.entry(key).or_insert_with(read).as_ref()
            });
            Some(match whole {
                Some(whole) => whole.show(links, most_bytes),
                None => Masked::kept(entry.arguments.as_ref()?, size, mask)
                    .ok()?
                    .show(links, usize::MAX),
            })
        });
        let entry = entry.as_ref().map(|(_, entry)| entry);
        let error = match &step.outcome {
            Outcome::Failed(error) => Some(AttemptError {
                kind: error.kind.name(),
                r#type: error.class.clone().map(|class| mask.text(class)),
                message: mask_logged(mask, &error.message),
                trace: entry.and_then(|it| it.trace.as_ref()).map(|it| mask.text_with_cuts(it)),
                data: plain(entry.and_then(|it| Masked::kept(it.data.as_ref()?, 0, mask).ok())),
            }),
            _ => None,
        };
        let (kind, target) = kind_and_target(step.work.clone());
        AttemptValues {
            attempt: Some(step.source.attempt),
            redrive: step.redrive,
            node: Some(node.name.clone()),
            kind,
            target,
            status: step.outcome.name(),
            arguments,
            result: None,
            error,
        }
    }

    /// Describes the step's latest execution from the home's records alone, if they say how it
    /// ended.
    fn describe_recorded(
        &self,
        arguments: Option<ShownValue>,
        result: Option<ShownValue>,
        mask: &Mask,
    ) -> Option<AttemptValues> {
        // A run's error does not say in which turn of a loop it arose.
        let may_have_failed = result.is_none() && self.wanted.turns.is_empty();
        let error = self.runs_error(mask).filter(|_| may_have_failed);
        let (kind, target) = self.work.clone().filter(|_| result.is_some() || error.is_some())?;
        let status = if result.is_some() { "succeeded" } else { "failed" };
        let (attempt, redrive, node) = (None, self.redrives, None);
        Some(AttemptValues {
            attempt,
            redrive,
            node,
            kind,
            target,
            status,
            arguments,
            result,
            error,
        })
    }

    fn show_recorded(&self, value: &Value, is_result: bool, mask: &Mask) -> Option<ShownValue> {
        let location =
            Location::Records { of: self.wanted.clone(), redrive: self.redrives, is_result };
        let masked = Masked::whole(value, mask).or_else(|_| Masked::preview(value, mask)).ok()?;
        Some(masked.show(Some(location.links(self.run)), INLINE_BYTES))
    }

    fn failure(&self) -> Option<&Failure> {
        self.end.as_ref()?.failure.as_deref()
    }

    fn runs_error(&self, mask: &Mask) -> Option<AttemptError> {
        let (failure, data) = (self.failure()?, self.end.as_ref()?.value.to_value());
        Some(AttemptError {
            kind: failure.kind.name(),
            r#type: failure.types.first().map(|class| mask.text(class.clone())),
            message: mask.text_with_cuts(&failure.message),
            trace: failure.trace.as_ref().map(|trace| mask.text_with_cuts(trace)),
            data: plain(data.and_then(|data| Masked::whole(&data, mask)).ok()),
        })
    }
}

fn plain(data: Option<Masked>) -> serde_json::Value {
    data.and_then(|data| serde_json::from_str(&data.json.text).ok()).unwrap_or_default()
}
