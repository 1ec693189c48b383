//! What a run under `run` durability has yet to write.

use std::collections::VecDeque;

use levada_engine::MAX_RECORDS;
use levada_journal::{Change, Slot};
use levada_proto::Value;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::replay::OVERFLOW;
use crate::{bundles, payload};

/// The size of a batch. A batch ends with the record that takes it past this.
pub(super) const BATCH_BYTES: u64 = 256 << 10;
/// The size limit of a record in a bundle. A larger record has a slot of its own.
const BUNDLED_BYTES: u64 = 16 << 10;
/// About what a record takes besides its value.
const RECORD_BYTES: u64 = 256;

type Record = (String, Value);

#[derive(Default)]
pub(super) struct Backlog {
    pub state: Mutex<State>,
    /// Held while any of the backlog is being written.
    pub writing: tokio::sync::Mutex<()>,
    pub has_more: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub input: Option<Value>,
    /// True once a write of the input has begun. Until then a crash leaves nothing of the run.
    pub may_be_on_disk: bool,
    /// Records that must be on disk whenever the input is.
    pub with_input: Vec<Record>,
    pub calls: VecDeque<Record>,
    pub call_bytes: u64,
    /// Counts the records of calls and `try` blocks, written or not.
    pub count: u32,
    bundles: u32,
    pub is_collecting: bool,
    has_overflowed: bool,
}

impl Backlog {
    pub fn hold_input(&self, input: &Value) {
        self.state.lock().input = Some(input.clone());
    }

    /// Holds a record back, to be written with the input, if nothing of the run is on disk yet.
    /// Returns true if it did.
    pub fn defer(&self, key: &str, value: &Value) -> bool {
        let mut state = self.state.lock();
        let is_deferred = state.input.is_some() && !state.may_be_on_disk;
        state.with_input.extend(is_deferred.then(|| (key.to_owned(), value.clone())));
        is_deferred
    }

    /// Drops the held input. Returns true if it had yet to be written.
    pub fn drop_input(&self) -> bool {
        self.state.lock().input.take().is_some()
    }

    pub fn is_collecting(&self) -> bool {
        self.state.lock().is_collecting
    }

    /// Returns the key under which to record a `try`'s move to its next part. A run with too many
    /// records gets `OVERFLOW` instead, and None once that is written. This voids all its records,
    /// since a missing move could make it keep what a handler has undone.
    pub fn key_for_move<'a>(&self, key: &'a str) -> Option<&'a str> {
        let mut state = self.state.lock();
        state.count = state.count.saturating_add(1);
        match state.count {
            _ if state.has_overflowed => None,
            count if count <= 2 * MAX_RECORDS => Some(key),
            _ => Some(OVERFLOW),
        }
    }

    pub fn note_overflow(&self) {
        self.state.lock().has_overflowed = true;
    }

    /// Resets the count to the number of records that a recovery or a redrive has left.
    pub fn recount(&self, count: u32) {
        let mut state = self.state.lock();
        (state.count, state.has_overflowed) = (count, false);
    }

    pub async fn changes_for(&self, batch: &[Record]) -> Vec<Change> {
        let is_small =
            |record: &&Record| weight(record) <= BUNDLED_BYTES && !record.1.weight().stored;
        let mut changes =
            puts(&Vec::from_iter(batch.iter().filter(|r| !is_small(r)).cloned())).await;
        if changes.len() < batch.len() {
            let mut state = self.state.lock();
            state.bundles += 1;
            changes.push(payload::put_bundle(
                bundles::slot(state.bundles),
                batch.iter().filter(is_small),
            ));
        }
        changes
    }

    pub fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.input.is_none() && state.calls.is_empty()
    }

    pub fn push(&self, records: impl IntoIterator<Item = Record>) {
        let mut state = self.state.lock();
        for record in records {
            state.call_bytes += weight(&record);
            state.calls.push_back(record);
        }
    }

    pub fn take_batch(&self) -> Vec<Record> {
        let (mut state, mut batch, mut bytes) = (self.state.lock(), Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(record) = state.calls.pop_front()
        {
            bytes += weight(&record);
            batch.push(record);
        }
        state.call_bytes -= bytes;
        batch
    }
}

fn weight((_, value): &Record) -> u64 {
    RECORD_BYTES + value.weight().total_bytes()
}

pub(super) async fn puts(records: &[Record]) -> Vec<Change> {
    let mut changes = Vec::with_capacity(records.len());
    for (key, value) in records {
        changes.push(payload::put_value(Slot::Step(key.as_str().into()), value.clone()).await);
    }
    changes
}
