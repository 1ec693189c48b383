//! Gives the engine's calls to instances, and decides when instances start and stop. It has no I/O,
//! clock or thread: reports come in, and effects go out.
//!
//! [`Dispatcher`] holds the one table of `calls`. A call waits there for its lease, then for its
//! function's `rate`, and then in its function's `pool`, until the `scaler` has an instance for it.
//! A call that would wait long, or that cannot run on this node, may be offloaded to another.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod affinity;
mod call_time;
mod calls;
mod core_use;
mod dispatcher;
mod holdings;
mod ids;
mod interface;
mod pool;
mod rate;
mod scaler;
mod warming;

pub use calls::CallRecord;
pub use dispatcher::Dispatcher;
pub use holdings::{Capacity, Resources};
pub use ids::{DeviceId, InstanceId, PoolId, Version};
pub use interface::{
    Effect, OFFLOAD_DELAY, PIPELINE_DEPTH, PIPELINE_PATIENCE, Report, SAMPLE_TIME,
};
