//! The walk at a `try`.
//!
//! Until a handler begins, the steps inside follow the usual rule. From then on their work may have
//! been undone, so the block is kept whole or not at all. A recovery keeps it, and so does a
//! redrive if it has succeeded. A handler that was cut short is finished first, since half a refund
//! is no ground for a new charge. A block that fails with its handlers finished begins anew.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use levada_engine::{Part, Progress, step_key};
use levada_proto::{Failure, OpId, Value};
use levada_workflow::{BodyId, OpKind, Try};

use super::layout::ops_in;
use super::stored::Content;
use super::subject::Read;
use super::survey::Seen;
use super::walk::{Position, Walk};
use crate::host::Host;
use crate::replay::survey;

/// Returns the record of a block that will begin anew.
pub(super) fn anew(redrives: u32, generation: u32) -> Progress {
    Progress { has_begun: false, ..Progress::new(redrives, generation) }
}

/// What the walk has found of a block.
struct Found {
    progress: Progress,
    /// True if the record must be written again.
    is_changed: bool,
    /// True if the record is from before the latest redrive, so that what failed is tried again.
    is_old: bool,
    /// The signature of the parts before the `finally`: first the survey's, and then this walk's.
    signature: Option<u64>,
}

/// What the records give of one part of a block.
struct Walked {
    value: Option<Value>,
    /// True if a step in the part has failed unintentionally, or has not ended. A `fail` step is
    /// intentional.
    is_cut_short: bool,
}

