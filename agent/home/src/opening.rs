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
use crate::record::Head;
use crate::shared::Session;

/// The most values that are loaded at once. Values pass through memory on their way from the
/// journal to the store.
const LOADS_AT_ONCE: usize = 4;

impl<H: Host> Home<H> {
    /// Opens a home over what the journal holds, and resumes the runs that had not ended. With a
    /// database, all of that is moved there first.
    pub fn open(
        host: H,
        opened: Option<Opened<H::Files>>,
        database: Option<H::Database>,
        options: Options,
    ) -> io::Result<Arc<Self>> {
        let (mut history, mut journal) = (History::new(options.node, options.retention), None);
        let mut unended = Vec::new();
        if let Some(opened) = opened {
            let read = |(id, bytes): (RunId, Bytes)| Ok((id, serde_json::from_slice(&bytes)?));
            let heads =
                opened.heads.into_iter().map(read).collect::<io::Result<Vec<(RunId, Head)>>>()?;
            if database.is_none() {
                unended = history.restore(heads, &opened.journal);
            }
            journal = Some(opened.journal);
        }
        let (history, load_permits) = (history.into(), Semaphore::new(LOADS_AT_ONCE));
        let home = Arc::new(Self {
            host,
            journal,
            session: Default::default(),
            disk: Disk::default(),
            opening: Default::default(),
            queues: Mutex::default(),
            coordinated: Default::default(),
            recovers_from: Instant::now() + options.former_leases,
            runs_behind: 0.into(),
            options,
            history,
            recent: Mutex::default(),
            load_permits,
        });
        home.resume(unended);
        home.host.spawn(home.clone().maintain());
        database.into_iter().for_each(|database| home.begin_session(Session::new(database, true)));
        home.host.spawn(home.clone().coordinate());
        Ok(home)
    }

    /// Moves the journal's runs into a database as soon as that answers, and uses it from then on.
    /// The home must be opened with it at every later start.
    pub fn share(self: &Arc<Self>, database: H::Database) {
        self.begin_session(Session::new(database, false));
    }

    fn begin_session(self: &Arc<Self>, session: Session<H::Database>) {
        if self.session.set(session).is_ok() {
            self.host.spawn(self.clone().hold_terms());
        }
    }
}
