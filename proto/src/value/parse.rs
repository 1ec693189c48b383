use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::document::Hole;
use super::{Entries, Value, ValueError};

/// The most items in all the lists and maps of one text. Parsed, each takes up to a hundred times
/// its length.
pub(super) const MAX_ITEMS: usize = 10_000_000;

pub(super) fn parse(text: &[u8], holes: &[Hole]) -> Result<Value, ValueError> {
    if text.len() > MAX_ITEMS && count_items(text) > MAX_ITEMS {
        return Err(ValueError::TooManyItems);
    }
    let parser = Parser { text, holes, saw_huge_number: Cell::new(false) };
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = (&parser).deserialize(&mut json).and_then(|value| json.end().map(|()| value));
    let value = value.map_err(|error| match error.to_string() {
        message if message.starts_with("recursion limit") => ValueError::TooDeep,
        message => ValueError::Syntax(message),
    })?;
    if parser.saw_huge_number.get() {
        refuse_huge_integers(text)?;
    }
    value.within_limits()
}

/// Counts a text's items without allocating. Each item follows a comma, or the bracket of a list or
/// map that is not empty.
pub(super) fn count_items(text: &[u8]) -> usize {
    let (mut count, mut previous) = (0, b' ');
    let mut bytes = text.iter().copied().filter(|byte| !byte.is_ascii_whitespace());
    while let Some(byte) = bytes.next() {
        count +=
            usize::from(matches!(previous, b',' | b'[' | b'{') && !matches!(byte, b']' | b'}'));
        if byte == b'"' {
            while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                bytes.next();
            }
        }
        previous = byte;
    }
    count
}

/// Refuses integers that do not fit in 64 bits. serde_json rounds them to floats, which would be a
/// wrong result.
fn refuse_huge_integers(text: &[u8]) -> Result<(), ValueError> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?-u)"(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*"#).expect("the pattern is valid")
    });
    for token in TOKEN.find_iter(text).map(|token| token.as_bytes()) {
        if token.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-')) {
            let digits = String::from_utf8_lossy(token);
            if digits.parse().ok().and_then(Value::integer).is_none() {
                return Err(ValueError::HugeInteger(digits.chars().take(40).collect()));
            }
        }
    }
    Ok(())
}

struct Parser<'a> {
    text: &'a [u8],
    holes: &'a [Hole],
    saw_huge_number: Cell<bool>,
}

impl<'de> DeserializeSeed<'de> for &Parser<'de> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &Parser<'de> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Int(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(i64::try_from(number).map_or(Value::UInt(number), Value::Int))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        if number.abs() >= i64::MAX as f64 {
            self.saw_huge_number.set(true);
        }
        Ok(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Value, E> {
        if text.is_empty() {
            // A borrowed string points into the document, just past its opening quote.
            let quote = text.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr() + 1);
            if let Ok(hole) = self.holes.binary_search_by_key(&quote, |hole| hole.0 as usize) {
                return Ok(self.holes[hole].1.clone());
            }
        }
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut json: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = json.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Value::list(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut json: A) -> Result<Value, A::Error> {
        let mut entries = Entries::new();
        while let Some(key) = json.next_key::<Arc<str>>()? {
            entries.insert(key, json.next_value_seed(self)?);
        }
        Ok(Value::map(entries))
    }
}
