//! A run at its home, the agent that accepted it: from its acceptance, through recoveries, to the
//! day that it is forgotten.
//!
//! Each run under way has a task, its `life`, which drives the engine and writes the journal.
//! `history` knows every run that is kept, and `shelf` which to forget first. A run's signals queue in
//! its `mailbox`. `replay` says which records a recovery or a `redrive` keeps, and `disk` makes room for
//! them. All that touches the machine is behind [`Host`], so that the simulation runs this very code.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod bundles;
mod disk;
mod history;
mod keys;
mod life;
mod mailbox;
pub mod payload;
mod reading;
mod record;
mod redrive;
mod replay;
mod shelf;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use history::Run;
use history::{Counts, History};
use levada_engine::{Event, Notice, Start};
use levada_journal::{Files, Journal, Opened};
use levada_proto::{Blob, Durability, NodeId, RunId, Span, Value};
use levada_workflow::Workflow;
use life::{Beginning, Life};
pub use mailbox::Signal;
use parking_lot::Mutex;
pub use reading::Filter;
pub use record::{End, Ended, Head, Key, Micros, Parent, Status};
pub use redrive::{Preview, Redrive};
pub use replay::StepCounts;
pub use shelf::Retention;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;

/// Values pass through memory on their way from the journal to the store.
const LOADS_AT_ONCE: usize = 4;

/// Runs that wait cost only memory, so with them there may be this many times `max_runs`.
const WAITING_FACTOR: usize = 10;

pub type Notices = mpsc::UnboundedSender<Notice>;

/// The rest of the agent.
pub trait Host: Send + Sync + 'static {
    type Files: Files;
    /// A version of a workflow, which can run here for as long as this is held.
    type Version: Send + Sync;

    fn workflow(version: &Self::Version) -> &Workflow;

    fn clock(&self) -> Micros;

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static);

    /// An error says why it will never load.
    fn load(&self, version: &str) -> impl Future<Output = Result<Self::Version, String>> + Send;

    /// What a new run of this workflow would run. An error says why there is nothing.
    fn active(
        &self,
        workflow: &str,
    ) -> impl Future<Output = Result<Target<Self::Version>, String>> + Send;

    /// Puts bytes from the journal in the store.
    fn stow(&self, version: &Self::Version, bytes: Bytes) -> impl Future<Output = Blob> + Send;

    /// Begins an epoch on a plan of that version.
    fn start(&self, version: &Self::Version, start: Start, notices: Notices);

    fn tell(&self, event: Event);

    /// For the metrics: with no status as a run begins, and with one as it ends.
    fn count(&self, version: &Self::Version, end: Option<(Status, Duration)>);

    /// Hears of the end of a run that is traced.
    fn trace(&self, _id: RunId, _head: &Head, _end: &End) {}
}

pub struct Options {
    pub node: NodeId,
    pub boot: u64,
    /// Under way at once, and not waiting.
    pub max_runs: usize,
    /// Of an output or a recorded value, which pass through memory whole.
    pub max_value_bytes: u64,
    /// Idempotency keys, each of which is kept for the whole of `retention.age`.
    pub max_keys: usize,
    pub retention: Retention,
    /// How long other nodes may still hold leases from before this start. No run is recovered sooner.
    pub former_leases: Duration,
}

pub struct Home<H: Host> {
    host: H,
    /// Without one, every run's durability is `none`.
    journal: Option<Journal<H::Files>>,
    options: Options,
    history: Mutex<History>,
    recent: Mutex<reading::Recent>,
    load_turns: Semaphore,
    disk: disk::Disk,
    /// Held while bundles are opened.
    opening: tokio::sync::Mutex<()>,
    recovers_from: Instant,
}

/// A version, and what its home must know of it.
pub struct Target<V> {
    pub workflow: Arc<str>,
    pub version_id: Arc<str>,
    pub version: V,
    pub durability: Durability,
    pub timeout: Option<Duration>,
    pub has_handlers: bool,
}

pub struct Request<H: Host> {
    pub target: Target<H::Version>,
    pub key: Option<Key>,
    pub parent: Option<Parent>,
    pub scheduled_at: Option<u64>,
    /// The span above its own, if it is traced.
    pub trace: Option<Span>,
    pub input: Value,
    /// Nothing will be acknowledged before the run's end, so a short one need be written only then.
    pub is_awaited: bool,
    /// Dropped with the input.
    pub charge: Box<dyn Send + Sync>,
}

impl<H: Host> Request<H> {
    /// Of a run that no client waits for.
    pub fn new(target: Target<H::Version>, input: Value) -> Self {
        Self {
            target,
            key: None,
            parent: None,
            scheduled_at: None,
            trace: None,
            input,
            is_awaited: false,
            charge: Box::new(()),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("too many runs are under way")]
    Full,
    #[error("the run cannot be recorded: {0}")]
    Disk(String),
    #[error("run {0} has begun, but cannot be recorded, so a crash would lose it: {1}")]
    Unsecured(RunId, String),
    #[error(
        "this node holds {0} idempotency keys, the most for its memory; a shorter --history-age makes room"
    )]
    TooManyKeys(usize),
    #[error("run {} began with this Idempotency-Key and {}; its result is no longer kept", .0, .1.as_verb())]
    KeyOnly(RunId, Status),
    #[error("run {0} began with this Idempotency-Key and another input")]
    KeyReused(RunId),
    #[error("run {0} began with this Idempotency-Key, on another node")]
    KeyElsewhere(RunId),
    #[error("no such run is kept")]
    Unknown,
    #[error("only a run that failed or was cancelled can be redriven")]
    NotFailed,
    #[error("its durability is `none`, so its input was not kept")]
    NotDurable,
    #[error("the workflow has no step `{0}`")]
    UnknownStep(String),
    #[error("{0}")]
    NoVersion(String),
    #[error("its version is still being loaded; try again")]
    Loading,
    #[error("{0}")]
    Unreadable(String),
    #[error("the run has ended, and takes no more signals")]
    Ended,
    #[error("a signal was sent with this Idempotency-Key and another payload")]
    SignalKeyReused,
    #[error("{}", mailbox::limits())]
    MailboxFull,
    #[error("it is a child of run {0}, which is still under way")]
    ParentUnderWay(RunId),
}

