//! The records of runs whose home is this node: all that are under way, and the latest to end.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::SystemTime;

use levada_engine::Outcome;
use levada_proto::value::{Json, ValueError};
use levada_proto::{Blob, Failure, FailureKind, RunId, Value};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

const MAX_RUNS: usize = 10_000;
/// The newest record stays even if it is larger.
const MAX_BYTES: usize = 1 << 30;

pub(crate) struct Record {
    pub id: RunId,
    pub workflow: String,
    pub version: String,
    pub created_at: SystemTime,
    pub end: SetOnce<End>,
}

pub(crate) struct End {
    pub at: SystemTime,
    pub failure: Option<Box<Failure>>,
    /// The output, or the failure's data.
    pub value: Json,
}

impl End {
    /// Blocks, in proportion to the value's size.
    pub fn new(outcome: Outcome) -> Self {
        let (original, failure) = match outcome {
            Ok(output) => (output, None),
            Err(mut failure) => (std::mem::take(&mut failure.data), Some(failure)),
        };
        match original.to_json().and_then(detached) {
            Ok(value) => Self { at: SystemTime::now(), failure, value },
            Err(error) => {
                let unwritable = format!("the output cannot be written: {error}");
                let failure = failure.unwrap_or(Failure::new(FailureKind::Exception, unwritable));
                Self::new(Err(Box::new(Failure { data: Value::Null, ..*failure })))
            }
        }
    }

    fn bytes(&self) -> usize {
        let blobs = self.value.blobs.iter().map(|(pointer, blob)| pointer.len() + blob.len());
        let failure =
            self.failure.iter().map(|f| f.message.len() + f.trace.as_ref().map_or(0, String::len));
        self.value.text.len() + blobs.chain(failure).sum::<usize>()
    }
}

/// Copies the bytes, so that a record holds nothing of the store and no larger message.
fn detached(mut json: Json) -> Result<Json, ValueError> {
    let mut copies: FxHashMap<_, Blob> = FxHashMap::default();
    for (_, blob) in &mut json.blobs {
        *blob = match copies.entry(blob.identity()) {
            Entry::Occupied(copy) => copy.get().clone(),
            Entry::Vacant(slot) => slot.insert(blob.contents()?.to_vec().into()).clone(),
        };
    }
    json.text.shrink_to_fit();
    Ok(json)
}

#[derive(Default)]
pub(crate) struct History(Mutex<Records>);

#[derive(Default)]
struct Records {
    by_id: FxHashMap<RunId, Arc<Record>>,
    /// Oldest first, with their sizes.
    ended: VecDeque<(RunId, usize)>,
    bytes: usize,
}

impl History {
    pub fn add(&self, record: Arc<Record>) {
        self.0.lock().by_id.insert(record.id, record);
    }

    pub fn get(&self, id: RunId) -> Option<Arc<Record>> {
        self.0.lock().by_id.get(&id).cloned()
    }

    pub fn under_way(&self) -> usize {
        let records = self.0.lock();
        records.by_id.len() - records.ended.len()
    }

    pub fn end(&self, record: &Record, end: End) {
        let records = &mut *self.0.lock();
        records.bytes += end.bytes();
        records.ended.push_back((record.id, end.bytes()));
        _ = record.end.set(end);
        while records.ended.len() > 1
            && (records.ended.len() > MAX_RUNS || records.bytes > MAX_BYTES)
            && let Some((id, bytes)) = records.ended.pop_front()
        {
            records.by_id.remove(&id);
            records.bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use levada_proto::NodeId;

    use super::*;

    #[test]
    fn only_the_latest_ended_runs_are_kept() {
        let history = History::default();
        let id = |serial| RunId { home: NodeId(0), boot: 0, serial: serial as u64 };
        for serial in 0..MAX_RUNS + 2 {
            let (workflow, version, created_at) = (String::new(), String::new(), SystemTime::now());
            let record = Arc::new(Record {
                id: id(serial),
                workflow,
                version,
                created_at,
                end: SetOnce::new(),
            });
            history.add(record.clone());
            if serial > 0 {
                history.end(&record, End::new(Ok(Value::Null)));
            }
        }
        let kept = [0, 1, 2].map(|serial| history.get(id(serial)).is_some());
        assert_eq!(kept, [true, false, true]);
    }
}
