//! Records that are written behind a run go to the journal in bundles, so that a million quick
//! calls cost it a few thousand slots. A bundle is opened only if the run is recovered or redriven.

use std::io;

use levada_journal::{Change, Slot};

use crate::home::Home;
use crate::host::Host;
use crate::payload;
use crate::shared::Hold;
use crate::slots::Slots;

/// The start of each bundle's key. No step's key begins with it.
const PREFIX: &str = "!bundle";

pub(crate) fn slot(number: u32) -> Slot {
    Slot::Step(format!("{PREFIX}{number}").into())
}

impl<H: Host> Home<H> {
    /// Gives each record in the run's bundles a slot of its own. The calls of a damaged bundle are
    /// made again.
    pub(crate) async fn open_bundles(
        &self,
        slots: &Slots<'_, H>,
        hold: Option<&Hold>,
    ) -> io::Result<()> {
        let is_bundle = |slot: &Slot| matches!(slot, Slot::Step(key) if key.starts_with(PREFIX));
        let (id, bundles) = (slots.run, slots.list(Slot::Step(PREFIX.into()), is_bundle).await?);
        if bundles.is_empty() {
            return Ok(());
        }
        // Without the lock, a second redrive could write records again that the first has dropped.
        let _opening = self.opening.lock().await;
        for bundle in bundles {
            let read = slots.read(bundle.clone()).await;
            let mut changes = match read.and_then(|bytes| bytes.map(payload::unbundle).transpose())
            {
                Ok(None) => continue,
                Ok(Some(puts)) => puts,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    tracing::error!("run {id} has lost the records of some calls: {error}");
                    Vec::new()
                }
                Err(error) => return Err(error),
            };
            changes.push(Change::Clear(bundle));
            self.commit(id, hold, &changes).await?;
        }
        Ok(())
    }
}