impl<H: Host> Home<H> {
    /// Runs that had not ended go on.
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
        let (history, load_turns) = (history.into(), Semaphore::new(LOADS_AT_ONCE));
        let home = Arc::new(Self {
            host,
            journal,
            disk: disk::Disk::default(),
            opening: Default::default(),
            recovers_from: Instant::now() + options.former_leases,
            options,
            history,
            recent: Mutex::default(),
            load_turns,
        });
        for run in unended {
            // Its parent was not durable, or not yet. One that is redriven has none waiting for it.
            let parent = run.head.parent.as_ref().filter(|_| run.head.round == 0);
            if parent.is_some_and(|parent| !home.is_under_way(parent.run)) {
                run.cancel(false);
            }
            Life::begin(&home, run, Beginning::Recovered);
        }
        home.host.spawn(home.clone().keep_house());
        Ok(home)
    }

    /// Whether a new run would be taken now.
    pub fn has_room(&self, workflow: &str, durability: Durability) -> Result<(), Refusal> {
        self.check_room(&self.history.lock(), workflow, durability)
    }

    /// A new run, or the one that began with the request's key. Neither may be acknowledged before
    /// [`Run::secure`].
    pub fn accept(self: &Arc<Self>, request: Request<H>) -> Result<Run, Refusal> {
        let Request { target, key, parent, scheduled_at, trace, input, is_awaited, charge } =
            request;
        let Target { workflow, version_id, version, durability, timeout, has_handlers } = target;
        let mut history = self.history.lock();
        if let Some(first) = key.as_ref().and_then(|key| self.first_with(&history, &workflow, key))
        {
            return first;
        }
        self.check_room(&history, &workflow, durability)?;
        if key.is_some() && history.key_count() >= self.options.max_keys {
            return Err(Refusal::TooManyKeys(self.options.max_keys));
        }
        let durability = if self.journal.is_some() { durability } else { Durability::None };
        // With a key or step records, a repeat after a crash must find the same run.
        let writes_late = is_awaited && key.is_none() && durability == Durability::Run;
        let (serial, now) = history.next_serial(self.host.clock());
        let id = RunId { home: self.options.node, boot: self.options.boot, serial };
        let key = key.map(Arc::new);
        let head = Head {
            workflow,
            version: version_id,
            durability,
            timeout,
            has_handlers,
            key,
            parent: parent.map(Arc::new),
            scheduled_at,
            trace,
            created_at: now,
            driven_at: now,
            round: 0,
            id_round: Some(0),
            ran_before: 0,
            takes_latest: false,
            is_key_only: false,
            ended: None,
        };
        let run = history.begin(id, head);
        drop(history);
        Life::begin(self, run.clone(), Beginning::New { version, input, writes_late, charge });
        Ok(run)
    }

    pub fn under_way(&self) -> usize {
        self.history.lock().counts().under_way
    }

    /// Whether an agent that is stopping should go on for the sake of a run.
    pub fn is_busy(&self) -> bool {
        self.history.lock().newest_first().any(Run::is_busy)
    }

    fn is_full_of_waiting(&self, workflow: &str) -> bool {
        let (history, most) =
            (self.history.lock(), self.options.max_runs.saturating_mul(WAITING_FACTOR));
        history.counts().waiting >= most || history.counts_of(workflow).waiting >= most - most / 10
    }

    pub fn is_under_way(&self, id: RunId) -> bool {
        self.history.lock().get(id).is_some_and(|run| run.head.ended.is_none())
    }

    /// Those that a recovery or a redrive may ask for.
    pub fn needed_versions(&self) -> BTreeSet<Arc<str>> {
        let history = self.history.lock();
        let may_run = |run: &&Run| {
            run.head.durability != Durability::None
                && run.head.ended.is_none_or(|ended| ended.status != Status::Succeeded)
        };
        history.newest_first().filter(may_run).map(|run| run.head.version.clone()).collect()
    }

    fn check_room(
        &self,
        history: &History,
        workflow: &str,
        durability: Durability,
    ) -> Result<(), Refusal> {
        let most = self.options.max_runs;
        let fills = |Counts { under_way, waiting }, most: usize| {
            under_way - waiting >= most || under_way >= most.saturating_mul(WAITING_FACTOR)
        };
        // A tenth is kept for the other workflows.
        if fills(history.counts(), most) || fills(history.counts_of(workflow), most - most / 10) {
            return Err(Refusal::Full);
        }
        let refusal = self.journal_for(durability).and_then(|_| self.disk.refusal(workflow));
        refusal.map_or(Ok(()), |why| Err(Refusal::Disk(why)))
    }

    fn journal_for(&self, durability: Durability) -> Option<&Journal<H::Files>> {
        self.journal.as_ref().filter(|_| durability != Durability::None)
    }
}
