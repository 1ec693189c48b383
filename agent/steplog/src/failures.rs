//! What failed attempts were given, and how they failed.
//!
//! Large arguments have a ring of their own, so that they push out no traces. An attempt's entry
//! then has a preview of them, and their position there.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use levada_proto::{Mark, RunId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::budgets::Budget;
use crate::entries::Entries;
use crate::entry::Step;
use crate::losses::Loss;
use crate::ring::{Position, Ring};
use crate::snapshot::Snapshot;

/// Arguments up to this size are in their attempt's entry.
pub const SMALL_ARGUMENTS_BYTES: u64 = 16 << 10;
/// The largest arguments that are kept whole.
pub const MAX_ARGUMENTS_BYTES: u64 = 32 << 20;
/// The most that one node keeps of one run's failed attempts, without their large arguments.
pub const MAX_FAILURE_BYTES: u64 = 16 << 20;
/// The most that one node keeps of one run's large arguments.
pub const MAX_LARGE_BYTES: u64 = 96 << 20;

/// About what an entry takes besides its texts and values.
const ENTRY_OVERHEAD_BYTES: u64 = 128;
/// How many large arguments are remembered, so that a retry does not store them again.
const REMEMBERED: usize = 1024;

/// The entry of one failed attempt. It is stored by position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedAttempt {
    /// The attempt as the timeline has it, but with the whole of its error's message.
    pub step: Step<'static>,
    pub trace: Option<String>,
    pub data: Option<Snapshot>,
    /// The arguments, or a preview of them. None for a step that is no call.
    pub arguments: Option<Snapshot>,
    /// Where the arguments are whole, if this entry has only a preview.
    pub large: Option<Position>,
}

/// What tells one step's large arguments from all others: its execution, and their size and checksum.
type Identity = (RunId, (u32, Mark), u64, u32);

/// The failed attempts of the runs on one node.
pub struct Failures {
    attempts: Entries,
    large: Entries,
    written: Mutex<VecDeque<(Identity, Position)>>,
}

impl Failures {
    pub(crate) fn open(dir: Option<&Path>, bytes: u64, age: Duration) -> io::Result<Self> {
        Ok(Self {
            attempts: Entries::open(dir, "failures", bytes / 4, age)?,
            large: Entries::open(dir, "arguments", bytes / 4 * 3, age)?,
            written: Mutex::default(),
        })
    }

    /// Returns true if another failed attempt of the run would be kept. If not, it notes the loss.
    pub fn admit(&self, run: RunId, is_durable: bool) -> bool {
        self.attempts.is_on() && spend(&self.attempts, run, is_durable, 0, MAX_FAILURE_BYTES)
    }

    /// Notes that a failed attempt was dropped, because too many were waiting to be written.
    pub fn note_backlog(&self, run: RunId, is_durable: bool) {
        self.attempts.ring(is_durable).note_loss(run, Loss::Disk);
    }

    /// Returns the size of the largest arguments that can be kept whole.
    pub fn max_arguments_bytes(&self, is_durable: bool) -> u64 {
        (self.large.ring(is_durable).max_bytes() / 2)
            .clamp(SMALL_ARGUMENTS_BYTES, MAX_ARGUMENTS_BYTES)
    }

    /// Adds a failed attempt. `large` makes its whole arguments, if the entry has only a preview,
    /// and is called only if the run has room for them. Blocks.
    pub fn add(
        &self,
        run: RunId,
        is_durable: bool,
        mut attempt: FailedAttempt,
        large: Option<impl FnOnce() -> Option<Snapshot>>,
    ) {
        if !spend(&self.attempts, run, is_durable, attempt.bytes(), MAX_FAILURE_BYTES) {
            return;
        }
        attempt.large = large
            .filter(|_| spend(&self.large, run, is_durable, 0, MAX_LARGE_BYTES))
            .and_then(|make| self.add_large(run, is_durable, &attempt.step, &make()?));
        self.attempts.append(run, is_durable, &attempt);
    }

    fn add_large(
        &self,
        run: RunId,
        is_durable: bool,
        step: &Step,
        arguments: &Snapshot,
    ) -> Option<Position> {
        let identity = (run, step.execution(), arguments.bytes(), arguments.checksum());
        let (ring, mut written) = (self.large.ring(is_durable), self.written.lock());
        let earlier = written.iter().find(|(known, _)| *known == identity).map(|(_, at)| *at);
        if let Some(position) = earlier.filter(|position| ring.has(*position)) {
            return Some(position);
        }
        spend(&self.large, run, is_durable, arguments.bytes(), MAX_LARGE_BYTES).then_some(())?;
        let position = ring.append_alone(run, arguments);
        ring.maintain();
        written.truncate(REMEMBERED - 1);
        written.push_front((identity, position));
        Some(position)
    }

    /// Writes the new entries to the disk. Blocks.
    pub fn write(&self) {
        self.attempts.rings().for_each(Ring::maintain);
    }

    /// Passes on the run's failed attempts in the order that they ended, and returns why any of
    /// them or of their arguments are missing. Blocks.
    pub fn read(
        &self,
        run: RunId,
        mut take: impl FnMut(Position, FailedAttempt),
    ) -> BTreeSet<Loss> {
        let mut losses =
            self.attempts.read(run, Position::default(), |position, mut attempt: FailedAttempt| {
                attempt.large.take_if(|large| !self.large.rings().any(|ring| ring.has(*large)));
                take(position, attempt);
                ControlFlow::Continue(())
            });
        losses.extend(self.large.rings().flat_map(|ring| ring.losses(run)));
        losses
    }

    /// Returns the whole arguments of the failed attempt at that position. Blocks.
    pub fn arguments(&self, run: RunId, position: Position) -> Option<Snapshot> {
        let attempt: FailedAttempt =
            self.attempts.rings().find_map(|ring| ring.get(run, position))?;
        match attempt.large {
            Some(large) => self.large.rings().find_map(|ring| ring.get(run, large)),
            None => attempt.arguments.filter(|arguments| arguments.is_whole),
        }
    }

    pub(crate) fn rings(&self) -> impl Iterator<Item = &Ring> {
        self.attempts.rings().chain(self.large.rings())
    }
}

impl FailedAttempt {
    fn bytes(&self) -> u64 {
        let message = match &self.step.outcome {
            crate::entry::Outcome::Failed(error) => error.message.len(),
            _ => 0,
        };
        let texts = message + self.trace.as_ref().map_or(0, String::len);
        let values: u64 = self.data.iter().chain(&self.arguments).map(Snapshot::bytes).sum();
        ENTRY_OVERHEAD_BYTES + texts as u64 + values
    }
}

/// Counts bytes toward a run's limit. Returns false, and notes the loss, if they do not fit.
fn spend(entries: &Entries, run: RunId, is_durable: bool, bytes: u64, limit: u64) -> bool {
    let fits = entries.budgets.lock().spend(run, bytes, limit) == Budget::Left;
    if !fits {
        entries.ring(is_durable).note_loss(run, Loss::RunLimit);
    }
    fits
}
