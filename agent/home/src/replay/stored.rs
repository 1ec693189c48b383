//! The keys of a run's records, which are part of the journal's format.
//!
//! A step's key is its label and its scope, such as `load.0.3`. Under that key lies the value of a
//! call, a `wait` or a child run, or the progress of a `try`. Other records add to it:
//!
//! | key | holds |
//! |---|---|
//! | `KEY~N` | a deadline: of a `wait` in redrive N, or of a `sleep`, for which N is 0 |
//! | `KEY!omitted` | nothing: the call has finished, and its value was left out |
//! | `KEY!id` | the step's `call_id` or child run's name, in place of the usual one |
//! | `!bundleN` | several of the above; see `bundles` |

use std::collections::BTreeSet;
use std::ops::{Bound, RangeInclusive};

use levada_journal::Slot;
use levada_proto::{OpId, Scope, Value};
use levada_system::blocking_if_large;
use levada_workflow::{Graph, OpKind};
use rustc_hash::FxHashMap;

/// The key of the record that voids the others: the run has had too many, and has stopped writing
/// them.
pub(crate) const OVERFLOW: &str = "!overflow";
/// About what sorting one key costs, as so many bytes copied.
pub(super) const KEY_COST: u64 = 1 << 10;

pub(crate) fn deadline_key(step: &str, redrives: u32) -> String {
    format!("{step}~{redrives}")
}

pub(crate) fn omitted_key(step: &str) -> String {
    format!("{step}!omitted")
}

pub(crate) fn id_key(step: &str) -> String {
    format!("{step}!id")
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Value,
    Deadline,
    Omitted,
    Id,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Record {
    pub scope: Scope,
    pub op: OpId,
    pub kind: Kind,
    pub key: String,
}

/// Which records a run has.
pub(super) struct Stored {
    /// The usable records, sorted so that all inside one block are together.
    records: Vec<Record>,
    keys: BTreeSet<String>,
    unusable: Vec<String>,
}

impl Stored {
    pub async fn new(graph: &Graph, slots: Vec<Slot>) -> Self {
        let has_records = |kind: &OpKind| {
            kind.waits_at_home() || matches!(kind, OpKind::Call(_) | OpKind::Try(_))
        };
        let ops = graph.ops().filter(|(_, op)| has_records(&op.kind));
        let ops = ops.map(|(id, op)| (op.label.clone(), id)).collect();
        blocking_if_large(slots.len() as u64 * KEY_COST, move || Self::sort(&ops, slots)).await
    }

    fn sort(ops: &FxHashMap<String, OpId>, slots: Vec<Slot>) -> Self {
        let has_overflowed = slots.contains(&Slot::Step(OVERFLOW.into()));
        let (mut records, mut unusable) = (Vec::new(), Vec::new());
        for slot in slots {
            let Slot::Step(key) = slot else { continue };
            let is_usable = |record: &Record| !has_overflowed || record.kind == Kind::Deadline;
            match parse(ops, &key).filter(is_usable) {
                Some(record) => records.push(record),
                None => unusable.push(key.into()),
            }
        }
        records.sort_unstable();
        Self { keys: records.iter().map(|record| record.key.clone()).collect(), records, unusable }
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter()
    }

    pub fn all_keys(&self) -> impl Iterator<Item = &String> {
        self.keys.iter().chain(&self.unusable)
    }

    pub fn count(&self) -> usize {
        self.records.len() + self.unusable.len()
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains(key)
    }

    /// Returns the key of a step's deadline, in the last redrive that set one.
    pub fn deadline(&self, step: &str) -> Option<&String> {
        let prefix = format!("{step}~");
        let from_here = self.keys.range::<str, _>((Bound::Included(&*prefix), Bound::Unbounded));
        from_here.take_while(|key| key.starts_with(&prefix)).max_by_key(|key| (key.len(), *key))
    }

    /// Returns the records of these ops whose scopes begin with `scope`.
    pub fn inside<'a>(
        &'a self,
        scope: &'a [u32],
        ops: RangeInclusive<OpId>,
    ) -> impl Iterator<Item = &'a Record> {
        let first = self.records.partition_point(|record| record.scope[..] < *scope);
        let under =
            self.records[first..].iter().take_while(|record| record.scope.starts_with(scope));
        under.filter(move |record| ops.contains(&record.op))
    }
}

fn parse(ops: &FxHashMap<String, OpId>, key: &str) -> Option<Record> {
    let (step, rest) = key.split_at(key.find(['~', '!']).unwrap_or(key.len()));
    let kind = match rest {
        "" => Kind::Value,
        "!omitted" => Kind::Omitted,
        "!id" => Kind::Id,
        _ => rest.starts_with('~').then_some(Kind::Deadline)?,
    };
    let mut parts = step.split('.');
    let op = *ops.get(parts.next()?)?;
    let scope = parts.map(|entry| entry.parse().ok()).collect::<Option<_>>()?;
    Some(Record { scope, op, kind, key: key.to_owned() })
}

/// Where the contents of a record come from.
#[derive(Clone)]
pub(super) enum Content {
    /// The record that has this key now.
    Stored(String),
    New(Value),
    /// There is no record, but the step has been reached.
    Nothing,
}
