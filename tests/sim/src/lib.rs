//! A whole cluster in one thread and in virtual time: the real shard, journal and recovery code, on
//! disks, a network and a database that fail as a seed says.
//!
//! `world` holds it all, `node` is one boot of an agent and `instances` runs its calls. `client`
//! starts runs and checks what it is told, and `outside` checks what the calls did to the world.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod client;
pub mod database;
pub mod disk;
mod instances;
mod network;
mod node;
mod nonces;
mod outside;
mod places;
mod plans;
mod queues;
pub mod tables;
mod versions;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;

pub use nonces::{json, value};
pub use places::{call_key, cleanups_around};
pub use plans::random_groups;

/// How often each kind of trouble was met.
pub type Counters = BTreeMap<&'static str, u64>;

/// Runs `work` with a clock that jumps to the next timer.
pub fn in_virtual_time<T>(work: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("it needs nothing of the system").block_on(work)
}

/// Simulates each seed, and sums their counters. If a seed fails, panics and names it.
pub fn run(seeds: Range<u64>) -> Counters {
    let tallies =
        levada_model::check_seeds(seeds, |seed| in_virtual_time(world::play(seed, false)));
    let mut counters = Counters::new();
    for (what, count) in tallies.into_iter().flatten() {
        *counters.entry(what).or_default() += count;
    }
    counters
}

/// Returns true if the seed fails with a fault planted in the database's fence.
pub fn finds_broken_fence(seed: u64) -> bool {
    world::Storage::of(seed) != world::Storage::Journals
        && std::panic::catch_unwind(|| in_virtual_time(world::play(seed, true))).is_err()
}
