//! The walk at a call, a wait, a sleep or a child run: is there a record, and is it of this step?

use levada_engine::step_key;
use levada_proto::{Durability, OpId, Value};
use levada_system::blocking_if_large;
use levada_workflow::{Formula, OpKind};

use super::digest::Digest;
use super::stored::{Content, KEY_COST, deadline_key, id_key, omitted_key};
use super::subject::Read;
use super::survey::{Past, Seen, Step};
use super::walk::{Omitted, Position, Purpose, State, Walk};
use crate::host::Host;

/// The most interrupted steps that keep their ids through a redrive: more than a run has under way.
pub(super) const MAX_IDS: usize = 100_000;

impl<H: Host> Walk<'_, H> {
    pub async fn step(&mut self, op: OpId, position: &Position) -> Read<State> {
        let key = step_key(self.graph, op, &position.scope);
        let past = match self.compares() {
            true => self.compare(op, position, &key).await,
            false => self.stored_past(op, &key),
        };
        let has_record = past.value.is_some() || past.omitted.is_some();
        if has_record {
            self.idle_ops = 0;
        }
        // A sleep has no effect that a later step could depend on, so it holds no record back.
        if matches!(self.graph.op(op).kind, OpKind::Sleep(_)) {
            self.wanted
                .extend(past.value.map(|from| (deadline_key(&key, 0), Content::Stored(from))));
            return Ok(State::Done(Value::Null));
        }
        if let Some(from) = past.value {
            let value =
                if self.needs_value(op) { self.read_record(&from).await? } else { Value::Null };
            self.wanted.push((key, Content::Stored(from)));
            return Ok(State::Done(value));
        }
        if has_record && self.graph.sole_reader(op).is_some() {
            self.omitted.push(Omitted { op, key, past });
            return Ok(State::Omitted);
        }
        self.keep_id(op, key, past.id);
        Ok(State::Unfinished)
    }

    /// Decides, at the end of a body, on the calls whose values were left out. Each runs again
    /// unless its reader is kept.
    pub fn settle_omitted(&mut self, first: usize) {
        for Omitted { op, key, past } in self.omitted.split_off(first).into_iter().rev() {
            let is_read = self.graph.sole_reader(op).is_some_and(|reader| self.is_finished(reader));
            match past.omitted.filter(|_| is_read) {
                Some(from) => self.wanted.push((omitted_key(&key), Content::Stored(from))),
                None => {
                    self.states[op.index()] = State::Unfinished;
                    self.keep_id(op, key, past.id);
                }
            }
        }
    }

    /// Lets an interrupted step keep its id, unless what it is given will be made again. The step
    /// may have had its effect, and the id lets another system recognise the repeat.
    fn keep_id(&mut self, op: OpId, key: String, id: Option<Content>) {
        if self.reads_omitted(op) {
            return;
        }
        self.interrupted += 1;
        let is_allowed =
            |id: &Content| matches!(id, Content::Stored(_)) || self.interrupted <= MAX_IDS;
        let id = id.filter(is_allowed);
        self.wanted.extend(id.map(|id| (id_key(&key), id)));
        if matches!(self.graph.op(op).kind, OpKind::Child { .. }) {
            self.wanted.push((key, Content::Nothing));
        }
    }

    pub fn reads_omitted(&self, op: OpId) -> bool {
        let is_omitted = |op: OpId| matches!(self.states[op.index()], State::Omitted);
        self.graph.predecessors(op).any(|(before, _)| is_omitted(before))
    }

    fn stored_past(&self, op: OpId, key: &str) -> Past {
        let kind = &self.graph.op(op).kind;
        if matches!(kind, OpKind::Sleep(_)) {
            return Past { value: self.stored.deadline(key).cloned(), ..Past::default() };
        }
        let if_stored = |key: String| self.stored.has(&key).then_some(key);
        if let value @ Some(_) = if_stored(key.to_owned()) {
            return Past { value, ..Past::default() };
        }
        let head = self.subject.head;
        let usual_id = match (kind, head.id_redrives()) {
            _ if matches!(self.purpose, Purpose::Recovery) => None,
            // Format 1 has no records under `run`, so the step may have finished, and been undone.
            _ if head.is_format_1() && head.durability == Durability::Run => None,
            (OpKind::Wait { .. }, _) => None,
            (OpKind::Call(_), 0) => Some(key.to_owned()),
            (_, redrives) => Some(format!("{key}~{redrives}")),
        };
        let id = if_stored(id_key(key)).map(Content::Stored);
        let id = id.or(usual_id.map(|id| Content::New(id.as_str().into())));
        Past { value: None, omitted: if_stored(omitted_key(key)), id }
    }

    /// Takes note of the step in a survey, or finds it in one.
    async fn compare(&mut self, op: OpId, position: &Position, key: &str) -> Past {
        let digest = self.digest_of(op, position).await;
        let found = self.address(op, position).zip(digest).and_then(|(address, digest)| {
            let Some(earlier) = self.earlier() else {
                let past = self.stored_past(op, key);
                let (what, handled_by) =
                    (Step { digest, past: past.clone() }, position.handled_by.clone());
                self.survey.steps.insert(address, Seen { what, handled_by });
                return Some(past);
            };
            let seen = earlier.steps.get(&address)?;
            (seen.what.digest == digest && seen.handled_by == position.handled_by)
                .then(|| seen.what.past.clone())
        });
        let past = found.unwrap_or_default();
        if !matches!(self.graph.op(op).kind, OpKind::Sleep(_)) {
            self.sign(op, position, (digest, past.value.is_some()));
        }
        past
    }

    /// Returns a digest of what the step calls and what it is given, or None if its arguments
    /// cannot be computed.
    async fn digest_of(&self, op: OpId, position: &Position) -> Option<Digest> {
        let workflow = H::workflow(self.subject.version);
        let (keyword, target, given) = match &self.graph.op(op).kind {
            OpKind::Call(call) => {
                let arguments = self.arguments(op, &call.arguments, position).await?;
                ("call", &*workflow.functions[call.function].name, arguments)
            }
            OpKind::Child { workflow, input } => (
                "workflow",
                &**workflow,
                self.evaluate(input, position, &Value::Null, false).await?,
            ),
            // A signal is for its item, though no argument says so.
            OpKind::Wait { .. } if position.is_replacement => return None,
            OpKind::Wait { signal, .. } => {
                ("wait", "", self.evaluate(signal, position, &Value::Null, false).await?)
            }
            OpKind::Sleep(length) => {
                ("sleep", "", self.evaluate(length, position, &Value::Null, false).await?)
            }
            _ => return None,
        };
        self.digests.of(Value::list(vec![keyword.into(), target.into(), given])).await
    }

    async fn arguments(&self, op: OpId, formula: &Formula, position: &Position) -> Option<Value> {
        if self.reads_omitted(op) {
            // The arguments cannot be computed, but are the same if they are made alike from the
            // same values.
            let read =
                formula.sources().iter().map(|source| self.read(*source, position, &Value::Null));
            return Some(Value::list(read.chain([formula.form().as_str().into()]).collect()));
        }
        let Value::Map(arguments) = self.evaluate(formula, position, &Value::Null, true).await?
        else {
            return None;
        };
        // Arguments are passed by name, so their order does not count.
        let cost = arguments.len() as u64 * KEY_COST;
        let sorted = blocking_if_large(cost, move || {
            let mut arguments = levada_proto::value::Entries::clone(&arguments);
            arguments.sort_unstable_keys();
            Value::map(arguments)
        });
        Some(sorted.await)
    }
}
