//! The entries of one kind: on disk for durable runs, and in memory for the others.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use levada_proto::RunId;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::budgets::RunBudgets;
use crate::losses::Loss;
use crate::ring::{Position, Ring};

/// The memory for each kind of entry, of runs that must not touch the disk.
const MEMORY_BYTES: u64 = 4 << 20;

pub(crate) struct Entries {
    in_memory: Ring,
    on_disk: Option<Ring>,
    pub budgets: Mutex<RunBudgets>,
}

impl Entries {
    pub fn open(dir: Option<&Path>, name: &str, bytes: u64, age: Duration) -> io::Result<Self> {
        Ok(Self {
            in_memory: Ring::in_memory(bytes.min(MEMORY_BYTES), age),
            on_disk: dir.map(|dir| Ring::on_disk(dir.join(name), bytes, age)).transpose()?,
            budgets: Mutex::default(),
        })
    }

    pub fn is_on(&self) -> bool {
        self.in_memory.is_on()
    }

    pub fn ring(&self, is_durable: bool) -> &Ring {
        self.on_disk.as_ref().filter(|_| is_durable).unwrap_or(&self.in_memory)
    }

    pub fn append(&self, run: RunId, is_durable: bool, entry: &impl Serialize) {
        self.ring(is_durable).append(run, entry);
    }

    pub fn rings(&self) -> impl Iterator<Item = &Ring> {
        self.on_disk.iter().chain([&self.in_memory])
    }

    /// Passes the run's entries after `after` to `take`, and returns why any are missing. A run is
    /// in one ring or the other.
    pub fn read<T: DeserializeOwned>(
        &self,
        run: RunId,
        after: Position,
        mut take: impl FnMut(Position, T) -> ControlFlow<()>,
    ) -> BTreeSet<Loss> {
        self.rings().for_each(|ring| ring.read(run, after, &mut take));
        // Losses are looked up last, so that they include what was dropped during the read.
        let disabled = (!self.is_on()).then_some(Loss::Disabled);
        self.rings().flat_map(|ring| ring.losses(run)).chain(disabled).collect()
    }
}
