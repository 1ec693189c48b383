//! Real engines on simulated nodes, in virtual time, with messages delayed and reordered.

mod cluster;
mod failures;
mod fan_out;
mod random;
