//! Measures what functions use, takes the rest from their instances' limits, and gives it to more
//! instances and to the store until they want it back.
//!
//! This crate is internal to Levada and promises no stable API.

mod footprint;
mod guard;
mod instance;
mod ledger;
mod limit;
mod manager;
mod source;

pub use instance::{FunctionMemory, InstanceMemory};
pub use ledger::Booking;
pub use limit::Lending;
pub use manager::MemoryManager;
