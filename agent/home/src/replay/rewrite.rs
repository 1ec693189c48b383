//! Turns the chosen records into changes to the journal.

use std::collections::BTreeMap;

use levada_journal::{Change, Slot};
use levada_system::{LARGE_BYTES, blocking_if_large};
use levada_workflow::{Graph, OpKind};
use rustc_hash::FxHashMap;

use super::stored::{self, Content, KEY_COST, Kind, Stored};
use crate::payload;

/// The records that the next epoch should find.
pub(crate) struct Replay {
    pub(super) stored: Stored,
    pub(super) wanted: BTreeMap<String, Content>,
    /// In a recovery, the step of each child run that has another name than the usual one.
    pub(super) child_steps: FxHashMap<String, String>,
}

/// How many finished calls, waits and children of each step a redrive keeps, and how many it does
/// not.
#[derive(Default)]
pub struct StepCounts {
    pub kept: BTreeMap<String, u64>,
    pub dropped: BTreeMap<String, u64>,
}

/// The changes that leave a run with just the records of a [`Replay`], and a summary of them.
#[derive(Default)]
pub(crate) struct Rewrite {
    /// The changes to the journal, which must go in one commit.
    pub changes: Vec<Change>,
    /// How many records the run will have.
    pub records: u32,
    /// Maps the present key of each `wait` whose record is kept to the key that it will have.
    pub wait_moves: FxHashMap<String, String>,
    /// True if a `wait` loses its record.
    pub drops_a_wait: bool,
    pub counts: StepCounts,
}

/// What a [`Rewrite`] needs to know of an op.
struct OpFacts {
    label: String,
    is_wait: bool,
    is_try: bool,
}

impl Replay {
    pub(super) async fn new(stored: Stored, wanted: Vec<(String, Content)>) -> Self {
        let wanted =
            blocking_if_large(wanted.len() as u64 * KEY_COST, || wanted.into_iter().collect())
                .await;
        Self { stored, wanted, child_steps: FxHashMap::default() }
    }

    /// Returns the key of the step whose child run has this name.
    pub fn step_of_child<'a>(&'a self, name: &'a str) -> &'a str {
        let usual = || name.split_once('~').map_or(name, |(step, _)| step);
        self.child_steps.get(name).map_or_else(usual, String::as_str)
    }

    pub fn has_reached(&self, step: &str) -> bool {
        self.wanted.contains_key(step)
    }

    /// Makes a step look for its child run under this name.
    pub fn name_child(&mut self, step: &str, name: &str) {
        self.wanted.insert(stored::id_key(step), Content::New(name.into()));
    }

    /// Works out the changes to the journal. `graph` is the one that the records were written on.
    pub async fn into_rewrite(self, graph: &Graph) -> Rewrite {
        let ops = graph.ops().map(|(_, op)| OpFacts {
            label: op.label.clone(),
            is_wait: matches!(op.kind, OpKind::Wait { .. }),
            is_try: matches!(op.kind, OpKind::Try(_)),
        });
        let ops: Vec<OpFacts> = ops.collect();
        let mut cost = (self.wanted.len() + self.stored.count()) as u64 * KEY_COST;
        if cost <= LARGE_BYTES {
            let new_bytes = |content: &Content| {
                if let Content::New(value) = content { payload::encoding_cost(value) } else { 0 }
            };
            cost += self.wanted.values().map(new_bytes).sum::<u64>();
        }
        blocking_if_large(cost, move || self.rewrite(&ops)).await
    }

    fn rewrite(&self, ops: &[OpFacts]) -> Rewrite {
        let moves = self.wanted.iter().filter_map(|(to, content)| match content {
            Content::Stored(from) => Some((from.as_str(), to.as_str())),
            _ => None,
        });
        let moves: FxHashMap<&str, &str> = moves.collect();
        let records = self.wanted.values().filter(|content| !matches!(content, Content::Nothing));
        let mut rewrite = Rewrite {
            changes: self.changes(),
            records: records.count() as u32,
            ..Rewrite::default()
        };
        for record in self.stored.records() {
            let (op, to) = (&ops[record.op.index()], moves.get(&*record.key));
            if op.is_wait && record.kind == Kind::Value {
                rewrite.drops_a_wait |= to.is_none();
                rewrite.wait_moves.extend(to.map(|to| (record.key.clone(), (*to).to_owned())));
            }
            if matches!(record.kind, Kind::Value | Kind::Omitted) && !op.is_try {
                let StepCounts { kept, dropped } = &mut rewrite.counts;
                let by_step = if to.is_some() { kept } else { dropped };
                *by_step.entry(op.label.clone()).or_default() += 1;
            }
        }
        rewrite
    }

    fn changes(&self) -> Vec<Change> {
        let slot = |key: &str| Slot::Step(key.into());
        // Records may swap keys, so each goes by way of a key that no other has.
        let temporary = |key: &str| slot(&format!("!{key}"));
        let (mut changes, mut last) = (Vec::new(), Vec::new());
        for (key, content) in &self.wanted {
            match content {
                Content::Stored(from) if from != key => {
                    changes.push(Change::Move { from: slot(from), to: temporary(key) });
                    last.push(Change::Move { from: temporary(key), to: slot(key) });
                }
                Content::New(value) => last.push(Change::Put(slot(key), payload::encode(value))),
                Content::Stored(_) | Content::Nothing => {}
            }
        }
        let is_wanted = |key: &str| !matches!(self.wanted.get(key), None | Some(Content::Nothing));
        let unwanted = self.stored.all_keys().filter(|key| !is_wanted(key));
        changes.extend(unwanted.map(|key| Change::Clear(slot(key))).chain(last));
        changes
    }
}
