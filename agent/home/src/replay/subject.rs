//! The run that a walk is about, and the reading of its records.

use levada_engine::{Part, Progress};
use levada_journal::Slot;
use levada_proto::{Failure, RunId, Value};
use levada_system::blocking_if_large;
use levada_workflow::Graph;

use super::stored::Stored;
use crate::home::Home;
use crate::host::Host;
use crate::reading::unread;
use crate::record::Head;
use crate::slots::Slots;

pub(crate) type Read<T> = Result<T, Box<Failure>>;

/// A run, with a version of its workflow.
pub(crate) struct Subject<'a, H: Host> {
    pub home: &'a Home<H>,
    pub id: RunId,
    pub slots: &'a Slots<'a, H>,
    /// The run's head, as it was when the records were written.
    pub head: &'a Head,
    pub version: &'a H::Version,
    pub input: &'a Value,
}

pub(super) fn unreadable(key: &str) -> Box<Failure> {
    let message = format!("its record of `{key}` cannot be read");
    Failure::new(levada_proto::FailureKind::Crashed, message)
}

impl<H: Host> Subject<'_, H> {
    pub(super) fn graph(&self) -> &Graph {
        &H::workflow(self.version).graph
    }

    pub(super) async fn read(&self, key: &str) -> Read<Value> {
        let value = self.home.read_value(self.slots, self.version, Slot::Step(key.into())).await?;
        value.ok_or_else(|| unreadable(key))
    }

    /// Returns the progress of a `try`, and whether that differs from its record.
    pub(super) async fn read_progress(&self, key: &str) -> Read<(Progress, bool)> {
        let record = self.read(key).await?;
        let progress =
            blocking_if_large(record.unpacking_cost(), move || Progress::from_record(&record));
        let progress = progress.await.ok_or_else(|| unreadable(key))?;
        // In format 1, a redrive began a handled block anew in this generation, and wrote nothing
        // of that.
        let has_begun_anew = self.head.is_format_1()
            && progress.redrives < self.head.redrives
            && progress.part != Part::Try;
        Ok(match has_begun_anew {
            true => (Progress::new(self.head.redrives, progress.redrives + 1), true),
            false => (progress, false),
        })
    }

    pub(super) async fn stored(&self) -> Read<Stored> {
        let slots = self.slots.list(Slot::Input, |_| true).await.map_err(|error| unread(&error))?;
        Ok(Stored::new(self.graph(), slots).await)
    }
}
