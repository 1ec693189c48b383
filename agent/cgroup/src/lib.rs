//! The cgroups of instances, on v1 and v2. Internal to Levada: it has no stable interface.
//!
//! [`Memory`] measures an instance and moves its limit, whoever made its cgroup. [`Parent`] and
//! [`Cgroup`] make and remove cgroups for the `process` runtime.

#![forbid(unsafe_code)]

mod cgroup;
mod contents;
mod controller;
mod delegation;
mod file;
mod hierarchy;
mod memory;
mod parent;
mod pause;
mod v1;
mod v2;

pub use cgroup::Cgroup;
pub use controller::Warning;
pub use memory::Memory;
pub use parent::{Parent, sweep};
pub use pause::Paused;
