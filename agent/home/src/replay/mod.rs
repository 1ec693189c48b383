//! The one rule for records, for recovery and redrive alike:
//!
//! > A call's record is used if every call that it waited for is taken from its record too, and its
//! > function and its arguments are the same.
//!
//! Before an epoch that may replay, the home walks the graph over the run's records (`walk`), calling
//! nothing, and deletes those that the rule rejects. So the engine may use any record that it finds.
//!
//! On one version, equal predecessors give equal arguments, and nothing needs comparing. For another
//! version, or from a chosen step, a first walk takes a `survey` of what each step was given, and a
//! second one matches the steps against that.

mod blocks;
mod digest;
mod layout;
mod steps;
pub(crate) mod stored;
mod survey;
mod tries;
mod walk;

use std::collections::BTreeMap;
use std::ops::Range;

use levada_engine::{Part, Progress, step_key};
use levada_journal::{Change, Slot};
use levada_proto::{Failure, OpId, RunId, Value};
use levada_workflow::{Graph, OpKind};
use rustc_hash::FxHashMap;
use stored::{Kind, Stored};
use walk::{Purpose, Walk};

use crate::{Head, Home, Host, payload};

pub(crate) type Read<T> = Result<T, Box<Failure>>;

/// A run, with a version of its workflow.
pub(crate) struct Subject<'a, H: Host> {
    pub home: &'a Home<H>,
    pub id: RunId,
    /// As it was when the records were written.
    pub head: &'a Head,
    pub version: &'a H::Version,
    pub input: &'a Value,
}

/// Where the contents of a record come from.
#[derive(Clone)]
enum Content {
    /// The record that has this key now.
    Stored(String),
    New(Value),
    /// There is no record, but the step has been reached.
    Nothing,
}

/// The records that the next epoch should find.
pub(crate) struct Replay {
    stored: Stored,
    wanted: BTreeMap<String, Content>,
    /// In a recovery, the step of each child run that has another name than the usual one.
    child_steps: FxHashMap<String, String>,
}

/// How many finished calls, waits and children of each step a redrive keeps, and how many it does not.
#[derive(Default)]
pub struct StepCounts {
    pub kept: BTreeMap<String, u64>,
    pub dropped: BTreeMap<String, u64>,
}

impl<H: Host> Subject<'_, H> {
    fn graph(&self) -> &Graph {
        &H::workflow(self.version).graph
    }

    async fn read(&self, key: &str) -> Read<Value> {
        let value = self.home.read_value(self.id, self.version, Slot::Step(key.into())).await?;
        value.ok_or_else(|| unreadable(key))
    }

    /// Returns the progress of a `try`, and whether that differs from its record.
    async fn read_progress(&self, key: &str) -> Read<(Progress, bool)> {
        let progress =
            Progress::from_record(&self.read(key).await?).ok_or_else(|| unreadable(key))?;
        // In format 1, a redrive began a handled block anew in this generation, and wrote nothing of that.
        let has_begun_anew = self.head.is_format_1()
            && progress.round < self.head.round
            && progress.part != Part::Try;
        Ok(match has_begun_anew {
            true => (Progress::new(self.head.round, progress.round + 1), true),
            false => (progress, false),
        })
    }

    async fn stored(&self) -> Stored {
        let slots = self.home.journal.as_ref().map(|journal| journal.slots(self.id, Slot::Input));
        Stored::new(self.graph(), slots.unwrap_or_default()).await
    }

    /// For an epoch that follows a crash or a lost node.
    pub async fn recover(&self) -> Read<Replay> {
        let stored = self.stored().await;
        let wanted = Walk::new(self, &stored, Purpose::Recovery).finish().await?.0;
        let mut replay = Replay::new(stored, wanted);
        for record in replay.stored.records() {
            let (key, kind) = (&record.key, &self.graph().op(record.op).kind);
            if record.kind == Kind::Id && matches!(kind, OpKind::Child { .. }) {
                let name = self.read(key).await?.as_text().unwrap_or_default().to_owned();
                let step = step_key(self.graph(), record.op, &record.scope);
                replay.child_steps.insert(name, step);
            }
            if replay.wanted.contains_key(key) {
                continue;
            }
            let content = match (record.kind, kind) {
                // The clock has gone on, whatever is done again.
                (Kind::Deadline, _) => Content::Stored(key.clone()),
                // Ids stay through a recovery, but not those of calls that a handler may have undone.
                (Kind::Value, OpKind::Try(_)) => {
                    let Progress { round, generation, part, .. } = self.read_progress(key).await?.0;
                    let next = generation + u32::from(part != Part::Try);
                    Content::New(tries::anew(round, next).to_record())
                }
                _ => continue,
            };
            replay.wanted.insert(key.clone(), content);
        }
        Ok(replay)
    }

    /// For a redrive on the version of `next`, which may be this one, doing the ops in `from` again.
    pub async fn redrive(
        &self,
        next: &Subject<'_, H>,
        from: Option<Range<OpId>>,
    ) -> Read<(Replay, StepCounts)> {
        let stored = self.stored().await;
        let wanted = if std::ptr::eq(self.graph(), next.graph()) && from.is_none() {
            Walk::new(self, &stored, Purpose::Redrive).finish().await?.0
        } else {
            let survey = Walk::new(self, &stored, Purpose::Survey).finish().await?.1;
            let purpose = Purpose::Match { earlier: &survey, from };
            Walk::new(next, &stored, purpose).finish().await?.0
        };
        let replay = Replay::new(stored, wanted);
        let counts = replay.counts(self.graph());
        Ok((replay, counts))
    }
}

