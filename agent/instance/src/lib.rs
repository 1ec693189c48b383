//! Supervises one instance of a function: starts its process or container, gives it calls, keeps
//! what it prints, and reports to the dispatcher.
//!
//! Each instance has a task, its `supervisor`. That goes through `launch`, and then `serve`s calls
//! over a `connection` in the `native` or the `lambda` protocol, or runs each by `exec`.
//!
//! This crate is internal to Levada and promises no stable API.

mod call_context;
mod connection;
mod context;
mod equipment;
mod exec;
mod failures;
mod health;
mod instance;
mod lambda;
mod launch;
mod mask;
mod native;
mod output;
mod overseer;
mod packages;
mod pipeline;
mod polling;
pub mod sdk;
mod serve;
mod share;
mod supervisor;
mod threads;
mod version;
mod waiting;

pub use context::{EVERY_WORKFLOW, GivenSecret, InstanceContext, Secrets, ShardLink};
pub use equipment::{DeviceSettings, Equipment, VolumeSettings};
pub use mask::Mask;
pub use output::LogSink;
pub use packages::Packages;
pub use pipeline::can_pipeline;
pub use polling::{POLL_WINDOW, Polling, Wait};
pub use supervisor::Supervisor;
pub use version::LoadedVersion;
