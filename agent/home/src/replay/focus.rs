//! What an inspection looks for, and what it finds.

use bytes::Bytes;
use levada_proto::{OpId, Value};
use rustc_hash::FxHashMap;

/// What a run's records tell of one execution of a step.
#[derive(Default)]
pub struct OnRecord {
    /// The arguments of a call, or the input of a child run.
    pub arguments: Option<Value>,
    pub result: Option<Value>,
}

/// The execution that a walk looks for.
pub(super) struct Focus<'a> {
    pub op: OpId,
    pub items: &'a [u32],
    pub iterations: &'a [u32],
    /// The records that the walk may read, of those that are still in bundles.
    pub bundled: FxHashMap<String, Bytes>,
    pub found: Option<OnRecord>,
}