impl<H: Host> Walk<'_, H> {
    /// Walks a `try`, and returns its value if the records finish it.
    pub async fn attempt(
        &mut self,
        op: OpId,
        parts: Try,
        position: &Position,
    ) -> Read<Option<Value>> {
        let key = step_key(self.graph, op, &position.scope);
        let is_outer = self.graph.outer_try() == Some(op);
        let ends_with_body = parts.finally.is_none() || is_outer;
        let Some(mut found) = self.find_try(op, position, &key).await? else {
            let value = self.body(parts.body, &position.in_part(0), Value::Null).await?;
            self.was_handled = false;
            return Ok(self.leave_try(value.filter(|_| ends_with_body)));
        };
        self.idle_ops = 0;
        let Progress { redrives, generation, .. } = found.progress;
        if found.is_old && is_outer {
            // `on_failure` changes nothing of what a redrive keeps.
            (found.progress, found.is_changed) = (Progress::new(redrives, generation), true);
        }
        found.is_changed |= found.is_old && found.progress.failure.take().is_some();
        let (inner, wanted_before) = (position.in_part(generation), self.wanted.len());
        let walked = match found.progress.part {
            Part::Try => {
                let value = self.body(parts.body, &inner, Value::Null).await?;
                Some(value.filter(|_| ends_with_body))
            }
            _ if position.retried == Some(op) => None,
            _ => {
                let inner = Position { handled_by: self.names.get(op.index()).cloned(), ..inner };
                self.handled(op, parts, &inner, &mut found).await?
            }
        };
        self.was_handled = found.progress.part != Part::Try;
        let Some(value) = walked else {
            self.wanted.truncate(wanted_before);
            self.wanted
                .push((key, Content::New(anew(self.redrives(), generation + 1).to_record())));
            self.interrupted += usize::from(found.progress.has_unintended_failure());
            return Ok(None);
        };
        let Found { mut progress, mut is_changed, is_old, signature } = found;
        if is_old && value.is_none() && progress.part != Part::Try {
            // Mark the record as this redrive's, so that a recovery does not judge the handlers
            // again when they have gone further.
            (progress.redrives, is_changed) = (self.redrives(), true);
        }
        let content = match is_changed {
            true => Content::New(progress.to_record()),
            false => Content::Stored(key.clone()),
        };
        self.wanted.push((key, content));
        let value = value.filter(|_| progress.failure.is_none());
        if let Some(address) = self.address(op, position).filter(|_| self.earlier().is_none()) {
            let what = survey::Try { progress, signature: signature.unwrap_or(0) };
            self.survey
                .tries
                .insert(address, Seen { what, handled_by: position.handled_by.clone() });
        }
        Ok(self.leave_try(value))
    }

    /// Passes a block's value on, and counts the block as interrupted if it has none. A block that
    /// has yet to end was cut short, even if all that failed in it is a `fail` step.
    fn leave_try(&mut self, value: Option<Value>) -> Option<Value> {
        self.interrupted += usize::from(value.is_none());
        value
    }

    /// Walks a block whose handler has begun. Returns None if it must begin anew, and else its
    /// value, if the records finish it.
    async fn handled(
        &mut self,
        op: OpId,
        parts: Try,
        position: &Position,
        found: &mut Found,
    ) -> Read<Option<Option<Value>>> {
        let progress = &mut found.progress;
        let (catch, is_in_catch) =
            (parts.catch.filter(|_| progress.caught.is_some()), progress.part == Part::Catch);
        let lacks_a_part =
            progress.caught.is_some() && catch.is_none() || !is_in_catch && parts.finally.is_none();
        let (wanted_before, signature_before) = (self.wanted.len(), self.signature);
        let mut value = self.settled_part(parts.body, position, Value::Null).await?;
        self.sign(op, position, ("try", value.is_some()));
        let of_body = wanted_before..self.wanted.len();

        // Once the `finally` has run, a `catch` may still undo things, but may not give the block a
        // value.
        let always_fails = |catch| {
            let mut kinds = self.graph.body(catch).ops.iter().map(|op| &self.graph.op(*op).kind);
            kinds.any(|kind| matches!(kind, OpKind::Fail(_) | OpKind::Raise(_)))
        };
        let is_catch_open = is_in_catch
            || found.is_old && progress.held.is_err() && catch.is_some_and(always_fails);
        let mut is_catch_cut_short = false;
        if let Some(catch) = catch {
            let error = value_of(&progress.caught);
            Walked { value, is_cut_short: is_catch_cut_short } = match is_catch_open {
                true => self.open_part(catch, position, error).await?,
                false => Walked {
                    value: self.settled_part(catch, position, error).await?,
                    is_cut_short: false,
                },
            };
            self.sign(op, position, ("catch", value.is_some()));
        }
        let signature = self.signature.wrapping_sub(signature_before);
        let differs = match found.signature.replace(signature) {
            // The block's steps will be done again anyway, so only the user's `from` can make it
            // skip its handlers.
            Some(_) if progress.begins_anew => self.is_done_again_in(parts.body),
            earlier => earlier.is_some_and(|earlier| earlier != signature),
        };
        if differs || lacks_a_part {
            return Ok(None);
        }
        if !is_in_catch {
            // A new version may compute another value from the same calls.
            if let (Ok(held), Some(value), Some(_)) = (&mut progress.held, value, self.earlier()) {
                *held = value;
            }
            value = progress.held.clone().ok();
        }

        // The `finally` has records before it is due if a redrive has gone back to the `catch`.
        let cleanup = match parts.finally {
            Some(finally) => self.open_part(finally, position, value_of(&progress.error)).await?,
            None => Walked { value: Some(Value::Null), is_cut_short: false },
        };
        let is_cleanup_cut_short = !is_in_catch && cleanup.is_cut_short;
        let has_failed =
            value.is_none() || !is_in_catch && cleanup.value.is_none() && !is_cleanup_cut_short;
        if found.is_old && has_failed {
            if !is_catch_cut_short && !is_cleanup_cut_short {
                return Ok(None);
            }
            if is_catch_cut_short {
                (progress.part, progress.held) = (Part::Catch, Ok(Value::Null));
                progress.error = progress.caught.clone();
            }
            progress.begins_anew = true;
        }
        if progress.begins_anew {
            // The body's waits will need new signals, which may come with the old keys.
            self.wanted.drain(of_body);
        }
        let has_ended =
            cleanup.value.is_some() && (progress.part == Part::Finally || parts.finally.is_none());
        Ok(Some(value.filter(|_| has_ended)))
    }

    async fn open_part(&mut self, part: BodyId, position: &Position, error: Value) -> Read<Walked> {
        let mishaps = |walk: &Self| walk.interrupted + walk.failed_expressions.load(Relaxed);
        let before = mishaps(self);
        let value = self.body(part, position, error).await?;
        Ok(Walked { is_cut_short: value.is_none() && mishaps(self) > before, value })
    }

    async fn find_try(&self, op: OpId, position: &Position, key: &str) -> Read<Option<Found>> {
        if let Some(earlier) = self.earlier() {
            let seen = self.address(op, position).and_then(|address| earlier.tries.get(&address));
            return Ok(seen.filter(|seen| seen.handled_by == position.handled_by).map(|seen| {
                Found {
                    progress: seen.what.progress.clone(),
                    is_changed: true,
                    is_old: false,
                    signature: Some(seen.what.signature),
                }
            }));
        }
        if !self.stored.has(key) {
            return Ok(None);
        }
        let (progress, is_changed) = self.subject.read_progress(key).await?;
        let is_old = progress.redrives < self.redrives() && !position.is_settled;
        Ok(Some(Found { progress, is_changed, is_old, signature: None }))
    }

    /// Keeps all the records of a part that is over. The part is walked only to compare or
    /// inspect its steps.
    async fn settled_part(
        &mut self,
        part: BodyId,
        position: &Position,
        start: Value,
    ) -> Read<Option<Value>> {
        if self.compares() || self.has_focus_in(part) {
            return self
                .body(part, &Position { is_settled: true, ..position.clone() }, start)
                .await;
        }
        for record in self.stored.inside(&position.scope, ops_in(self.graph, part)) {
            self.wanted.push((record.key.clone(), Content::Stored(record.key.clone())));
            self.pacer.pace().await;
        }
        Ok(None)
    }
}

impl Position {
    fn in_part(&self, generation: u32) -> Self {
        let mut position = self.clone();
        position.scope.push(generation);
        position
    }
}

fn value_of(error: &Option<Arc<Failure>>) -> Value {
    error.as_ref().map_or(Value::Null, |error| error.to_value())
}
