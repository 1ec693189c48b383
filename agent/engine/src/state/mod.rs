//! What the engine remembers, as plain data. The modules beside this one act on it.

mod blocks;
mod calls;
mod closings;
mod counters;
mod engine;
mod frame;
mod leases;
mod links;
mod liveness;
mod offloads;
mod outboxes;
mod ready;

pub(crate) use blocks::{Block, Body, Foreach, TryState};
pub(crate) use calls::{OpenCall, Stage, call_settings};
pub(crate) use closings::Closing;
pub use counters::NodeCounters;
pub use engine::Engine;
pub(crate) use engine::Timer;
pub(crate) use frame::Run;
pub(crate) use leases::{Grantor, Held};
pub(crate) use offloads::{Guest, Offload};
pub(crate) use outboxes::Record;
