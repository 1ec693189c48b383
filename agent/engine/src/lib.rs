//! Runs workflows on one node of a cluster: events in, actions out, with no I/O, clock or thread.
//!
//! Every node has an engine, and none directs another. `routes` says which ops are this node's and
//! who must hear of their ends, `state` counts ends, `steps` runs the ops that become ready,
//! `blocks` opens bodies, `calls` times and retries functions, `waits` hands waits to the home, and
//! `records` and `write_behind` have the home keep values. `failures` stops the steps around a
//! failure, `tries` handles the failure, `ending` and `closing` clear away a run that failed,
//! `losses` finds those that a lost node or link has broken, and `leases` keeps such a node from
//! beginning calls. `offloading` has another node run a call, and `guests` is that node's side.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod actions;
mod blocks;
mod calls;
mod closing;
mod crowding;
mod decide;
mod driving;
mod ending;
mod evaluation;
mod events;
mod failures;
mod guests;
mod leases;
mod losses;
mod messages;
mod offloading;
mod placement;
mod plans;
mod progress;
mod records;
mod routes;
mod state;
mod steps;
mod tries;
mod types;
mod waits;
mod write_behind;

pub use actions::{Action, Call, CallSource, Notice};
pub use blocks::DEFAULT_WINDOW;
pub use decide::run_value;
pub use evaluation::{Evaluated, Evaluation};
pub use events::{Event, Start};
pub use leases::LEASE;
pub use progress::{Part, Progress};
pub use records::step_key;
pub use state::{Engine, NodeCounters};
pub use types::{
    CallId, Cancelled, Lease, Lineage, MAX_RECORDS, Outcome, Place, Recall, Time, Wait, too_large,
};
