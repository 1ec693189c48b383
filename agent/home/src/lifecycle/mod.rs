//! One run from its acceptance to its end, as a task. Apart from new signals, that task alone
//! writes the run's slots, and no commit to a slot can overtake a later one.

mod backlog;
mod children;
mod ending;
mod epochs;
mod queueing;
mod recovery;
mod step_request;
mod task;
mod waits;
mod write_behind;

pub(crate) use task::{Beginning, Prepared, RunTask};
