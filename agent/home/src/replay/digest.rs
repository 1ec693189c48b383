//! Hashes of values, by which the arguments of two versions are compared.

use std::collections::VecDeque;
use std::sync::Arc;

use levada_proto::Value;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::value::ValueError;
use levada_system::blocking_if_large;
use parking_lot::Mutex;
use sha2::{Digest as _, Sha256};

pub(super) type Digest = [u8; 32];

/// The number of large values whose digests are cached, since every item of a `foreach` may be
/// given the same one.
const REMEMBERED: usize = 16;

/// A cache of the digests of the large values used last. It holds the values, so that no other can
/// come to lie at the same address.
#[derive(Clone, Default)]
pub(super) struct Digests(Arc<Mutex<VecDeque<(Value, Digest)>>>);

impl Digests {
    /// Returns the value's digest, or None if the value cannot be read.
    pub async fn of(&self, value: Value) -> Option<Digest> {
        let (digests, weight) = (self.clone(), value.weight());
        let cost = weight.reading_cost();
        blocking_if_large(cost, move || digests.hash(&value).ok()).await
    }

    fn hash(&self, value: &Value) -> Result<Digest, ValueError> {
        let is_large = value.weight().total_bytes() > INLINE_BYTES as u64;
        if is_large && let Some(digest) = self.recall(value) {
            return Ok(digest);
        }
        let mut hash = Sha256::new();
        match value {
            // Parsing it would take many times its size.
            Value::Packed(_) if is_large || value.format().is_some() => {
                for part in value.to_parts() {
                    hash.update(format!("{:?} {} {} ", part.kind, part.offset, part.blob.len()));
                    hash.update(part.blob.contents()?);
                }
            }
            Value::Packed(_) => return self.hash(value.unpacked()?),
            Value::Bytes(blob) => {
                hash.update("bytes");
                hash.update(blob.contents()?);
            }
            Value::List(items) => {
                hash.update("list");
                for item in items.iter() {
                    hash.update(self.hash(item)?);
                }
            }
            Value::Map(entries) => {
                hash.update("map");
                for (key, item) in entries.iter() {
                    hash.update(Sha256::digest(&**key));
                    hash.update(self.hash(item)?);
                }
            }
            scalar => hash.update(scalar.to_json()?.text),
        }
        let digest = hash.finalize().into();
        if is_large {
            let mut known = self.0.lock();
            known.truncate(REMEMBERED - 1);
            known.push_front((value.clone(), digest));
        }
        Ok(digest)
    }

    fn recall(&self, value: &Value) -> Option<Digest> {
        let mut known = self.0.lock();
        let position = known.iter().position(|(held, _)| is_same(held, value))?;
        let entry = known.remove(position)?;
        known.push_front(entry);
        Some(known[0].1)
    }
}

fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Text(a), Value::Text(b)) => Arc::ptr_eq(a, b),
        (Value::Bytes(a), Value::Bytes(b)) => a.identity() == b.identity(),
        (Value::List(a), Value::List(b)) => Arc::ptr_eq(a, b),
        (Value::Map(a), Value::Map(b)) => Arc::ptr_eq(a, b),
        (Value::Packed(a), Value::Packed(b)) => Arc::ptr_eq(a, b),
        _ => false,
    }
}
