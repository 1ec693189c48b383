//! The controller: keeps the members, tokens and versions, and gives each workflow a plan. It is in
//! no run's path.
//!
//! `parts` builds the parts and gives each its handles. All of them change the cluster through
//! `handle::ClusterHandle`. `start` does that once, for a controller that has only its data folder.
//! With a database, `candidate` does it each time that it is elected, and the state is in `tables`.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod audit;
mod authority;
mod candidate;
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
mod needs;
mod options;
mod packs;
mod parts;
mod planner;
mod restore;
mod review;
mod rollout;
mod schedules;
mod secrets;
mod sessions;
mod start;
mod state;
mod tables;
mod tokens;
mod versions;

pub use candidate::{Candidate, DatabaseOptions};
pub use controller::Controller;
pub use error::Error;
pub use feedback::Prometheus;
pub use options::{Options, Tuning};
pub use rollout::Check;
pub use start::ADMIN_TOKEN_FILE;
