//! A run's result.

use std::collections::hash_map::Entry;
use std::fmt;
use std::ops::Deref;

use bytes::Bytes;
use levada_engine::Outcome;
use levada_proto::value::{Json, ValueError, drop_elsewhere_if_large};
use levada_proto::{Blob, Failure, FailureKind, Value};
use rustc_hash::FxHashMap;

use crate::record::{Ended, Micros, Status};

/// A [`Json`] whose text is shared, and may lie in a mapped file.
#[derive(Debug, Default)]
pub struct SharedJson {
    pub text: SharedText,
    pub blobs: Vec<(String, Blob)>,
}

impl SharedJson {
    pub fn to_value(&self) -> Result<Value, ValueError> {
        Json { text: self.text.to_owned(), blobs: self.blobs.clone() }.to_value()
    }
}

/// UTF-8. To use it as a `str` takes time in proportion to its length.
#[derive(Default)]
pub struct SharedText(pub(crate) Bytes);

impl SharedText {
    #[expect(clippy::len_without_is_empty, reason = "JSON is never empty")]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl Deref for SharedText {
    type Target = str;

    fn deref(&self) -> &str {
        str::from_utf8(&self.0).expect("it was checked when it was made")
    }
}

impl fmt::Debug for SharedText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        str::fmt(self, f)
    }
}

/// A run's result: its status, and its output or failure.
#[derive(Debug)]
pub struct End {
    pub ended: Ended,
    pub failure: Option<Box<Failure>>,
    /// The output, or the failure's data. It holds nothing of the store.
    pub value: SharedJson,
    bytes: u64,
}

impl Drop for End {
    fn drop(&mut self) {
        drop_elsewhere_if_large(self.bytes, &mut self.value);
    }
}

impl End {
    /// Makes an end from an outcome. It blocks, in proportion to the value's size.
    pub fn new(outcome: Outcome, at: Micros) -> Self {
        let (original, failure) = match outcome {
            Ok(output) => (output, None),
            Err(mut failure) => (std::mem::take(&mut failure.data), Some(failure)),
        };
        let status = match &failure {
            None => Status::Succeeded,
            Some(failure) if failure.kind == FailureKind::Cancelled => Status::Cancelled,
            Some(_) => Status::Failed,
        };
        match original.to_json().and_then(detached) {
            Ok(value) => Self::from_parts(Ended { status, at }, failure, value),
            Err(error) => {
                let unwritable = format!("the output cannot be written: {error}");
                let failure = failure.unwrap_or(Failure::new(FailureKind::Exception, unwritable));
                Self::new(Err(Box::new(Failure { data: Value::Null, ..*failure })), at)
            }
        }
    }

    /// Returns the value's JSON text, without copying it.
    pub fn text(&self) -> Bytes {
        self.value.text.0.clone()
    }

    pub(crate) fn from_parts(
        ended: Ended,
        failure: Option<Box<Failure>>,
        value: SharedJson,
    ) -> Self {
        let blobs = value.blobs.iter().map(|(pointer, blob)| pointer.len() + blob.len());
        let texts =
            failure.iter().map(|f| f.message.len() + f.trace.as_ref().map_or(0, String::len));
        let bytes = (value.text.len() + blobs.chain(texts).sum::<usize>()) as u64;
        Self { ended, failure, value, bytes }
    }

    /// Returns about how much memory the end takes.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// Copies the bytes, so that a record holds nothing of the store and no larger message.
fn detached(mut json: Json) -> Result<SharedJson, ValueError> {
    let mut copies: FxHashMap<_, Blob> = FxHashMap::default();
    for (_, blob) in &mut json.blobs {
        *blob = match copies.entry(blob.identity()) {
            Entry::Occupied(copy) => copy.get().clone(),
            Entry::Vacant(slot) => slot.insert(blob.detached()?).clone(),
        };
    }
    json.text.shrink_to_fit();
    Ok(SharedJson { text: SharedText(json.text.into()), blobs: json.blobs })
}
