//! How a home stands with the database now.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::term::Term;

/// The most large values that are uploaded at once. Each may need a piece of a value in memory.
const UPLOADS_AT_ONCE: usize = 4;

pub(crate) const MOVING_IN: &str = "this node is moving its runs into the database";

pub(crate) struct Session<D> {
    pub database: D,
    /// The term that takes new runs. None between terms, and until the journal has been moved in.
    pub term: Mutex<Option<Arc<Term>>>,
    /// True once the journal takes no new runs.
    pub is_journal_closed: AtomicBool,
    /// True once no run uses the journal, so that all are looked for in the database.
    pub is_in_use: AtomicBool,
    pub has_moved_in: AtomicBool,
    /// True while runs that have left this home are still held by its term.
    pub is_releasing: AtomicBool,
    pub trouble: watch::Sender<Trouble>,
    pub(super) uploads: Semaphore,
}

/// The errors of the last attempts that have failed.
#[derive(Default)]
pub(crate) struct Trouble {
    pub renewing: Option<String>,
    pub writing: Option<String>,
}

impl Trouble {
    pub fn cause(&self) -> Option<&String> {
        self.renewing.as_ref().or(self.writing.as_ref())
    }
}

impl<D> Session<D> {
    pub fn new(database: D, is_in_use: bool) -> Self {
        Self {
            database,
            term: Mutex::default(),
            is_journal_closed: is_in_use.into(),
            is_in_use: is_in_use.into(),
            has_moved_in: false.into(),
            is_releasing: false.into(),
            trouble: watch::Sender::default(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
        }
    }

    /// Returns the term for a new run, or why there is none.
    pub fn open_term(&self) -> Result<Arc<Term>, String> {
        if let Some(cause) = self.trouble.borrow().cause() {
            return Err(cause.clone());
        }
        self.term.lock().clone().ok_or_else(|| match self.has_moved_in.load(Relaxed) {
            true => "this node is beginning a new term in the database".into(),
            false => MOVING_IN.into(),
        })
    }

    /// Waits until the database is away, and returns the cause.
    pub async fn next_trouble(&self) -> String {
        let mut trouble = self.trouble.subscribe();
        let found = trouble.wait_for(|trouble| trouble.cause().is_some()).await;
        found.ok().and_then(|trouble| trouble.cause().cloned()).unwrap_or_default()
    }

    /// Notes how an attempt has gone, and logs when trouble begins or ends.
    pub fn note(&self, kind: fn(&mut Trouble) -> &mut Option<String>, error: Option<&io::Error>) {
        self.trouble.send_if_modified(|trouble| {
            let was_well = trouble.cause().is_none();
            *kind(trouble) = error.map(ToString::to_string);
            match (was_well, trouble.cause()) {
                (true, Some(cause)) => tracing::error!("{cause}; durable runs wait for it"),
                (false, None) => tracing::info!("the database is back"),
                _ => return false,
            }
            true
        });
    }
}
