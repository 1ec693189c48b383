//! Hides secrets in a value: in its strings, keys, numbers and bytes.

use levada_proto::limits::VALUE_DEPTH;
use levada_proto::value::{Entries, PartKind, ValueError};
use levada_proto::{Blob, Value};

use super::bytes::ByteSearcher;
use super::{Hidden, Mask};

impl Mask {
    /// Returns the value with its secrets hidden, or None if it has none. With `has_cuts` it is a
    /// preview, whose strings may end in the middle of a secret. Blocks.
    pub fn value(&self, value: &Value, has_cuts: bool) -> Result<Option<Value>, ValueError> {
        let Some(hidden) = self.0.as_deref() else { return Ok(None) };
        Masking { mask: self, hidden, has_cuts }.value(value, 0)
    }
}

struct Masking<'a> {
    mask: &'a Mask,
    hidden: &'a Hidden,
    has_cuts: bool,
}

impl Masking<'_> {
    fn value(&self, value: &Value, depth: u32) -> Result<Option<Value>, ValueError> {
        if depth > VALUE_DEPTH {
            return Err(ValueError::TooDeep);
        }
        let as_text = |text: &str| self.text(text).map(|masked| masked.as_str().into());
        Ok(match value.unpacked()? {
            Value::Text(text) => as_text(text),
            Value::Int(number) => as_text(&number.to_string()),
            Value::UInt(number) => as_text(&number.to_string()),
            Value::Float(number) => as_text(&number.to_string()),
            Value::Bytes(blob) => self.bytes(value, blob)?,
            Value::List(items) => {
                let mut masked = None;
                for (index, item) in items.iter().enumerate() {
                    if let Some(item) = self.value(item, depth + 1)? {
                        masked.get_or_insert_with(|| items.to_vec())[index] = item;
                    }
                }
                masked.map(Value::list)
            }
            Value::Map(entries) => self.map(entries, depth)?,
            Value::Null | Value::Bool(_) | Value::Packed(_) => None,
        })
    }

    fn map(&self, entries: &Entries, depth: u32) -> Result<Option<Value>, ValueError> {
        let (mut masked, mut is_changed) = (Entries::with_capacity(entries.len()), false);
        for (key, item) in entries {
            let (new_key, new_item) = (self.text(key), self.value(item, depth + 1)?);
            is_changed |= new_key.is_some() || new_item.is_some();
            let mut key = new_key.map_or_else(|| key.clone(), Into::into);
            // Two keys may have become the same.
            while masked.contains_key(&key) {
                key = format!("{key} ({})", masked.len() + 1).into();
            }
            masked.insert(key, new_item.unwrap_or_else(|| item.clone()));
        }
        Ok(is_changed.then(|| Value::map(masked)))
    }

    /// Masks the bytes of `value`, which keeps its format if it has one.
    fn bytes(&self, value: &Value, blob: &Blob) -> Result<Option<Value>, ValueError> {
        let searcher = self.hidden.in_bytes.get_or_init(|| ByteSearcher::new(&self.hidden.texts));
        let Some(masked) = searcher.mask(&blob.contents()?) else { return Ok(None) };
        let mut parts = value.to_parts();
        for part in parts.iter_mut().filter(|part| part.kind == PartKind::Bytes) {
            part.blob = masked.clone();
        }
        Value::from_parts(parts).map(Some)
    }

    fn text(&self, text: &str) -> Option<String> {
        match self.has_cuts {
            true => Some(self.mask.text_with_cuts(text)).filter(|masked| masked != text),
            false => self.hidden.searcher.is_match(text).then(|| self.mask.text(text.to_owned())),
        }
    }
}
