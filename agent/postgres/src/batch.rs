//! Turns commits into the arguments of `levada.commit_batch`.

use std::time::Duration;

use levada_home::database::{Commit, Condition, Content, SlotChange, imported_place};
use levada_home::{Head, WhenFull};
use levada_proto::RunId;
use serde::Serialize;

use crate::slots;

/// The commits as JSON, and their changes as one array for each column.
#[derive(Default)]
pub(crate) struct Batch {
    pub commits: String,
    pub joins_queues: bool,
    pub positions: Vec<i32>,
    pub runs: Vec<Vec<u8>>,
    pub actions: Vec<&'static str>,
    pub slots: Vec<Vec<u8>>,
    pub data: Vec<Option<Vec<u8>>>,
    pub larges: Vec<Option<i64>>,
    pub lengths: Vec<i64>,
}

/// A `levada.run_commit`.
#[derive(Serialize)]
struct CommitRow<'a> {
    id: String,
    condition: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended_redrives: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    is_whole: Option<bool>,
    #[serde(flatten)]
    head: Option<HeadColumns<'a>>,
    #[serde(flatten)]
    queue: Option<QueueColumns<'a>>,
}

#[derive(Serialize)]
struct QueueColumns<'a> {
    queue: &'a str,
    entry: u64,
    place: Option<i64>,
    skips_from: Option<u32>,
}

#[derive(Serialize)]
struct HeadColumns<'a> {
    workflow: &'a str,
    version: &'a str,
    status: &'static str,
    redrives: u32,
    key: Option<&'a str>,
    parent: Option<String>,
    child_name: Option<&'a str>,
    created_at: u64,
    ended_at: Option<u64>,
    expires_at: Option<u64>,
    is_key_only: bool,
    bytes: i64,
    head: String,
}

impl Batch {
    /// `history_age` is how long the runs that end here are kept.
    pub fn new(commits: &[Commit], history_age: Duration) -> Self {
        let (mut batch, mut rows) = (Self::default(), Vec::with_capacity(commits.len()));
        for (Commit { run, condition, head, changes }, position) in commits.iter().zip(0..) {
            let bytes = changes.iter().map(|change| batch.add(position, *run, change)).sum();
            let queue = head.as_ref().and_then(|head| queue_columns(head, *condition));
            batch.joins_queues |= queue.is_some() && condition.begins_run();
            let (condition, ended_redrives, is_whole) = match *condition {
                Condition::New => ("new", None, None),
                Condition::Held => ("held", None, None),
                Condition::Ended(redrives) => ("ended", Some(redrives), None),
                Condition::Release => ("release", None, None),
                Condition::Import { is_whole } => ("import", None, Some(is_whole)),
            };
            let head = head.as_ref().map(|head| columns(head, bytes, history_age));
            rows.push(CommitRow {
                id: bytea(*run),
                condition,
                ended_redrives,
                is_whole,
                head,
                queue,
            });
        }
        Self { commits: serde_json::to_string(&rows).expect("it is plain data"), ..batch }
    }

    /// Adds a change, and returns how many bytes it stores.
    fn add(&mut self, position: i32, run: RunId, change: &SlotChange) -> i64 {
        let (action, slot, data, large, length) = match change {
            SlotChange::Put(slot, Content::Inline(bytes)) => {
                ("put", slot, Some(bytes.to_vec()), None, bytes.len() as i64)
            }
            &SlotChange::Put(ref slot, Content::Uploaded { value, length }) => {
                ("put", slot, None, Some(value), length as i64)
            }
            SlotChange::Move { from, to } => ("move", from, Some(slots::encode(to)), None, 0),
            SlotChange::Clear(slot) => ("clear", slot, None, None, 0),
            SlotChange::ClearFrom(slot) => ("clear from", slot, None, None, 0),
        };
        self.positions.push(position);
        self.runs.push(run.to_bytes());
        self.actions.push(action);
        self.slots.push(slots::encode(slot));
        self.data.push(data);
        self.larges.push(large);
        self.lengths.push(length);
        length
    }
}

fn columns(head: &Head, bytes: i64, history_age: Duration) -> HeadColumns<'_> {
    // A key that was handed on may have the head of a run that had not ended.
    let ended_at = head.ended.map(|ended| ended.at).or(head.is_key_only.then_some(head.driven_at));
    let expiry = |at: u64| (u128::from(at) + history_age.as_micros()).min(i64::MAX as u128) as u64;
    HeadColumns {
        workflow: &head.workflow,
        version: &head.version,
        status: head.status().name(),
        redrives: head.redrives,
        key: head.key.as_ref().map(|key| &*key.text),
        parent: head.parent.as_ref().map(|parent| bytea(parent.run)),
        child_name: head.parent.as_ref().map(|parent| &*parent.key.text),
        created_at: head.created_at,
        ended_at,
        expires_at: ended_at.map(expiry),
        is_key_only: head.is_key_only,
        bytes,
        head: serde_json::to_string(head).expect("it is plain data"),
    }
}

fn queue_columns(head: &Head, condition: Condition) -> Option<QueueColumns<'_>> {
    let entry = head.entry.as_ref().filter(|_| head.ended.is_none() && !head.is_key_only)?;
    let skips = entry.queue.when_full == WhenFull::Skip && condition.begins_run();
    Some(QueueColumns {
        queue: &entry.queue.name,
        entry: entry.id,
        place: matches!(condition, Condition::Import { .. }).then(|| imported_place(head)),
        skips_from: skips.then_some(entry.queue.limit),
    })
}

/// Returns an id in PostgreSQL's notation for bytes.
fn bytea(id: RunId) -> String {
    format!("\\x{}", hex::encode(id.to_bytes()))
}
