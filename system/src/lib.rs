//! What any daemon needs of its machine: threads for blocking work, state files, and the clock.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod blocking;
pub mod plans;
mod seal;
pub mod stored;
mod work_dir;

use std::time::UNIX_EPOCH;

pub use blocking::{LARGE_BYTES, blocking, blocking_if_large};
pub use seal::Sealer;
pub use work_dir::remove_work_dir;

/// Returns the time in microseconds since 1970.
pub fn wall_clock() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

/// Returns that many random bytes, in hex.
pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("Linux always has random bytes");
    hex::encode(random)
}

/// Returns 64 random bits from the kernel.
pub fn random_u64() -> u64 {
    getrandom::u64().expect("Linux always has random bytes")
}
