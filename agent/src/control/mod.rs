//! The agent's side of the controller: `join` gets it a certificate, `link` keeps the connection,
//! and `follower` makes what the controller describes true on this node.

mod follower;
mod join;
mod kept_runs;
mod keys;
mod link;
mod versions;

pub(crate) use follower::Follower;
pub use join::Joining;
pub(crate) use join::{Saved, next_boot};
pub(crate) use keys::{Handed, take_keys_over};
pub(crate) use link::{ControllerHandle, Link};
pub(crate) use versions::{Versions, VersionsHandle};
