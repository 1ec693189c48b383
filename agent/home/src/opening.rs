//! Opens a home, and resumes the runs that had not ended.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use levada_journal::Opened;
use levada_proto::RunId;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::disk_health::Disk;
use crate::history::History;
use crate::home::{Home, Options};
use crate::host::Host;
use crate::lifecycle::{Beginning, RunTask};
use crate::record::Head;

/// The most values that are loaded at once. Values pass through memory on their way from the
/// journal to the store.
const LOADS_AT_ONCE: usize = 4;

impl<H: Host> Home<H> {
    /// Opens a home over what the journal holds, and resumes the runs that had not ended.
    pub fn open(
        host: H,
        opened: Option<Opened<H::Files>>,
        options: Options,
    ) -> io::Result<Arc<Self>> {
        let (mut history, mut journal) = (History::new(options.node, options.retention), None);
        let mut unended = Vec::new();
        if let Some(opened) = opened {
            let read = |(id, bytes): (RunId, Bytes)| Ok((id, serde_json::from_slice(&bytes)?));
            let heads =
                opened.heads.into_iter().map(read).collect::<io::Result<Vec<(RunId, Head)>>>()?;
            unended = history.restore(heads, &opened.journal);
            journal = Some(opened.journal);
        }
        let (history, load_permits) = (history.into(), Semaphore::new(LOADS_AT_ONCE));
        let home = Arc::new(Self {
            host,
            journal,
            disk: Disk::default(),
            opening: Default::default(),
            recovers_from: Instant::now() + options.former_leases,
            runs_behind: 0.into(),
            options,
            history,
            recent: Mutex::default(),
            load_permits,
        });
        for run in unended {
            // Cancel a child whose parent is gone: the parent was not durable, or not yet. A
            // redriven child has no parent waiting for it.
            let parent = run.head.parent.as_ref().filter(|_| run.head.redrives == 0);
            if parent.is_some_and(|parent| !home.is_under_way(parent.run)) {
                run.cancel(false);
            }
            RunTask::begin(&home, run, Beginning::Recovered);
        }
        home.host.spawn(home.clone().maintain());
        Ok(home)
    }
}
