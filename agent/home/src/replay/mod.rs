//! The one rule for records, for recovery and redrive alike:
//!
//! > A call's record is used if every call that it waited for is taken from its record too, and
//! > its function and its arguments are the same.
//!
//! Before an epoch that may replay, the home walks the graph over the run's records (`walk`),
//! calling nothing, and deletes those that the rule rejects. So the engine may use any record that
//! it finds.
//!
//! On one version, equal predecessors give equal arguments, and nothing needs comparing. For
//! another version, or from a chosen step, a first walk takes a `survey` of what each step was
//! given, and a second one matches the steps against that.
//!
//! An `inspection` uses the same walk to show one step's arguments and result.

mod blocks;
mod digest;
mod focus;
mod inspection;
mod layout;
mod rewrite;
mod selection;
mod steps;
mod stored;
mod subject;
mod survey;
mod tries;
mod walk;

pub use rewrite::StepCounts;
pub(crate) use rewrite::{Replay, Rewrite};
pub(crate) use stored::{OVERFLOW, deadline_key, id_key, omitted_key};
pub(crate) use subject::Subject;
