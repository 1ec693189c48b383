//! What each run did and printed on one node.
//!
//! A run pays only for a copy into memory: nothing here is synced, and nothing is sent until
//! someone asks. So a crash loses the last moment, and no promise rests on these records.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod budgets;
mod critical;
mod entries;
mod entry;
mod failures;
mod losses;
mod ring;
mod run_clock;
mod run_set;
mod segment;
mod snapshot;

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use budgets::{Budget, RunBudgets};
pub use critical::critical_path;
use entries::Entries;
pub use entry::{Error, Line, Micros, Outcome, Source, Step, Work};
pub use failures::{
    FailedAttempt, Failures, MAX_ARGUMENTS_BYTES, MAX_FAILURE_BYTES, MAX_LARGE_BYTES,
    SMALL_ARGUMENTS_BYTES,
};
use levada_proto::RunId;
pub use losses::Loss;
use parking_lot::Mutex;
pub use ring::Position;
use ring::Ring;
pub use run_clock::RunClock;
pub use snapshot::Snapshot;

/// The most steps that one node keeps of one run, so that it cannot push out the records of all
/// others.
pub const MAX_STEPS: u64 = 100_000;
/// The most failed steps that are kept past `MAX_STEPS`, since the failure that ends a long run
/// matters most.
const MAX_LATE_FAILURES: u64 = 1000;
pub const MAX_LOG_BYTES: u64 = 8 << 20;

/// About what a line takes besides its text.
const LINE_OVERHEAD_BYTES: u64 = 48;

const TOO_MUCH: &str = "(this run has printed its limit of 8 MiB here, so no more is kept)";

pub struct Limits {
    pub steps_bytes: u64,
    pub logs_bytes: u64,
    pub failures_bytes: u64,
    pub age: Duration,
}

/// The steps, printed lines and failed attempts of the runs on one node.
pub struct StepLog {
    pub failures: Failures,
    steps: Entries,
    lines: Entries,
    late_failures: Mutex<RunBudgets>,
}

impl StepLog {
    /// Opens the step log. Without a folder, all is kept in memory. A size of 0 keeps nothing.
    pub fn open(dir: Option<&Path>, limits: &Limits) -> io::Result<Self> {
        Ok(Self {
            failures: Failures::open(dir, limits.failures_bytes, limits.age)?,
            steps: Entries::open(dir, "steps", limits.steps_bytes, limits.age)?,
            lines: Entries::open(dir, "logs", limits.logs_bytes, limits.age)?,
            late_failures: Mutex::default(),
        })
    }

    pub fn keeps_steps(&self) -> bool {
        self.steps.is_on()
    }

    pub fn keeps_lines(&self) -> bool {
        self.lines.is_on()
    }

    pub fn add_step(&self, run: RunId, is_durable: bool, step: &Step) {
        let budget = self.steps.budgets.lock().spend(run, 1, MAX_STEPS);
        if budget == Budget::JustSpent {
            self.steps.append(run, is_durable, &None::<Step>);
        }
        if budget == Budget::Left
            || matches!(step.outcome, Outcome::Failed(_))
                && self.late_failures.lock().spend(run, 1, MAX_LATE_FAILURES) == Budget::Left
        {
            self.steps.append(run, is_durable, &Some(step));
        }
    }

    /// Adds a printed line. Returns false if the run has no room for more.
    pub fn add_line(&self, run: RunId, is_durable: bool, line: &Line) -> bool {
        let bytes = line.text.len() as u64 + LINE_OVERHEAD_BYTES;
        let budget = self.lines.budgets.lock().spend(run, bytes, MAX_LOG_BYTES);
        match budget {
            Budget::Left => self.lines.append(run, is_durable, line),
            Budget::JustSpent => {
                self.lines.append(run, is_durable, &Line { text: TOO_MUCH.into(), ..line.clone() })
            }
            Budget::Spent => {}
        }
        if budget != Budget::Left {
            self.lines.ring(is_durable).note_loss(run, Loss::RunLimit);
        }
        budget == Budget::Left
    }

    /// Notes that lines of the run were dropped because an instance printed too quickly.
    pub fn note_rate_limit(&self, run: RunId, is_durable: bool) {
        self.lines.ring(is_durable).note_loss(run, Loss::RateLimit);
    }

    /// Returns the steps that have ended, and why any others are missing. Blocks.
    pub fn steps(&self, run: RunId) -> (Vec<Step<'static>>, BTreeSet<Loss>) {
        let (mut steps, mut is_cut) = (Vec::new(), false);
        let mut losses = self.steps.read(run, Position::default(), |_, step: Option<Step>| {
            is_cut |= step.is_none();
            steps.extend(step);
            ControlFlow::Continue(())
        });
        losses.extend(is_cut.then_some(Loss::RunLimit));
        (steps, losses)
    }

    /// Passes on lines in the order that they were printed, and returns why any are missing.
    /// Blocks.
    pub fn lines(
        &self,
        run: RunId,
        after: Position,
        take: impl FnMut(Position, Line<'static>) -> ControlFlow<()>,
    ) -> BTreeSet<Loss> {
        self.lines.read(run, after, take)
    }

    /// True if `maintain` has work to do.
    pub fn needs_maintenance(&self) -> bool {
        self.rings().any(Ring::needs_maintenance)
    }

    /// Writes what is new, and deletes what is old. Blocks.
    pub fn maintain(&self) {
        self.rings().for_each(Ring::maintain);
    }

    fn rings(&self) -> impl Iterator<Item = &Ring> {
        self.steps.rings().chain(self.lines.rings()).chain(self.failures.rings())
    }
}

#[cfg(test)]
mod tests;
