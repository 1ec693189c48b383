//! JSON in which bytes may stand anywhere. Cloning a value never copies its contents.

mod blob;
mod document;
mod dropping;
mod encoding;
mod format;
mod json;
mod parse;
mod parts;

use std::ops::Deref;
use std::sync::Arc;

pub use blob::{Blob, Stored};
pub use document::Document;
pub use dropping::drop_elsewhere_if_large;
pub use encoding::wide_encoding;
use indexmap::IndexMap;
pub use json::Json;
pub use parts::{Part, PartKind};

use crate::limits;

pub type Entries = IndexMap<Arc<str>, Value>;

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    /// An integer above `i64::MAX`.
    UInt(u64),
    /// A float, which is always finite.
    Float(f64),
    Text(Arc<str>),
    Bytes(Blob),
    List(Arc<Weighed<Vec<Value>>>),
    Map(Arc<Weighed<Entries>>),
    /// JSON text that is not parsed until an expression looks inside it.
    Packed(Arc<Document>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValueError {
    #[error("not valid JSON: {0}")]
    Syntax(String),
    #[error("it is {0} text; save it as UTF-8")]
    Encoding(&'static str),
    #[error("the integer {0} does not fit in 64 bits; pass it as a string")]
    HugeInteger(String),
    #[error("a value may nest at most {} deep", limits::VALUE_DEPTH)]
    TooDeep,
    #[error("a value may hold at most {} MiB of JSON text", limits::VALUE_TEXT_BYTES >> 20)]
    TooLarge,
    #[error("a value may hold at most {} pieces of bytes", limits::VALUE_PARTS)]
    TooManyParts,
    #[error("JSON that is looked into may hold at most {} items", parse::MAX_ITEMS)]
    TooManyItems,
    #[error("the paths to an output's bytes may take {} MiB in all", json::MAX_POINTER_BYTES >> 20)]
    LongPointers,
    #[error("the parts of a value do not fit together")]
    BadParts,
    #[error("a value cannot be read from the store: {0}")]
    Unreadable(String),
}

/// What a value costs, known without walking it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weight {
    /// Roughly the length of its JSON.
    pub text_bytes: u64,
    pub blob_bytes: u64,
    pub blobs: u32,
    pub depth: u32,
    /// Whether any of it lies in the store rather than on the heap.
    pub stored: bool,
}

impl Weight {
    /// Returns the cost of reading the whole value, for `blocking_if_large`. A stored part always
    /// counts as large.
    pub fn reading_cost(self) -> u64 {
        if self.stored { u64::MAX } else { self.total_bytes() }
    }

    pub fn total_bytes(self) -> u64 {
        self.text_bytes.saturating_add(self.blob_bytes)
    }

    fn text(length: usize) -> Self {
        Self { text_bytes: length as u64, ..Self::default() }
    }

    fn holding(self, child: Self) -> Self {
        Self {
            text_bytes: self.text_bytes.saturating_add(child.text_bytes).saturating_add(1),
            blob_bytes: self.blob_bytes.saturating_add(child.blob_bytes),
            blobs: self.blobs.saturating_add(child.blobs),
            depth: self.depth.max(child.depth + 1),
            stored: self.stored || child.stored,
        }
    }
}

/// A list's or a map's contents, with their weight.
#[derive(Debug)]
pub struct Weighed<T: Default + Send + 'static> {
    contents: T,
    weight: Weight,
}

impl<T: Default + Send + 'static> Drop for Weighed<T> {
    fn drop(&mut self) {
        if !self.weight.stored {
            drop_elsewhere_if_large(self.weight.text_bytes, &mut self.contents);
        }
    }
}

impl<T: Default + Send + 'static> Deref for Weighed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.contents
    }
}

impl Value {
    pub fn list(items: Vec<Value>) -> Self {
        let weight = items.iter().fold(Weight::text(2), |sum, item| sum.holding(item.weight()));
        Self::List(Arc::new(Weighed { contents: items, weight }))
    }

    pub fn map(entries: Entries) -> Self {
        let keys = entries.keys().map(|key| key.len() + 3).sum::<usize>();
        let weight =
            entries.values().fold(Weight::text(keys + 2), |sum, item| sum.holding(item.weight()));
        Self::Map(Arc::new(Weighed { contents: entries, weight }))
    }

