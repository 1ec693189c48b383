//! Values and ends as the bytes of a journal's slot: a line of JSON that describes them, and then
//! their pieces of bytes, each once however often it is used.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use levada_journal::{Change, Slot};
use levada_proto::value::{Part, PartKind};
use levada_proto::{Blob, Failure, Value};
use levada_system::{LARGE_BYTES, blocking_if_large};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::end::{End, SharedJson, SharedText};
use crate::record::{Ended, Head};

/// About what describing one part costs, as so many bytes of JSON.
const PART_COST: u64 = 32;

/// The line of JSON that begins a slot.
#[derive(Serialize, Deserialize)]
struct Outline<T> {
    about: T,
    /// The lengths of the pieces that follow.
    lengths: Vec<usize>,
    /// The index of the piece for each use.
    uses: Vec<usize>,
}

type AboutEnd = (Ended, Option<Box<Failure>>, Vec<String>);

pub(crate) fn put_head(head: &Head) -> Change {
    Change::Put(Slot::Head, vec![serde_json::to_vec(head).expect("it is plain data").into()])
}

pub(crate) async fn put_value(slot: Slot, value: Value) -> Change {
    Change::Put(slot, blocking_if_large(encoding_cost(&value), move || encode(&value)).await)
}

/// Returns the pieces of a value's slot. It blocks, in proportion to [`encoding_cost`].
pub(crate) fn encode(value: &Value) -> Vec<Blob> {
    let parts = value.to_parts().into_iter().map(|part| ((part.kind, part.offset), part.blob));
    let (about, blobs): (Vec<_>, Vec<_>) = parts.unzip();
    pack(about, blobs)
}

pub(crate) fn encoding_cost(value: &Value) -> u64 {
    let weight = value.weight();
    weight.text_bytes + u64::from(weight.blobs) * PART_COST
}

/// The key of each record in a bundle, with the kind and offset of each of its parts.
type AboutBundle = Vec<(String, Vec<(PartKind, u32)>)>;

/// Puts the small records of many steps in one slot.
pub(crate) fn put_bundle<'a>(
    slot: Slot,
    records: impl Iterator<Item = &'a (String, Value)>,
) -> Change {
    let (mut about, mut blobs) = (AboutBundle::new(), Vec::new());
    for (key, value) in records {
        let parts = value.to_parts();
        about.push((key.clone(), parts.iter().map(|part| (part.kind, part.offset)).collect()));
        blobs.extend(parts.into_iter().map(|part| part.blob));
    }
    Change::Put(slot, pack(about, blobs))
}

/// Returns the changes that put each record of a bundle in a slot of its own.
pub(crate) fn unbundle(bytes: Bytes) -> io::Result<Vec<Change>> {
    let (about, pieces, uses) = unpack::<AboutBundle>(bytes)?;
    let mut blobs = uses.into_iter().map(|index| Blob::Heap(pieces[index].clone()));
    let puts = about.into_iter().map(|(key, parts)| {
        let own = blobs.by_ref().take(parts.len()).collect();
        Change::Put(Slot::Step(key.into()), pack(parts, own))
    });
    Ok(puts.collect())
}

pub async fn read_value<F: Future<Output = Blob>>(
    bytes: Bytes,
    store_bytes: impl Fn(Bytes) -> F,
) -> io::Result<Value> {
    let has_short_line = bytes.iter().take(LARGE_BYTES as usize).any(|byte| *byte == b'\n');
    let cost = if has_short_line { 0 } else { bytes.len() as u64 };
    let (about, pieces, uses) =
        blocking_if_large(cost, || unpack::<Vec<(PartKind, u32)>>(bytes)).await?;
    let mut blobs = Vec::with_capacity(pieces.len());
    for piece in pieces {
        tokio::task::coop::consume_budget().await;
        blobs.push(store_bytes(piece).await);
    }
    let value = blocking_if_large(cost, move || {
        let part =
            |((kind, offset), index): (_, usize)| Part { kind, offset, blob: blobs[index].clone() };
        Value::from_parts(about.into_iter().zip(uses).map(part).collect())
    });
    value.await.map_err(io::Error::other)
}

pub(crate) async fn put_end(end: &Arc<End>) -> Change {
    // The text is not copied, but each pointer is.
    let (cost, end) = (if end.value.blobs.is_empty() { 0 } else { end.bytes() }, end.clone());
    let pieces = blocking_if_large(cost, move || {
        let (pointers, mut blobs): (Vec<_>, Vec<_>) = end.value.blobs.iter().cloned().unzip();
        blobs.push(Blob::Heap(end.text()));
        pack((end.ended, &end.failure, pointers), blobs)
    });
    Change::Put(Slot::End, pieces.await)
}

pub fn read_end(bytes: Bytes) -> io::Result<End> {
    let ((ended, failure, pointers), pieces, uses) = unpack::<AboutEnd>(bytes)?;
    let text = uses.last().map(|index| pieces[*index].clone()).unwrap_or_default();
    str::from_utf8(&text).map_err(io::Error::other)?;
    let blobs =
        pointers.into_iter().zip(uses.iter().map(|index| Blob::Heap(pieces[*index].clone())));
    let value = SharedJson { text: SharedText(text), blobs: blobs.collect() };
    Ok(End::from_parts(ended, failure, value))
}

fn pack(about: impl Serialize, blobs: Vec<Blob>) -> Vec<Blob> {
    let (mut pieces, mut firsts) = (Vec::new(), FxHashMap::default());
    let index_of = |blob: &Blob| {
        *firsts.entry(blob.identity()).or_insert_with(|| {
            pieces.push(blob.clone());
            pieces.len() - 1
        })
    };
    let uses = blobs.iter().map(index_of).collect();
    let outline = Outline { about, lengths: pieces.iter().map(Blob::len).collect(), uses };
    let mut line = serde_json::to_vec(&outline).expect("it is plain data");
    line.push(b'\n');
    pieces.insert(0, line.into());
    pieces
}

/// Splits a slot's bytes into its description, pieces and uses. Every use is a valid index into the
/// pieces.
fn unpack<T: DeserializeOwned>(mut bytes: Bytes) -> io::Result<(T, Vec<Bytes>, Vec<usize>)> {
    let misfit =
        || io::Error::new(io::ErrorKind::InvalidData, "the pieces of a record do not fit together");
    let line = bytes.split_to(bytes.iter().position(|byte| *byte == b'\n').ok_or_else(misfit)? + 1);
    let Outline { about, lengths, uses } = serde_json::from_slice(&line)?;
    let piece = |length| (length <= bytes.len()).then(|| bytes.split_to(length));
    let pieces: Vec<Bytes> =
        lengths.into_iter().map(piece).collect::<Option<_>>().ok_or_else(misfit)?;
    if uses.iter().all(|index| *index < pieces.len()) {
        Ok((about, pieces, uses))
    } else {
        Err(misfit())
    }
}
