//! A home's side of the database that all homes share.
//!
//! A home holds its unfinished runs for a **term**, which lasts as long as it renews a lease. All
//! its writes go out in numbered batches of that term. The database applies each once, and none
//! after the term has ended. Other homes then claim the runs.

pub mod database;
mod hold;
mod session;
mod term;

pub(crate) use hold::Hold;
pub(crate) use session::{MOVING_IN, Session};
pub(crate) use term::{Queue, RETRY_DELAY, Term};
