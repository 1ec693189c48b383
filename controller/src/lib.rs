//! The controller: keeps the members, tokens and versions, and gives each workflow a plan. It is in
//! no run's path.
//!
//! `start` builds the parts and gives each its handles. All of them change the cluster through
//! `handle::ClusterHandle`.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod audit;
mod authority;
mod controller;
mod coordinators;
mod draining;
mod error;
mod feedback;
mod handle;
mod http;
mod images;
mod ledger;
mod link;
mod members;
mod metrics;
mod packs;
mod planner;
mod restore;
mod review;
mod rollout;
mod secrets;
mod sessions;
mod start;
mod state;
mod tokens;
mod versions;

pub use controller::Controller;
pub use error::Error;
pub use feedback::Prometheus;
pub use rollout::Check;
pub use start::{ADMIN_TOKEN_FILE, Options, Tuning};
