//! What a home asks of the database. `agent/postgres` implements it, and the simulation models it.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use levada_journal::Slot;
use levada_proto::{NodeId, RunId, TermId};
use levada_workflow::Queue;

use crate::filter::Filter;
use crate::queues::Turns;
use crate::record::Head;

/// How long a term outlasts its last renewal.
pub const TERM_LEASE: Duration = Duration::from_secs(5);

/// The outcome of a request. After an error it may have taken effect, or may yet; each is safe to
/// repeat.
pub trait Answer<T>: Future<Output = io::Result<T>> + Send {}
impl<T, F: Future<Output = io::Result<T>> + Send> Answer<T> for F {}

pub trait Database: Send + Sync + 'static {
    /// The most bytes of a slot that go in a batch. More are uploaded first, in chunks of this size.
    const CHUNK_BYTES: usize;

    fn begin_term(&self, term: TermId, node: NodeId) -> impl Answer<()>;

    /// Extends a term's lease by [`TERM_LEASE`] from now, unless the term has ended.
    fn renew(&self, term: TermId, renewal: Renewal) -> impl Answer<Standing>;

    /// Applies the commits in order and at once. Returns the positions of those that it refuses.
    fn commit(&self, fence: Fence, commits: &[Commit]) -> impl Answer<Result<Vec<usize>, Loss>>;

    /// Gives the term more runs, and returns them.
    fn claim(&self, fence: Fence, claim: Claim) -> impl Answer<Result<Vec<(RunId, Head)>, Loss>>;

    /// Stores one chunk of a large value, which a later commit of the term will name.
    fn upload(&self, term: TermId, value: i64, number: u32, chunk: &[u8]) -> impl Answer<()>;

    fn read(&self, run: RunId, slot: &Slot) -> impl Answer<Option<Bytes>>;

    /// Lists a run's first `limit` slots from `first` on.
    fn slots(&self, run: RunId, first: &Slot, limit: usize) -> impl Answer<Vec<Slot>>;

    fn find(&self, lookup: Lookup<'_>) -> impl Answer<Option<Found>>;

    /// Lists up to `limit` runs that pass the filter, newest first.
    fn list(&self, filter: &Filter, limit: usize) -> impl Answer<Vec<Found>>;

    /// Says for each queue whose turn it is. A run's entry joins with the commit that accepts or
    /// redrives the run, and leaves with that of its end.
    fn turns(&self, queues: &[Queue]) -> impl Answer<Vec<Turns>>;

    /// Returns true if a [`Claim::Journal`] of that node has been applied.
    fn has_moved_in(&self, node: NodeId) -> impl Answer<bool>;

    /// Records for the operator that the database has lost commits.
    fn report_rewind(&self) -> impl Answer<()>;
}

/// Names a batch. The database takes only the next of a term that has not ended. It answers a
/// repeat of the last one as it did the first time.
#[derive(Clone, Copy, Debug)]
pub struct Fence {
    pub term: TermId,
    /// The batch's number, from 1.
    pub batch: u64,
}

/// Why a term can write no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Its lease ran out, and another home has ended it.
    Replaced,
    /// The database lacks a batch that it had acknowledged.
    Rewound,
}

#[derive(Clone, Copy)]
pub struct Renewal {
    /// True if this home takes its share of the runs that have none.
    pub takes_over: bool,
    /// True to end the other terms whose leases have run out.
    pub ends_others: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Standing {
    /// True if the lease was renewed.
    pub is_live: bool,
    /// The term's last batch, or None if the database does not know the term.
    pub last_batch: Option<u64>,
    /// True if some unfinished runs have no home.
    pub has_orphans: bool,
}

#[derive(Clone)]
pub struct Commit {
    pub run: RunId,
    pub condition: Condition,
    /// The run's new head. With one that has not ended, the term holds the run from then on.
    pub head: Option<Head>,
    pub changes: Vec<SlotChange>,
}

/// What must be true of a run, or else its commit is refused. So is one whose head would join a
/// full queue under `skip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Neither its id nor its key is taken, or else the term holds it.
    New,
    /// The term holds it.
    Held,
    /// It has ended, after this many redrives.
    Ended(u32),
    /// The term holds it, and gives it up with this commit.
    Release,
    /// It comes from this node's journal, and is not here whole yet. Each such commit has its head.
    Import { is_whole: bool },
}

impl Condition {
    /// Returns true for the commit that accepts or redrives a run.
    pub fn begins_run(self) -> bool {
        matches!(self, Self::New | Self::Ended(_))
    }
}

/// Returns the place in its queue of a run that comes from a journal. It is below zero, and runs
/// that have started come first.
pub fn imported_place(head: &Head) -> i64 {
    let first = if head.started_at().is_some() { i64::MIN } else { i64::MIN / 2 };
    first.saturating_add_unsigned(head.driven_at)
}

/// A journal's `Change` to a slot other than the head, with its bytes ready.
#[derive(Clone)]
pub enum SlotChange {
    Put(Slot, Content),
    Move { from: Slot, to: Slot },
    Clear(Slot),
    ClearFrom(Slot),
}

#[derive(Clone)]
pub enum Content {
    Inline(Bytes),
    Uploaded { value: i64, length: u64 },
}

/// Which runs a term asks for. A run comes with all its unfinished descendants.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    /// Up to that many runs without a home, of this home's share.
    Share(u32),
    /// Up to that many runs without a home, of any share.
    Any(u32),
    /// The unfinished runs that were imported from this node's journal, which is then moved in.
    Journal,
}

#[derive(Clone, Copy)]
pub enum Lookup<'a> {
    Id(RunId),
    Key {
        workflow: &'a str,
        key: &'a str,
    },
    /// The latest child of that name.
    Child {
        parent: RunId,
        name: &'a str,
    },
}

pub struct Found {
    pub id: RunId,
    pub head: Head,
    /// The node that holds the run, if one does.
    pub home: Option<NodeId>,
}

impl Commit {
    /// Returns about how much of a batch the commit takes.
    pub(super) fn bytes(&self) -> usize {
        const OVERHEAD: usize = 256;
        let inline = self.changes.iter().map(|change| match change {
            SlotChange::Put(_, Content::Inline(bytes)) => bytes.len() + OVERHEAD,
            _ => OVERHEAD,
        });
        OVERHEAD + inline.sum::<usize>()
    }
}
