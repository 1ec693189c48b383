//! A term's hold on one run, through which that run's changes are committed.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use levada_journal::{Change, Slot};
use levada_proto::{Blob, RunId};
use levada_system::blocking;
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;
use tokio::time::sleep;

use super::database::{Commit, Condition, Content, Database, SlotChange};
use super::session::Session;
use super::term::{RETRY_DELAY, Term, lost};

pub(crate) struct Hold {
    pub term: Arc<Term>,
    /// The condition of the next commit.
    condition: Mutex<Condition>,
}

impl Hold {
    pub fn new(term: Arc<Term>, condition: Condition) -> Self {
        Self { term, condition: condition.into() }
    }

    /// Commits as the journal does, however long the database is away. It fails with
    /// `AlreadyExists` if the condition does not hold, and with `ConnectionAborted` if the term is
    /// lost.
    pub async fn commit(
        &self,
        session: &Session<impl Database>,
        run: RunId,
        changes: &[Change],
    ) -> io::Result<()> {
        let (mut head, mut ready) = (None, Vec::with_capacity(changes.len()));
        for change in changes {
            consume_budget().await;
            ready.push(match change.clone() {
                Change::Put(Slot::Head, pieces) => {
                    head = Some(serde_json::from_slice(&joined(pieces).await?)?);
                    continue;
                }
                Change::Put(slot, pieces) => {
                    SlotChange::Put(slot, self.content(session, pieces).await?)
                }
                Change::Move { from, to } => SlotChange::Move { from, to },
                Change::Clear(slot) => SlotChange::Clear(slot),
                Change::ClearFrom(slot) => SlotChange::ClearFrom(slot),
            });
        }
        let (condition, has_head) = (*self.condition.lock(), head.is_some());
        if !self.term.commit(vec![Commit { run, condition, head, changes: ready }]).await? {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "another request came first"));
        }
        if has_head {
            *self.condition.lock() = Condition::Held;
        }
        Ok(())
    }

    /// Joins a slot's pieces, or uploads them if they are large.
    async fn content<D: Database>(
        &self,
        session: &Session<D>,
        pieces: Vec<Blob>,
    ) -> io::Result<Content> {
        let length: usize = pieces.iter().map(Blob::len).sum();
        if length <= D::CHUNK_BYTES {
            return joined(pieces).await.map(|bytes| Content::Inline(bytes.into()));
        }
        let _permit = session.uploads.acquire().await;
        let (value, mut chunk, mut number) = (self.term.next_value(), Vec::new(), 0);
        for piece in pieces {
            consume_budget().await;
            let mut bytes = contents(piece).await?;
            while !bytes.is_empty() {
                let room = D::CHUNK_BYTES - chunk.len();
                chunk.extend_from_slice(&bytes.split_to(room.min(bytes.len())));
                if chunk.len() == D::CHUNK_BYTES {
                    self.upload(&session.database, value, number, &chunk).await?;
                    number += 1;
                    chunk.clear();
                }
            }
        }
        if !chunk.is_empty() {
            self.upload(&session.database, value, number, &chunk).await?;
        }
        Ok(Content::Uploaded { value, length: length as u64 })
    }

    async fn upload(
        &self,
        database: &impl Database,
        value: i64,
        number: u32,
        chunk: &[u8],
    ) -> io::Result<()> {
        while database.upload(self.term.id, value, number, chunk).await.is_err() {
            if self.term.is_lost() {
                return Err(lost());
            }
            sleep(RETRY_DELAY).await;
        }
        Ok(())
    }
}

async fn joined(pieces: Vec<Blob>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(pieces.iter().map(Blob::len).sum());
    for piece in pieces {
        bytes.extend_from_slice(&contents(piece).await?);
    }
    Ok(bytes)
}

async fn contents(piece: Blob) -> io::Result<Bytes> {
    match piece {
        Blob::Heap(bytes) => Ok(bytes),
        stored => blocking(move || stored.contents()).await.map_err(io::Error::other),
    }
}
