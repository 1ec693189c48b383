//! The walk at a `try`.
//!
//! Until a handler begins, the steps inside follow the usual rule. From then on their work may have
//! been undone, so the block is kept whole or not at all. A recovery keeps it. A redrive keeps it if it
//! has succeeded, or has only its `finally` left to finish; otherwise the block begins anew.

use levada_engine::{Part, Progress, step_key};
use levada_proto::{OpId, Value};
use levada_workflow::{BodyId, Try};

use super::layout::ops_in;
use super::survey::{self, Seen};
use super::walk::{Site, Walk};
use super::{Content, Read};
use crate::Host;

/// The record of a block that will begin anew.
pub(super) fn anew(round: u32, generation: u32) -> Progress {
    Progress { has_begun: false, ..Progress::new(round, generation) }
}

/// What the walk has found of a block.
struct Found {
    progress: Progress,
    /// Whether the record must be written again.
    is_changed: bool,
    /// Whether the record is from before the latest redrive, so that what failed is tried again.
    is_old: bool,
    /// The signature that the survey gave to the block's finished parts.
    signature: Option<u64>,
}

impl<H: Host> Walk<'_, H> {
    pub async fn attempt(&mut self, op: OpId, parts: Try, site: &Site) -> Read<Option<Value>> {
        let key = step_key(self.graph, op, &site.scope);
        let is_outer = self.graph.outer_try() == Some(op);
        let Some(mut found) = self.find_try(op, site, &key).await? else {
            let value = self.body(parts.body, &site.in_part(0), Value::Null).await?;
            return Ok(value.filter(|_| parts.finally.is_none() || is_outer));
        };
        self.idle_ops = 0;
        let Progress { round, generation, .. } = found.progress;
        if found.is_old && is_outer {
            // `on_failure` changes nothing of what a redrive keeps.
            (found.progress, found.is_changed) = (Progress::new(round, generation), true);
        }
        let mut inner = site.in_part(generation);
        let (wanted_before, signature_before) = (self.wanted.len(), self.signature);
        let mut value = match found.progress.part {
            Part::Try => self.body(parts.body, &inner, Value::Null).await?,
            _ => {
                inner.sealed_by = self.names.get(op.index()).cloned();
                self.handled_parts(op, parts, &inner, &mut found).await?
            }
        };
        let Found { mut progress, mut is_changed, is_old, signature } = found;
        let own_signature = self.signature.wrapping_sub(signature_before);
        let has_failed = match progress.part {
            Part::Try => false,
            Part::Catch => value.is_none() || progress.failure.is_some(),
            Part::Finally => value.is_none(),
        };
        let differs =
            progress.part != Part::Try && signature.is_some_and(|its| its != own_signature);
        if has_failed && is_old || differs {
            self.wanted.truncate(wanted_before);
            let record = anew(self.round(), generation + 1).to_record();
            self.wanted.push((key, Content::New(record)));
            return Ok(None);
        }
        is_changed |= is_old && progress.failure.take().is_some();
        if let (Part::Finally, Some(finally)) = (progress.part, parts.finally) {
            let cleaned = self.body(finally, &inner, error_of(&progress)).await?;
            value = value.filter(|_| cleaned.is_some());
        } else if parts.finally.is_some() && !is_outer {
            value = None;
        }
        let content = match is_changed {
            true => Content::New(progress.to_record()),
            false => Content::Stored(key.clone()),
        };
        self.wanted.push((key, content));
        let value = value.filter(|_| progress.failure.is_none());
        if let Some(address) = self.address(op, site).filter(|_| self.earlier().is_none()) {
            let what = survey::Try { progress, signature: own_signature };
            self.survey.tries.insert(address, Seen { what, sealed_by: site.sealed_by.clone() });
        }
        Ok(value)
    }

    async fn find_try(&self, op: OpId, site: &Site, key: &str) -> Read<Option<Found>> {
        if let Some(earlier) = self.earlier() {
            let seen = self.address(op, site).and_then(|address| earlier.tries.get(&address));
            return Ok(seen.filter(|seen| seen.sealed_by == site.sealed_by).map(|seen| Found {
                progress: seen.what.progress.clone(),
                is_changed: true,
                is_old: false,
                signature: Some(seen.what.signature),
            }));
        }
        if !self.stored.has(key) {
            return Ok(None);
        }
        let (progress, is_changed) = self.subject.read_progress(key).await?;
        let is_old = progress.round < self.round() && !site.is_settled;
        Ok(Some(Found { progress, is_changed, is_old, signature: None }))
    }

    /// Walks the parts before the `finally`, of a block whose handler has begun. Gives their value.
    async fn handled_parts(
        &mut self,
        op: OpId,
        parts: Try,
        site: &Site,
        Found { progress, .. }: &mut Found,
    ) -> Read<Option<Value>> {
        let mut value = self.settled_part(parts.body, site, Value::Null).await?;
        self.sign(op, site, ("try", value.is_some()));
        if let Some(catch) = parts.catch.filter(|_| progress.error.is_some()) {
            value = match progress.part {
                Part::Catch => self.body(catch, site, error_of(progress)).await?,
                _ => self.settled_part(catch, site, error_of(progress)).await?,
            };
            self.sign(op, site, ("catch", value.is_some()));
        }
        if progress.part == Part::Catch {
            return Ok(value);
        }
        self.sign(op, site, ("finally", parts.finally.is_some()));
        // A new version may compute another value from the same calls.
        if let (Ok(held), Some(value), Some(_)) = (&mut progress.held, value, self.earlier()) {
            *held = value;
        }
        Ok(progress.held.clone().ok())
    }

    /// A part that is over keeps all its records. It is walked only to compare its steps.
    async fn settled_part(
        &mut self,
        part: BodyId,
        site: &Site,
        start: Value,
    ) -> Read<Option<Value>> {
        if self.compares() {
            return self.body(part, &Site { is_settled: true, ..site.clone() }, start).await;
        }
        for record in self.stored.inside(&site.scope, ops_in(self.graph, part)) {
            self.wanted.push((record.key.clone(), Content::Stored(record.key.clone())));
        }
        Ok(None)
    }
}

impl Site {
    fn in_part(&self, generation: u32) -> Self {
        let mut site = self.clone();
        site.scope.push(generation);
        site
    }
}

fn error_of(progress: &Progress) -> Value {
    progress.error.as_ref().map_or(Value::Null, |error| error.to_value())
}
