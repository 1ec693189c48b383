//! A value as plain data, for the step log and for peers.

use std::fmt;

use bytes::Bytes;
use levada_proto::value::{Part, PartKind, ValueError};
use levada_proto::{Blob, Value};
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An exact copy of a value, with its bytes and their formats.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// False if this is only a preview of the value that was meant.
    pub is_whole: bool,
    /// True if a secret in it has been replaced by stars.
    pub is_masked: bool,
    parts: Vec<(PartKind, u32, Piece)>,
}

impl Snapshot {
    /// Takes a snapshot of a whole value. Blocks.
    pub fn of(value: &Value) -> Result<Self, ValueError> {
        let read = |part: Part| Ok((part.kind, part.offset, Piece(part.blob.contents()?)));
        let parts = value.to_parts().into_iter().map(read).collect::<Result<_, ValueError>>()?;
        Ok(Self { is_whole: true, is_masked: false, parts })
    }

    pub fn to_value(&self) -> Result<Value, ValueError> {
        let part = |(kind, offset, Piece(bytes)): &(_, _, Piece)| Part {
            kind: *kind,
            offset: *offset,
            blob: Blob::Heap(bytes.clone()),
        };
        Value::from_parts(self.parts.iter().map(part).collect())
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes anything")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.parts.iter().map(|(.., piece)| piece.0.len() as u64 + 8).sum()
    }

    pub(crate) fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        self.parts.iter().for_each(|(.., piece)| hasher.update(&piece.0));
        hasher.finalize()
    }
}

/// Bytes that postcard copies at once, and that JSON has in hexadecimal.
#[derive(Clone, Debug)]
struct Piece(Bytes);

impl Serialize for Piece {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() {
            hex::serialize(&self.0, to)
        } else {
            to.serialize_bytes(&self.0)
        }
    }
}

impl<'a> Deserialize<'a> for Piece {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        struct Copier;
        impl Visitor<'_> for Copier {
            type Value = Vec<u8>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("bytes")
            }

            fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
                Ok(bytes.to_vec())
            }
        }
        let bytes: Vec<u8> = match from.is_human_readable() {
            true => hex::deserialize(from)?,
            false => from.deserialize_bytes(Copier)?,
        };
        Ok(Self(bytes.into()))
    }
}
