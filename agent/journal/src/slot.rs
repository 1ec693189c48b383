//! The slots that a run has, and the changes that a commit makes to them.

use levada_proto::Blob;
use serde::{Deserialize, Serialize};

/// The name of one piece of a run's data. Variants are stored by number, so add new ones at the
/// end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Slot {
    /// The run's metadata, which is read at every start.
    Head,
    End,
    Input,
    Step(Box<str>),
    Signal(u64),
    SignalPayload(u64),
}

#[derive(Clone)]
pub enum Change {
    /// Sets the slot's bytes to these pieces, one after another.
    Put(Slot, Vec<Blob>),
    /// Gives the bytes of one slot to another, without copying them. It does nothing if there are
    /// none.
    Move {
        from: Slot,
        to: Slot,
    },
    Clear(Slot),
    /// Clears this slot and those of all later kinds.
    ClearFrom(Slot),
}

impl Change {
    /// Returns the size of the change's payload, in bytes.
    pub fn bytes(&self) -> u64 {
        let Self::Put(_, pieces) = self else { return 0 };
        pieces.iter().map(|piece| piece.len() as u64).sum()
    }
}
