//! One of the controllers of a cluster that is in a database.
//!
//! `opening` gets it the key and the state, and moves a data folder's cluster in. It then takes part
//! in the `election`. While it leads it does all that a lone controller does, and the `upkeep` of
//! the database. Otherwise its `front` passes requests on to the leader.

mod election;
mod front;
mod opening;
mod role;
mod start;
mod upkeep;

pub use opening::DatabaseOptions;
pub use start::Candidate;
