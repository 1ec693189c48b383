//! What led to a step, for timelines and traces: its cause in the run, and its place in a trace.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::OpId;

/// Names one execution of a step within its run. The default names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark(u64);

impl Mark {
    pub fn of(op: OpId, scope: &[u32]) -> Self {
        Self(FxBuildHasher.hash_one((op, scope)).max(1))
    }
}

/// A span of an OpenTelemetry trace. An id of 0 stands for the parent of the trace's root.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    #[serde(with = "hex")]
    pub trace: [u8; 16],
    pub id: u64,
}

impl Span {
    /// Returns the child span with this name. Every node derives the same id for it.
    pub fn below(self, name: impl Hash) -> Self {
        Self { id: FxBuildHasher.hash_one((self.trace, self.id, name)).max(1), ..self }
    }
}
