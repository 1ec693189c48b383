//! An idempotency key, and the digest that ties it to its input.

use std::sync::Arc;

use levada_proto::Value;
use levada_proto::value::{Entries, ValueError};
use levada_system::blocking_if_large;
use serde::{Deserialize, Deserializer, Serialize};
use sha2::{Digest, Sha256};

/// An idempotency key, with a digest of what was sent with it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    /// Format 1 stored a quoted key with its quotes.
    #[serde(deserialize_with = "read_unquoted")]
    pub text: Arc<str>,
    /// The SHA-256 of the run's input or of a signal's payload, with the keys of its maps sorted.
    #[serde(with = "hex")]
    pub digest: [u8; 32],
    /// The same with the keys as they came, which is what format 1 stored.
    #[serde(skip)]
    unsorted_digest: Option<Box<[u8; 32]>>,
}

impl Key {
    /// Makes a key. The digest is of the input's value, so that spacing, multipart boundaries and
    /// the order of a map's keys do not count.
    pub async fn new(text: Arc<str>, input: &Value) -> Result<Self, ValueError> {
        let (input, weight) = (input.clone(), input.weight());
        let make = move || {
            let (digest, unsorted_digest) = match sorted(&input)? {
                Some(sorted) => (digest_of(&sorted)?, Some(digest_of(&input)?.into())),
                None => (digest_of(&input)?, None),
            };
            Ok(Self { text, digest, unsorted_digest })
        };
        blocking_if_large(weight.reading_cost(), make).await
    }

    /// Makes a key that always comes with the same input.
    pub fn without_input(text: Arc<str>) -> Self {
        Self { text, digest: [0; 32], unsorted_digest: None }
    }

    /// Returns true if this came with the input that has that stored digest.
    pub fn has_input(&self, digest: &[u8; 32]) -> bool {
        self.digest == *digest || self.unsorted_digest.as_deref() == Some(digest)
    }

    /// Returns the key inside the quoted form, a string of RFC 8941, and any other text as it is.
    /// Its result is never a quoted form.
    pub fn unquote(text: &str) -> Arc<str> {
        let inner = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let (mut characters, mut key) = (inner.unwrap_or_default().chars(), String::new());
        while let Some(character) = characters.next() {
            let plain = match character {
                '\\' => characters.next().filter(|next| matches!(next, '"' | '\\')),
                other => Some(other).filter(|other| *other != '"'),
            };
            let Some(plain) = plain else { return text.into() };
            key.push(plain);
        }
        if key.is_empty() || key.starts_with('"') { text.into() } else { key.into() }
    }
}

fn read_unquoted<'a, D: Deserializer<'a>>(from: D) -> Result<Arc<str>, D::Error> {
    String::deserialize(from).map(|text| Key::unquote(&text))
}

fn digest_of(input: &Value) -> Result<[u8; 32], ValueError> {
    let json = input.to_json()?;
    let mut digest = Sha256::new_with_prefix(&json.text);
    for (pointer, blob) in &json.blobs {
        digest.update(pointer.len().to_le_bytes());
        digest.update(pointer);
        digest.update(blob.contents()?);
    }
    Ok(digest.finalize().into())
}

/// Returns the value with the keys of each map sorted, or `None` if they all are already.
fn sorted(value: &Value) -> Result<Option<Value>, ValueError> {
    let mut has_changed = false;
    let mut sort = |item: &Value| {
        Ok(sorted(item)?.inspect(|_| has_changed = true).unwrap_or_else(|| item.clone()))
    };
    let copy = match value.unpacked()? {
        Value::List(items) => Value::list(items.iter().map(sort).collect::<Result<_, _>>()?),
        Value::Map(entries) => {
            let items = entries.iter().map(|(key, item)| Ok((key.clone(), sort(item)?)));
            let mut entries: Entries = items.collect::<Result<_, ValueError>>()?;
            has_changed |= !entries.keys().is_sorted();
            entries.sort_unstable_keys();
            Value::map(entries)
        }
        _ => return Ok(None),
    };
    Ok(has_changed.then_some(copy))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_format_1_stored_with_quotes_and_unsorted_input_is_found_again() {
        let input = r#"{"b":[{"d":1,"c":2}],"a":3}"#;
        let digest = hex::encode(Sha256::digest(input));
        let stored = serde_json::json!({"text": r#""order \"7\"""#, "digest": digest});
        let stored: Key = serde_json::from_value(stored).unwrap();
        assert_eq!(&*stored.text, r#"order "7""#);
        let key = |json: &str| {
            let input = Value::from_json(json.as_bytes()).unwrap();
            futures_util::FutureExt::now_or_never(Key::new("k".into(), &input)).unwrap().unwrap()
        };
        assert!(key(input).has_input(&stored.digest));
        assert!(key(r#"{"a":3,"b":[{"c":2,"d":1}]}"#).has_input(&key(input).digest));
        assert!(!key(r#"{"a":3,"b":[{"c":1,"d":2}]}"#).has_input(&key(input).digest));
        for odd in [r#""""#, r#"""#, r#""a"b""#, r#""\"a\"""#, r#""a\n""#] {
            assert_eq!(&*Key::unquote(odd), odd);
        }
    }
}
