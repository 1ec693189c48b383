//! The home's state, and the questions that are answered from memory at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use levada_journal::Journal;
use levada_proto::control::KeptRuns;
use levada_proto::{NodeId, RunId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::disk_health::Disk;
use crate::history::{Counts, History};
use crate::host::Host;
use crate::queue_state::{Coordinated, Members};
use crate::recent::Recent;
use crate::refusal::Refusal;
use crate::retention::Retention;
use crate::run::Live;
use crate::shared::{MOVING_IN, Session};
use crate::slots::{Slots, Source};

pub struct Options {
    pub node: NodeId,
    pub boot: u64,
    /// The most runs that may be under way at once, not counting those that wait.
    pub max_runs: usize,
    /// The size limit of an output or a recorded value, since these pass through memory whole.
    pub max_value_bytes: u64,
    /// The most idempotency keys, each of which is kept for the whole of `retention.age`.
    pub max_keys: usize,
    pub retention: Retention,
    /// How long other nodes may still hold leases from before this start. No run is recovered
    /// sooner.
    pub former_leases: Duration,
    /// How long runs may go on working, before they are interrupted to be moved into a database.
    pub move_patience: Duration,
}

/// The runs that this node has accepted, with their history and journal.
pub struct Home<H: Host> {
    pub(crate) host: H,
    /// The journal. Without one, every run's durability is `none`.
    pub(crate) journal: Option<Journal<H::Files>>,
    /// Set once the home knows of a database, which then takes the journal's place.
    pub(crate) session: OnceLock<Session<H::Database>>,
    pub(crate) options: Options,
    pub(crate) history: Mutex<History>,
    pub(crate) recent: Mutex<Recent>,
    pub(crate) load_permits: Semaphore,
    pub(crate) disk: Disk,
    /// Held while bundles are opened.
    pub(crate) opening: tokio::sync::Mutex<()>,
    /// This home's runs in `concurrency` queues, by workflow.
    pub(crate) queues: Mutex<BTreeMap<Arc<str>, Members>>,
    pub(crate) coordinated: Coordinated,
    pub(crate) recovers_from: Instant,
    /// How many runs may have finished calls whose records are yet to be written.
    pub(crate) runs_behind: AtomicUsize,
}

impl<H: Host> Home<H> {
    pub fn under_way(&self) -> usize {
        self.history.lock().counts().under_way
    }

    /// True if stopping the agent now would cut a run off in the middle of its work, lose it, or
    /// keep it from another home for the length of a lease.
    pub fn is_busy(&self) -> bool {
        let history = self.history.lock();
        let Counts { under_way, waiting } = history.counts();
        let hands_over = self.shared().is_some_and(|session| {
            session.open_term().is_ok()
                && (under_way > 0 || session.is_releasing.load(Ordering::Relaxed))
        });
        under_way > waiting
            || hands_over
            || history.by_version().has_volatile()
            || self.runs_behind.load(Ordering::Relaxed) > 0
    }

    pub fn is_under_way(&self, id: RunId) -> bool {
        self.history.lock().get(id).is_some_and(|run| run.head.ended.is_none())
    }

    /// Returns the versions that a recovery or a redrive may load.
    pub fn needed_versions(&self) -> BTreeSet<Arc<str>> {
        self.history.lock().by_version().durable_versions()
    }

    /// Takes the sizes of the versions that are kept for runs alone. They count toward the history.
    pub fn count_code(&self, sizes: BTreeMap<Arc<str>, u64>) {
        self.history.lock().count_code(sizes);
    }

    /// Returns the versions of all runs that are unfinished or can be redriven.
    pub fn kept_versions(&self) -> BTreeSet<Arc<str>> {
        self.history.lock().by_version().versions()
    }

    /// Counts the unfinished and the redrivable runs of the wanted versions, without going through
    /// them.
    pub fn kept_runs(&self, is_wanted_version: impl Fn(&str) -> bool) -> KeptRuns {
        self.history.lock().by_version().count(is_wanted_version)
    }

    /// Returns the database, if that is where durable runs are.
    pub fn database(&self) -> Option<&H::Database> {
        self.shared().map(|session| &session.database)
    }

    /// True once the database has all that the journal had.
    pub fn has_moved_in(&self) -> bool {
        self.shared().is_some_and(|session| session.has_moved_in.load(Ordering::Relaxed))
    }

    /// Returns why new durable runs cannot go into the database, if they should and cannot.
    pub fn database_trouble(&self) -> Option<String> {
        let session = self.session.get()?;
        session.is_journal_closed.load(Ordering::Relaxed).then(|| session.open_term().err())?
    }

    pub(crate) fn shared(&self) -> Option<&Session<H::Database>> {
        self.session.get().filter(|session| session.is_in_use.load(Ordering::Relaxed))
    }

    /// Returns a check that fails if the journal has been on its way into the database at any time
    /// from now on. What was read meanwhile may be incomplete.
    pub(crate) fn watch_for_move(&self) -> impl Fn() -> Result<(), Refusal> {
        let has_moved_in = || Some(self.shared()?.has_moved_in.load(Ordering::Relaxed));
        let before = has_moved_in();
        move || match before != Some(false) && before == has_moved_in() {
            true => Ok(()),
            false => Err(Refusal::Unavailable(MOVING_IN.into())),
        }
    }

    /// Returns the slots of a durable run. `live` is its state, if it is under way here.
    pub(crate) fn slots<'a>(&'a self, run: RunId, live: Option<&'a Live>) -> Slots<'a, H> {
        let source = match self.database() {
            Some(database) => Source::Database(database, live.map(|live| &live.departure)),
            None => Source::Journal(self.journal.as_ref().expect("the run is durable")),
        };
        Slots { run, source }
    }
}
