//! Everything that decides what a node does next for its runs, as one state machine: the engine,
//! the dispatcher, the `plans` in force, and the `waits` under way.
//!
//! It has no I/O, clock or thread. A driver gives a [`Shard`] inputs and a time budget, and carries
//! out its effects. The agent has one driver, and the simulation another.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod balancer;
mod catalog;
mod interface;
mod plans;
mod shard;
#[cfg(test)]
mod tests;
mod waits;

pub use catalog::{Catalog, Deployed};
pub use interface::{Balancing, Effect, Input, Load};
pub use shard::Shard;
pub use waits::{WaitKind, WaitRecord};
