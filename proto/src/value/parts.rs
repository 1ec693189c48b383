use serde::{Deserialize, Serialize};

use super::document::{Document, Hole, Writer};
use super::{Blob, Value, ValueError};
use crate::limits;

/// One piece of a value on its way to an instance or a peer. A value travels as a list of parts:
/// its JSON, and after each JSON part the parts that fill its holes.
#[derive(Clone, Debug)]
pub struct Part {
    pub kind: PartKind,
    /// The offset of the hole that this part fills, in the JSON part that it belongs to.
    pub offset: u32,
    pub blob: Blob,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PartKind {
    Bytes,
    Json { holes: u32 },
}

impl Value {
    /// Splits the value into parts. It copies only small JSON; bytes and large documents are passed
    /// on as they are.
    pub fn to_parts(&self) -> Vec<Part> {
        let mut parts = Vec::with_capacity(1);
        if let Value::Packed(document) = self {
            push_json(&mut parts, 0, document.text.clone(), &document.holes);
        } else {
            let mut writer = Writer::default();
            writer.write(self);
            push_json(&mut parts, 0, writer.text.into(), &writer.holes);
        }
        parts
    }

    pub fn from_parts(parts: Vec<Part>) -> Result<Value, ValueError> {
        let mut parts = parts.into_iter();
        let (_, value) = take_value(&mut parts, 0)?;
        if parts.next().is_some() { Err(ValueError::BadParts) } else { Ok(value) }
    }
}

fn push_json(parts: &mut Vec<Part>, offset: u32, text: Blob, holes: &[Hole]) {
    parts.push(Part { kind: PartKind::Json { holes: holes.len() as u32 }, offset, blob: text });
    for (offset, filling) in holes {
        match filling {
            Value::Packed(inner) => push_json(parts, *offset, inner.text.clone(), &inner.holes),
            Value::Bytes(blob) => {
                parts.push(Part { kind: PartKind::Bytes, offset: *offset, blob: blob.clone() });
            }
            _ => unreachable!("only bytes and documents fill holes"),
        }
    }
}

fn take_value(parts: &mut impl Iterator<Item = Part>, depth: u32) -> Result<Hole, ValueError> {
    if depth > limits::VALUE_DEPTH {
        return Err(ValueError::TooDeep);
    }
    let part = parts.next().ok_or(ValueError::BadParts)?;
    let value = match part.kind {
        PartKind::Bytes => Value::Bytes(part.blob),
        PartKind::Json { holes } => {
            let holes = (0..holes).map(|_| take_value(parts, depth + 1));
            Document::assemble(part.blob, holes.collect::<Result<_, _>>()?)?
        }
    };
    Ok((part.offset, value))
}
