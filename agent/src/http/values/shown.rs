//! A value as a client sees it: with its secrets masked, and whole or as a preview.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::response::Response;
use levada_api::Problem;
use levada_instance::Mask;
use levada_proto::value::{Json, ValueError};
use levada_proto::{Blob, Value};
use levada_steplog::Snapshot;
use levada_system::blocking_if_large;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::http::describe;
use crate::observe::preview;

/// The most JSON of one value in an answer that may have previews.
pub(super) const INLINE_BYTES: usize = 1 << 20;

/// A run's input, or a step's arguments or result.
#[derive(Clone, Serialize, JsonSchema)]
pub(super) struct ShownValue {
    /// Bytes in it show as `{"$blob": ID, "size": N}`.
    #[schemars(with = "serde_json::Value")]
    value: Box<RawValue>,
    /// The JSON Pointers of those.
    blobs: Vec<String>,
    /// False if `value` is a preview, which says in brackets what it leaves out.
    complete: bool,
    /// True if a secret in it has been replaced by stars.
    masked: bool,
    /// About how many bytes the whole has.
    size: u64,
    /// The path that gives the whole in this form. Null if only the preview is on record.
    url: Option<String>,
    /// The path below which each blob is, by its id.
    blobs_url: Option<String>,
}

impl ShownValue {
    pub fn text_bytes(&self) -> usize {
        self.value.get().len()
    }
}

/// The paths of a whole value, and of its blobs.
pub(super) struct Links {
    pub value: String,
    pub blobs: String,
}

/// A value in which no secret is left.
pub(super) struct Masked {
    value: Value,
    pub json: Json,
    is_whole: bool,
    is_masked: bool,
    size: u64,
}

impl Masked {
    /// Masks a whole value. Blocks.
    pub fn whole(value: &Value, mask: &Mask) -> Result<Self, ValueError> {
        Self::new(value, mask, true, value.weight().total_bytes())
    }

    /// Masks what the step log has of a value of that size. Blocks.
    pub fn kept(snapshot: &Snapshot, size: u64, mask: &Mask) -> Result<Self, ValueError> {
        let masked = Self::new(&snapshot.to_value()?, mask, snapshot.is_whole, size)?;
        Ok(Self { is_masked: masked.is_masked || snapshot.is_masked, ..masked })
    }

    /// Masks a preview of a value. Blocks.
    pub fn preview(value: &Value, mask: &Mask) -> Result<Self, ValueError> {
        Self::new(&preview(value), mask, false, value.weight().total_bytes())
    }

    fn new(value: &Value, mask: &Mask, is_whole: bool, size: u64) -> Result<Self, ValueError> {
        let masked = mask.value(value, !is_whole)?;
        let (is_masked, value) = (masked.is_some(), masked.unwrap_or_else(|| value.clone()));
        Ok(Self { json: value.to_json()?, value, is_whole, is_masked, size })
    }

    /// Describes the value, as a preview if its JSON and its pointers have more than `most_bytes`.
    /// Blocks.
    pub fn show(&self, links: Option<Links>, most_bytes: usize) -> ShownValue {
        let pointer_bytes: usize = self.json.blobs.iter().map(|(pointer, _)| pointer.len()).sum();
        let is_cut = self.is_whole && self.json.text.len() + pointer_bytes > most_bytes;
        let cut = is_cut.then(|| preview(&self.value).to_json().unwrap_or_default());
        let Json { text, blobs } = cut.as_ref().unwrap_or(&self.json);
        let (url, blobs_url) = links.map(|links| (links.value, links.blobs)).unzip();
        ShownValue {
            value: RawValue::from_string(text.clone()).unwrap_or_default(),
            blobs: blobs.iter().map(|(pointer, _)| pointer.clone()).collect(),
            complete: self.is_whole && !is_cut,
            masked: self.is_masked,
            size: self.size,
            url,
            blobs_url,
        }
    }

    /// Answers with the bytes that have this id.
    pub async fn blob(&self, id: &str) -> Result<Response, Problem> {
        let found = id.parse().ok().and_then(|index: usize| self.json.blobs.get(index));
        let missing = || Problem::not_found(format!("that value has no blob `{id}`"));
        let blob = found.ok_or_else(missing)?.1.clone();
        let cost = if blob.is_stored() { u64::MAX } else { 0 };
        let bytes = blocking_if_large(cost, move || blob.contents()).await;
        Ok(describe::bytes(&Blob::Heap(bytes.map_err(|error| unreadable("the blob", error))?)))
    }
}

pub(super) fn unreadable(what: impl Display, why: impl Display) -> Problem {
    Problem::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{what} cannot be read: {why}"))
}