    /// Makes a map with fixed field names.
    pub fn record<const N: usize>(fields: [(&str, Value); N]) -> Self {
        Self::map(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    pub fn field(&self, key: &str) -> Option<&Self> {
        if let Self::Map(entries) = self.unpacked().ok()? { entries.get(key) } else { None }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self.unpacked().ok()? { Some(text) } else { None }
    }

    pub fn as_number<T: TryFrom<i128>>(&self) -> Option<T> {
        self.unpacked().ok()?.as_integer()?.try_into().ok()
    }

    /// Makes an integer, or returns None if it fits neither a signed nor an unsigned 64-bit one.
    pub fn integer(number: i128) -> Option<Self> {
        i64::try_from(number).map(Self::Int).or(u64::try_from(number).map(Self::UInt)).ok()
    }

    pub fn as_integer(&self) -> Option<i128> {
        match *self {
            Self::Int(number) => Some(number.into()),
            Self::UInt(number) => Some(number.into()),
            _ => None,
        }
    }

    /// Parses a client's JSON, which may begin with a byte order mark.
    pub fn from_json(text: &[u8]) -> Result<Self, ValueError> {
        if let Some(encoding) = wide_encoding(text) {
            return Err(ValueError::Encoding(encoding));
        }
        parse::parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text), &[])
    }

    /// Returns what [`Self::unpacked`] has yet to read and parse, as [`Weight::reading_cost`] does.
    pub fn unpacking_cost(&self) -> u64 {
        if let Self::Packed(document) = self { document.parsing_cost() } else { 0 }
    }

    /// Returns this value with its outermost layer parsed: never `Packed`. It may block.
    pub fn unpacked(&self) -> Result<&Self, ValueError> {
        match self {
            Self::Packed(document) => document.parsed()?.unpacked(),
            other => Ok(other),
        }
    }

    pub fn weight(&self) -> Weight {
        match self {
            Self::Null | Self::Bool(_) => Weight::text(4),
            Self::Int(_) | Self::UInt(_) | Self::Float(_) => Weight::text(8),
            Self::Text(text) => Weight::text(text.len() + 2),
            Self::Bytes(blob) => Weight {
                blob_bytes: blob.len() as u64,
                blobs: 1,
                stored: blob.is_stored(),
                ..Weight::text(2)
            },
            Self::List(list) => list.weight,
            Self::Map(map) => map.weight,
            Self::Packed(document) => document.weight(),
        }
    }

    /// Returns some part of the value that lies in the store, if any does.
    pub fn any_stored(&self) -> Option<&Blob> {
        match self {
            _ if !self.weight().stored => None,
            Self::Bytes(blob) => Some(blob),
            Self::List(items) => items.iter().find_map(Self::any_stored),
            Self::Map(entries) => entries.values().find_map(Self::any_stored),
            Self::Packed(document) => document
                .holes
                .iter()
                .find_map(|(_, filling)| filling.any_stored())
                .or(Some(&document.text)),
            _ => None,
        }
    }

    /// Returns a copy in which each scalar or bytes is replaced by what `change` gives for it, if
    /// anything. Blocks.
    pub fn replacing(
        &self,
        change: &mut impl FnMut(&Self) -> Option<Self>,
    ) -> Result<Self, ValueError> {
        Ok(match self.unpacked()? {
            Self::List(items) => Self::list(
                items.iter().map(|item| item.replacing(change)).collect::<Result<_, _>>()?,
            ),
            Self::Map(entries) => {
                let entries =
                    entries.iter().map(|(key, item)| Ok((key.clone(), item.replacing(change)?)));
                Self::map(entries.collect::<Result<_, ValueError>>()?)
            }
            other => change(other).unwrap_or_else(|| self.clone()),
        })
    }

    pub fn within_limits(self) -> Result<Self, ValueError> {
        match self.weight() {
            weight if weight.depth > limits::VALUE_DEPTH => Err(ValueError::TooDeep),
            weight if weight.text_bytes > limits::VALUE_TEXT_BYTES => Err(ValueError::TooLarge),
            weight if weight.blobs as usize > limits::VALUE_PARTS => Err(ValueError::TooManyParts),
            _ => Ok(self),
        }
    }

    /// Returns the value's type, as it reads in a sentence.
    pub fn type_name(&self) -> &'static str {
        match self.unpacked() {
            Ok(Self::Null) => "null",
            Ok(Self::Bool(_)) => "a boolean",
            Ok(Self::Int(_) | Self::UInt(_)) => "an integer",
            Ok(Self::Float(_)) => "a float",
            Ok(Self::Text(_)) => "a string",
            Ok(Self::Bytes(_)) => "bytes",
            Ok(Self::List(_)) => "a list",
            Ok(Self::Map(_)) => "a map",
            Ok(Self::Packed(_)) | Err(_) => "broken JSON",
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

#[cfg(test)]
mod tests;
