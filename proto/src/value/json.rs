//! A value as clients see it: plain JSON, with its bytes set aside.

use std::fmt::Write;

use serde::ser::{Error, Serialize, SerializeMap, SerializeSeq, Serializer};

use super::{Blob, Value, ValueError};
use crate::limits;

/// The most bytes in all of a value's pointers together. Each repeats the keys above it, so they
/// can far outgrow the value.
pub(super) const MAX_POINTER_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct Json {
    /// The JSON text. Bytes show as `{"$blob": ID, "size": N}`, where the id is their index in
    /// `blobs`.
    pub text: String,
    /// The bytes, each with its JSON Pointer, which tells it from a user's map that looks the same.
    pub blobs: Vec<(String, Blob)>,
}

impl Value {
    pub fn to_json(&self) -> Result<Json, ValueError> {
        let mut found = Found::default();
        find_blobs(self, &mut String::new(), 0, &mut found)?;
        let shown = Shown { value: self, blobs_before: &std::cell::Cell::new(0) };
        let text = serde_json::to_string(&shown).map_err(|e| ValueError::Syntax(e.to_string()))?;
        Ok(Json { text, blobs: found.blobs })
    }
}

impl Json {
    /// Reverses [`Value::to_json`].
    pub fn to_value(&self) -> Result<Value, ValueError> {
        let mut blobs = &self.blobs[..];
        let value = put_blobs(&Value::from_json(self.text.as_bytes())?, "", &mut blobs);
        if blobs.is_empty() { Ok(value) } else { Err(ValueError::BadParts) }
    }
}

/// Returns `value` with its bytes put back. It takes those at or below `pointer` from the front of
/// `blobs`.
fn put_blobs(value: &Value, pointer: &str, blobs: &mut &[(String, Blob)]) -> Value {
    let next = blobs.first().and_then(|(at, blob)| Some((at.strip_prefix(pointer)?, blob)));
    match (next, value) {
        (Some(("", blob)), _) => {
            *blobs = &blobs[1..];
            Value::Bytes(blob.clone())
        }
        (Some((rest, _)), Value::List(items)) if rest.starts_with('/') => {
            let put = |(index, item)| put_blobs(item, &format!("{pointer}/{index}"), blobs);
            Value::list(items.iter().enumerate().map(put).collect())
        }
        (Some((rest, _)), Value::Map(entries)) if rest.starts_with('/') => {
            let entries = entries.iter().map(|(key, item)| {
                (key.clone(), put_blobs(item, &format!("{pointer}/{}", escaped(key)), blobs))
            });
            Value::map(entries.collect())
        }
        _ => value.clone(),
    }
}

fn escaped(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

#[derive(Default)]
struct Found {
    blobs: Vec<(String, Blob)>,
    pointer_bytes: usize,
}

/// Collects a value's bytes with their pointers. It also checks the depth, which the weight of an
/// unparsed document does not tell.
fn find_blobs(
    value: &Value,
    pointer: &mut String,
    depth: u32,
    found: &mut Found,
) -> Result<(), ValueError> {
    if depth > limits::VALUE_DEPTH {
        return Err(ValueError::TooDeep);
    }

    let parent = pointer.len();
    let has_blobs = value.weight().blobs > 0;
    match value.unpacked()? {
        Value::Bytes(blob) => {
            found.pointer_bytes += pointer.len();
            if found.pointer_bytes > MAX_POINTER_BYTES {
                return Err(ValueError::LongPointers);
            }
            found.blobs.push((pointer.clone(), blob.clone()));
        }
        Value::List(items) => {
            for (index, item) in items.iter().enumerate() {
                if has_blobs {
                    _ = write!(pointer, "/{index}");
                }
                find_blobs(item, pointer, depth + 1, found)?;
                pointer.truncate(parent);
            }
        }
        Value::Map(entries) => {
            for (key, item) in entries.iter() {
                if has_blobs {
                    _ = write!(pointer, "/{}", escaped(key));
                }
                find_blobs(item, pointer, depth + 1, found)?;
                pointer.truncate(parent);
            }
        }
        _ => {}
    }
    Ok(())
}

struct Shown<'a> {
    value: &'a Value,
    blobs_before: &'a std::cell::Cell<usize>,
}

impl Serialize for Shown<'_> {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        let inner = |value| Shown { value, blobs_before: self.blobs_before };
        match self.value {
            Value::Null => json.serialize_unit(),
            Value::Bool(flag) => json.serialize_bool(*flag),
            Value::Int(number) => json.serialize_i64(*number),
            Value::UInt(number) => json.serialize_u64(*number),
            Value::Float(number) => json.serialize_f64(*number),
            Value::Text(text) => json.serialize_str(text),
            Value::Packed(_) => {
                inner(self.value.unpacked().map_err(S::Error::custom)?).serialize(json)
            }
            Value::Bytes(blob) => {
                let id = self.blobs_before.replace(self.blobs_before.get() + 1);
                let mut map = json.serialize_map(Some(2))?;
                map.serialize_entry("$blob", &id.to_string())?;
                map.serialize_entry("size", &blob.len())?;
                map.end()
            }
            Value::List(items) => {
                let mut list = json.serialize_seq(Some(items.len()))?;
                items.iter().try_for_each(|item| list.serialize_element(&inner(item)))?;
                list.end()
            }
            Value::Map(entries) => {
                json.collect_map(entries.iter().map(|(key, item)| (key, inner(item))))
            }
        }
    }
}
