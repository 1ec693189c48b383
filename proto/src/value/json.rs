//! A value as clients see it: plain JSON, with its bytes set aside.

use std::fmt::Write;

use serde::ser::{Error, Serialize, SerializeMap, SerializeSeq, Serializer};

use super::format::BLOB_KEYS;
use super::{Blob, Entries, Value, ValueError};
use crate::limits;

/// The most bytes in all of a value's pointers together. Each repeats the keys above it, so they
/// can far outgrow the value.
pub(super) const MAX_POINTER_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct Json {
    /// The JSON text. Bytes show as `{"$blob": ID, "size": N}`, where the id is their index in
    /// `blobs`. The keys of their format follow.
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
            let mut format =
                if let Value::Map(shown) = value { Entries::clone(shown) } else { Entries::new() };
            format.retain(|key, _| !BLOB_KEYS.contains(&&**key));
            let format = Some(format).filter(|format| !format.is_empty());
            let json = format.and_then(|format| Value::map(format).to_json().ok());
            let formatted =
                json.and_then(|json| Value::with_format(blob.clone(), json.text.as_bytes()).ok());
            formatted.unwrap_or_else(|| Value::Bytes(blob.clone()))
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

impl Shown<'_> {
    fn show_bytes<S: Serializer>(&self, blob: &Blob, json: S) -> Result<S::Ok, S::Error> {
        let id = self.blobs_before.replace(self.blobs_before.get() + 1);
        let mut map = json.serialize_map(None)?;
        map.serialize_entry(BLOB_KEYS[0], &id.to_string())?;
        map.serialize_entry(BLOB_KEYS[1], &blob.len())?;
        if let Some(Value::Map(format)) = self.value.format() {
            for (key, value) in format.iter() {
                map.serialize_entry(key, &Shown { value, ..*self })?;
            }
        }
        map.end()
    }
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
            Value::Packed(_) => match self.value.unpacked().map_err(S::Error::custom)? {
                Value::Bytes(blob) => self.show_bytes(blob, json),
                other => inner(other).serialize(json),
            },
            Value::Bytes(blob) => self.show_bytes(blob, json),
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
