//! Everything that decides what a node does next for its runs, as state machines.
//!
//! A [`Shard`] holds an engine, the `plans` in force and the `waits` under way, for some of the
//! node's runs. All shards share one dispatcher, through the `exchange`. The [`Router`] says which
//! shard gets an input, and gives new runs to more shards as the `pressure` on them rises.
//!
//! There is no I/O, clock or thread here. A driver gives a shard inputs and a time budget, and
//! carries out its effects. The agent has one kind of driver, and the simulation another.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod balancer;
mod catalog;
mod exchange;
mod interface;
mod plans;
mod pools;
mod pressure;
mod router;
mod shard;
#[cfg(test)]
mod tests;
mod waits;

pub use catalog::{Catalog, Deployed};
pub use interface::{Balancing, Effect, Input, Load};
pub use router::{Outlet, Router};
pub use shard::Shard;
pub use waits::{WaitKind, WaitRecord};
