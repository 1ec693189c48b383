//! Follows the controller: `join` gets this node a certificate, and `link` keeps the connection.
//! The `follower` decides how to make the cluster's description true here, and the `reconciler`
//! does it.

mod follower;
mod join;
mod kept_runs;
mod keys;
mod link;
mod moving_in;
mod reconciler;
mod reports;

pub use join::Joining;
pub(crate) use join::{Saved, next_boot};
pub(crate) use keys::take_keys_over;
pub(crate) use link::Link;
pub(crate) use moving_in::MovingIn;
pub(crate) use reconciler::Reconciler;
pub(crate) use reports::Reporter;
