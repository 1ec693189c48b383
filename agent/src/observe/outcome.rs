//! How a step or a run has ended, as records and traces tell it.

use levada_proto::{Failure, FailureKind};
use levada_steplog::Outcome;

/// The most of a failure's message that is kept. If the failure ends the run, the run's error has
/// all of it.
pub(crate) const MESSAGE_BYTES: usize = 2 << 10;

/// Converts the engine's outcome to the step log's, and returns it with the size of its value.
pub(super) fn outcome(outcome: &levada_engine::Outcome) -> (Outcome, u64) {
    match outcome {
        Ok(value) => (Outcome::Succeeded, value.weight().total_bytes()),
        Err(failure) => (failed(failure), 0),
    }
}

pub(super) fn failed(Failure { kind, types, message, .. }: &Failure) -> Outcome {
    if *kind == FailureKind::Cancelled {
        return Outcome::Cancelled;
    }
    let cut = |text: &String| text[..text.floor_char_boundary(MESSAGE_BYTES)].to_owned();
    let (class, message) = (types.first().map(cut), cut(message));
    Outcome::Failed(Box::new(levada_steplog::Error { kind: *kind, class, message }))
}
