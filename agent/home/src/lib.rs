//! A run at its home, the agent that accepted it: from its acceptance, through recoveries, to the
//! day that it is forgotten.
//!
//! Each run under way has a task (`lifecycle`), which drives the engine and writes the journal.
//! `history` knows every run that is kept, and `retention` which to forget first. A run's signals
//! queue in its `mailbox`. `replay` says which records a recovery or a `redrive` keeps, and `disk`
//! makes room for them. `queueing` holds runs to their workflow's `concurrency`. With a database,
//! `shared` takes the journal's place, and `takeover` moves runs between homes. All that touches
//! the machine is behind [`Host`], so that the simulation runs this very code.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod admission;
mod awaited;
mod bundles;
mod by_version;
mod disk;
mod disk_health;
mod end;
mod filter;
mod history;
mod home;
mod host;
mod input;
mod key;
mod keys;
mod lifecycle;
mod lookup;
mod mailbox;
mod opening;
mod pacing;
pub mod payload;
mod queue_state;
mod queueing;
pub mod queues;
mod reading;
mod recent;
mod record;
mod redrive;
mod refusal;
mod replay;
mod request;
mod retention;
mod run;
mod shared;
mod signals;
mod slots;
mod takeover;

pub use awaited::Awaited;
pub use end::{End, SharedJson, SharedText};
pub use filter::Filter;
pub use home::{Home, Options};
pub use host::{Host, Incident, Notices, Stance, Target};
pub use input::{KEPT_INPUT_BYTES, check_input};
pub use key::Key;
pub use keys::Handover;
pub use levada_workflow::{Queue, WhenFull};
pub use record::{Ended, Head, Micros, Parent, QueueEntry, Status};
pub use redrive::Preview;
pub use refusal::Refusal;
pub use replay::StepCounts;
pub use request::{Redrive, Request, Signal};
pub use retention::Retention;
pub use run::Run;
pub use shared::database;