impl Replay {
    fn new(stored: Stored, wanted: Vec<(String, Content)>) -> Self {
        Self { stored, wanted: wanted.into_iter().collect(), child_steps: FxHashMap::default() }
    }

    /// The key of the step whose child run has this name.
    pub fn step_of_child<'a>(&'a self, name: &'a str) -> &'a str {
        let usual = || name.split_once('~').map_or(name, |(step, _)| step);
        self.child_steps.get(name).map_or_else(usual, String::as_str)
    }

    /// How many records the run will have.
    pub fn count(&self) -> u32 {
        self.wanted.values().filter(|content| !matches!(content, Content::Nothing)).count() as u32
    }

    pub fn has_reached(&self, step: &str) -> bool {
        self.wanted.contains_key(step)
    }

    /// Makes a step look for its child run under this name.
    pub fn name_child(&mut self, step: &str, name: &str) {
        self.wanted.insert(stored::id_key(step), Content::New(name.into()));
    }

    /// By its present key, the key that each record which is kept will have.
    pub fn moves(&self) -> FxHashMap<&str, &str> {
        let moves = self.wanted.iter().filter_map(|(to, content)| match content {
            Content::Stored(from) => Some((from.as_str(), to.as_str())),
            _ => None,
        });
        moves.collect()
    }

    /// Whether a `wait` loses its record.
    pub fn drops_a_wait(&self, graph: &Graph) -> bool {
        let moves = self.moves();
        self.stored.records().any(|record| {
            matches!(graph.op(record.op).kind, OpKind::Wait { .. })
                && record.kind == Kind::Value
                && !moves.contains_key(&*record.key)
        })
    }

    /// To be committed at once.
    pub async fn changes(&self) -> Vec<Change> {
        let slot = |key: &str| Slot::Step(key.into());
        // Records may swap keys, so each goes by way of a key that no other has.
        let aside = |key: &str| slot(&format!("!{key}"));
        let (mut changes, mut last) = (Vec::new(), Vec::new());
        for (key, content) in &self.wanted {
            tokio::task::coop::consume_budget().await;
            match content {
                Content::Stored(from) if from != key => {
                    changes.push(Change::Move { from: slot(from), to: aside(key) });
                    last.push(Change::Move { from: aside(key), to: slot(key) });
                }
                Content::New(value) => {
                    last.push(payload::put_value(slot(key), value.clone()).await)
                }
                Content::Stored(_) | Content::Nothing => {}
            }
        }
        let is_wanted = |key: &str| !matches!(self.wanted.get(key), None | Some(Content::Nothing));
        let unwanted = self.stored.all_keys().filter(|key| !is_wanted(key));
        changes.extend(unwanted.map(|key| Change::Clear(slot(key))).chain(last));
        changes
    }

    fn counts(&self, graph: &Graph) -> StepCounts {
        let (mut counts, moves) = (StepCounts::default(), self.moves());
        for record in self.stored.records() {
            let op = graph.op(record.op);
            if matches!(record.kind, Kind::Value | Kind::Omitted)
                && !matches!(op.kind, OpKind::Try(_))
            {
                let is_kept = moves.contains_key(&*record.key);
                let by_step = if is_kept { &mut counts.kept } else { &mut counts.dropped };
                *by_step.entry(op.label.clone()).or_default() += 1;
            }
        }
        counts
    }
}

fn unreadable(key: &str) -> Box<Failure> {
    let message = format!("its record of `{key}` cannot be read");
    Failure::new(levada_proto::FailureKind::Crashed, message)
}
