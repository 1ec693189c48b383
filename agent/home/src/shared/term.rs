//! One term's writes. One batch is under way at a time, and all that waits goes in the next.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_proto::{RunId, TermId};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::database::{Claim, Commit, Database, Fence, Loss};
use crate::record::Head;

/// The pause before the database is asked again.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(200);
/// A batch ends with the commit that takes it past this.
const BATCH_BYTES: usize = 2 << 20;

pub(crate) struct Term {
    pub id: TermId,
    /// It is unbounded, since each sender waits for its answer.
    requests: mpsc::UnboundedSender<Request>,
    /// The last batch that the database has acknowledged.
    applied: AtomicU64,
    values: AtomicU64,
    /// The time before which no other home can have taken the term's runs.
    pub leased_until: Mutex<Instant>,
}

/// The requests of a term. Dropping it ends the term here, and fails them all.
pub(crate) struct Queue(mpsc::UnboundedReceiver<Request>);

enum Request {
    /// Commits that go in one batch. The answer is true if none was refused.
    Commit(Vec<Commit>, oneshot::Sender<bool>),
    Claim(Claim, oneshot::Sender<Vec<(RunId, Head)>>),
}

pub(super) fn lost() -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, "this node has been replaced as the run's home")
}

impl Term {
    pub fn new(id: TermId) -> (Self, Queue) {
        let (requests, queue) = mpsc::unbounded_channel();
        (
            Self {
                id,
                requests,
                applied: 0.into(),
                values: 0.into(),
                leased_until: Instant::now().into(),
            },
            Queue(queue),
        )
    }

    pub fn is_lost(&self) -> bool {
        self.requests.is_closed()
    }

    pub fn applied(&self) -> u64 {
        self.applied.load(Relaxed)
    }

    /// Returns an id for a large value. Terms' ids are random, so their ranges do not meet.
    pub(super) fn next_value(&self) -> i64 {
        self.id.0.wrapping_add_unsigned(self.values.fetch_add(1, Relaxed))
    }

    /// Commits, however long the database is away. Returns false if any commit was refused. An
    /// error means that the term is lost, and leaves the outcome unknown.
    pub async fn commit(&self, commits: Vec<Commit>) -> io::Result<bool> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(Request::Commit(commits, reply));
        answer.await.map_err(|_| lost())
    }

    pub async fn claim(&self, claim: Claim) -> io::Result<Vec<(RunId, Head)>> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(Request::Claim(claim, reply));
        answer.await.map_err(|_| lost())
    }

    /// Writes batches until the database takes no more. `report` hears of each attempt's error, and
    /// of the success after it.
    pub async fn write_all(
        &self,
        Queue(mut queue): Queue,
        database: &impl Database,
        report: impl Fn(Option<&io::Error>),
    ) -> Loss {
        let mut next = None;
        loop {
            let first = match next.take() {
                Some(request) => request,
                None => queue.recv().await.expect("the term has a sender"),
            };
            let fence = Fence { term: self.id, batch: self.applied() + 1 };
            let written = match first {
                Request::Claim(claim, reply) => {
                    let claimed = until_answered(|| database.claim(fence, claim), &report).await;
                    claimed.map(|runs| _ = reply.send(runs))
                }
                Request::Commit(commits, reply) => {
                    let mut batch = Batch::default();
                    batch.add(commits, reply);
                    while batch.bytes < BATCH_BYTES && next.is_none() {
                        match queue.try_recv() {
                            Ok(Request::Commit(commits, reply)) => batch.add(commits, reply),
                            Ok(claim) => next = Some(claim),
                            Err(_) => break,
                        }
                    }
                    let commit = || database.commit(fence, &batch.commits);
                    until_answered(commit, &report).await.map(|refused| batch.answer(&refused))
                }
            };
            match written {
                Ok(()) => self.applied.store(fence.batch, Relaxed),
                Err(loss) => return loss,
            }
        }
    }
}

#[derive(Default)]
struct Batch {
    commits: Vec<Commit>,
    bytes: usize,
    /// The replies, each with the position after the last of its commits.
    replies: Vec<(usize, oneshot::Sender<bool>)>,
}

impl Batch {
    fn add(&mut self, commits: Vec<Commit>, reply: oneshot::Sender<bool>) {
        self.bytes += commits.iter().map(Commit::bytes).sum::<usize>();
        self.commits.extend(commits);
        self.replies.push((self.commits.len(), reply));
    }

    /// `refused` is in ascending order.
    fn answer(self, mut refused: &[usize]) {
        for (end, reply) in self.replies {
            let own = refused.partition_point(|position| *position < end);
            refused = &refused[own..];
            _ = reply.send(own == 0);
        }
    }
}

/// Sends the very same batch until the database says what became of it.
async fn until_answered<T, F: Future<Output = io::Result<T>>>(
    send: impl Fn() -> F,
    report: impl Fn(Option<&io::Error>),
) -> T {
    let mut has_failed = false;
    loop {
        match send().await {
            Ok(answer) => {
                has_failed.then(|| report(None));
                return answer;
            }
            // A connection that had broken unnoticed is no trouble yet.
            Err(_) if !has_failed => has_failed = true,
            Err(error) => {
                report(Some(&error));
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
