//! Bytes with a format: a small JSON map that makes them an array or a table. Whatever looks inside
//! such a value finds plain bytes, and whatever passes it on keeps the format.

use super::document::{Document, FORMAT_MARK, format_in};
use super::{Blob, Part, PartKind, Value, ValueError};
use crate::limits::INLINE_BYTES;

/// The keys under which clients see any bytes, beside those of a format.
pub(super) const BLOB_KEYS: [&str; 2] = ["$blob", "size"];

impl Value {
    /// Returns the format, if this is bytes that have one.
    pub fn format(&self) -> Option<Value> {
        let Self::Packed(document) = self else { return None };
        Self::from_json(format_in(&document.text)?).ok()
    }

    pub(super) fn with_format(blob: Blob, format: &[u8]) -> Result<Self, ValueError> {
        Document::assemble(Part::of_format(format, 0)?.blob, vec![(0, Self::Bytes(blob))])
    }
}

impl Part {
    /// Makes the part that gives the next one, which must be bytes, a format.
    pub fn of_format(json: &[u8], offset: u32) -> Result<Self, ValueError> {
        let text = [FORMAT_MARK, json].concat();
        match Value::from_json(json).ok().filter(|_| text.len() <= INLINE_BYTES) {
            Some(Value::Map(map)) if !BLOB_KEYS.iter().any(|key| map.contains_key(*key)) => {
                Ok(Self { kind: PartKind::Json { holes: 1 }, offset, blob: text.into() })
            }
            _ => Err(ValueError::BadParts),
        }
    }

    /// Returns the JSON of the format, if this part gives one to the next.
    pub fn format(&self) -> Option<&[u8]> {
        format_in(&self.blob).filter(|_| self.kind != PartKind::Bytes)
    }
}
