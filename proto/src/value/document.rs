use std::sync::{Arc, OnceLock};

use serde::Serialize;

use super::{Blob, Value, ValueError, Weight, parse};
use crate::limits;

/// The placeholder in a document's text for bytes or a large document.
pub(super) const HOLE: &[u8] = b"\"\"";

/// The start of the text of a document that stands for bytes with a format. The format's JSON
/// follows. No JSON begins so, and the document travels and is stored like any other.
pub(super) const FORMAT_MARK: &[u8] = b"\"\"\0";

/// Once a text is this long, only the smallest documents are copied into it. The others stay where
/// they are, as holes, so that gathering many results takes no second copy of them all.
const PASTING_BYTES: usize = 16 << 20;
const ALWAYS_PASTED_BYTES: usize = 4 << 10;

/// Returns the format that a document's text holds, if it is one.
pub(super) fn format_in(text: &Blob) -> Option<&[u8]> {
    if let Blob::Heap(text) = text { text.strip_prefix(FORMAT_MARK) } else { None }
}

/// An offset in a document's text, and the bytes or the large document that belong there.
pub(super) type Hole = (u32, Value);

/// JSON text with holes. Holes are known by offset, so no user's data can be mistaken for one,
/// and documents join into larger ones without being parsed.
#[derive(Debug)]
pub struct Document {
    /// The parsed tree, once it is needed. It is dropped before `holes`, so that dropping never
    /// recurses through every layer's tree at once.
    parsed: OnceLock<Result<Value, ValueError>>,
    pub(super) text: Blob,
    pub(super) holes: Vec<Hole>,
    weight: Weight,
}

impl Document {
    /// Makes a value from JSON text and its holes. It checks the holes, but not the text.
    pub(super) fn assemble(text: Blob, mut holes: Vec<Hole>) -> Result<Value, ValueError> {
        let mut weight = Weight { stored: text.is_stored(), ..Weight::text(text.len()) };
        let mut free_from = 0;
        for (offset, filling) in &holes {
            let offset = *offset as usize;
            let is_a_hole = match &text {
                Blob::Heap(text) => text.get(offset..offset + HOLE.len()) == Some(HOLE),
                Blob::Stored(_) => offset + HOLE.len() <= text.len(),
            };
            if offset < free_from || !is_a_hole {
                return Err(ValueError::BadParts);
            }
            free_from = offset + HOLE.len();
            weight = weight.holding(filling.weight());
        }
        if text.len() == HOLE.len()
            && let Some((_, only)) = holes.pop()
        {
            return Ok(only);
        }
        Value::Packed(Arc::new(Self { text, holes, weight, parsed: OnceLock::new() }))
            .within_limits()
    }

    pub(super) fn weight(&self) -> Weight {
        self.weight
    }

    pub(super) fn parsing_cost(&self) -> u64 {
        match self.parsed.get() {
            Some(parsed) => parsed.as_ref().map_or(0, Value::unpacking_cost),
            None if self.text.is_stored() => u64::MAX,
            None => self.text.len() as u64,
        }
    }

    pub(super) fn parsed(&self) -> Result<&Value, ValueError> {
        if let (Some(_), [(_, bytes)]) = (format_in(&self.text), &self.holes[..]) {
            return Ok(bytes);
        }
        let parsed = self.parsed.get_or_init(|| parse::parse(&self.text.contents()?, &self.holes));
        parsed.as_ref().map_err(Clone::clone)
    }
}

/// Writes a value as a document.
#[derive(Default)]
pub(super) struct Writer {
    pub text: Vec<u8>,
    pub holes: Vec<Hole>,
}

impl Writer {
    pub fn write(&mut self, value: &Value) {
        match value {
            Value::Null => self.text.extend_from_slice(b"null"),
            Value::Bool(flag) => self.scalar(flag),
            Value::Int(number) => self.scalar(number),
            Value::UInt(number) => self.scalar(number),
            Value::Float(number) => self.scalar(number),
            Value::Text(text) => self.scalar(text),
            Value::List(items) => {
                self.text.push(b'[');
                for (position, item) in items.iter().enumerate() {
                    self.comma(position);
                    self.write(item);
                }
                self.text.push(b']');
            }
            Value::Map(entries) => {
                self.text.push(b'{');
                for (position, (key, item)) in entries.iter().enumerate() {
                    self.comma(position);
                    self.scalar(key);
                    self.text.push(b':');
                    self.write(item);
                }
                self.text.push(b'}');
            }
            Value::Packed(document)
                if let Blob::Heap(text) = &document.text
                    && text.len() <= limits::INLINE_BYTES
                    && (self.text.len() <= PASTING_BYTES || text.len() <= ALWAYS_PASTED_BYTES)
                    && !text.starts_with(FORMAT_MARK) =>
            {
                let shift = self.text.len() as u32;
                let holes = document.holes.iter();
                self.holes.extend(holes.map(|(offset, filling)| (offset + shift, filling.clone())));
                self.text.extend_from_slice(text);
            }
            Value::Bytes(_) | Value::Packed(_) => {
                self.holes.push((self.text.len() as u32, value.clone()));
                self.text.extend_from_slice(HOLE);
            }
        }
    }

    fn comma(&mut self, position: usize) {
        if position > 0 {
            self.text.push(b',');
        }
    }

    fn scalar(&mut self, scalar: &impl Serialize) {
        serde_json::to_writer(&mut self.text, scalar).expect("a scalar can be written to memory");
    }
}
