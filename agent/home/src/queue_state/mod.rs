//! What a home holds of `concurrency` queues: as a coordinator, and for its own runs.

mod members;
mod table;

pub(crate) use members::{Member, Members};
use parking_lot::Mutex;
pub(crate) use table::Table;
use tokio::sync::{Notify, SetOnce};

/// The queues of the workflows that this node coordinates.
#[derive(Default)]
pub(crate) struct Coordinated {
    /// Set once it has been read from the journal.
    pub table: SetOnce<Mutex<Table>>,
    pub has_grown: Notify,
}
