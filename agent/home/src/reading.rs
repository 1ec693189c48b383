//! Looking runs up, and reading their ends.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use levada_journal::Slot;
use levada_proto::limits::LARGE_BYTES;
use levada_proto::{RunId, aside_if_large};

use crate::history::{Run, State};
use crate::{End, Home, Host, Micros, Status, payload};

const RECENT_ENDS: usize = 4;
const RECENT_LIFE: Micros = 5_000_000;

/// Large ends that were read lately, since a client asks for their blobs one by one.
#[derive(Default)]
pub(crate) struct Recent(VecDeque<((RunId, u32), Arc<End>, Micros)>);

impl Recent {
    pub fn expire(&mut self, now: Micros) {
        self.0.retain(|(_, _, used_at)| now.abs_diff(*used_at) < RECENT_LIFE);
    }
}

#[derive(Default)]
pub struct Filter {
    pub workflow: Option<String>,
    pub status: Option<Status>,
    pub key: Option<String>,
    pub parent: Option<RunId>,
    /// Only runs that come before this, by creation and then id.
    pub before: Option<(Micros, RunId)>,
}

impl<H: Host> Home<H> {
    pub fn find(&self, id: RunId) -> Option<Run> {
        self.history.lock().get(id).filter(|_| id.home == self.options.node).cloned()
    }

    /// Newest first.
    pub fn list(
        &self,
        Filter { workflow, status, key, parent, before }: &Filter,
        limit: usize,
    ) -> Vec<Run> {
        let is_wanted = |run: &&Run| {
            run.id.home == self.options.node
                && before.is_none_or(|before| (run.head.created_at, run.id) < before)
                && workflow.as_deref().is_none_or(|workflow| *workflow == *run.head.workflow)
                && status.is_none_or(|status| status == run.status())
                && parent.is_none_or(|id| run.head.parent.as_ref().is_some_and(|own| own.run == id))
                && key
                    .as_deref()
                    .is_none_or(|key| run.head.key.as_ref().is_some_and(|own| *own.text == *key))
        };
        self.history.lock().newest_first().filter(is_wanted).take(limit).cloned().collect()
    }

    /// None while it is under way, as it is again if it has been redriven since it was looked up.
    /// `NotFound` if it has been forgotten since.
    pub async fn end_of(&self, run: &Run) -> io::Result<Option<Arc<End>>> {
        let journal = match (&run.state, &self.journal) {
            (State::Live(live), _) => return Ok(live.end.get().and_then(|end| end.clone().ok())),
            (State::InMemory(end), _) => return Ok(Some(end.clone())),
            (State::OnDisk, journal) => journal.as_ref().ok_or(io::ErrorKind::NotFound)?,
        };
        let (key, now) = ((run.id, run.head.round), self.host.clock());
        let _turn = self.load_turns.acquire().await;
        if let Some((_, end, used_at)) =
            self.recent.lock().0.iter_mut().find(|recent| recent.0 == key)
        {
            *used_at = now;
            return Ok(Some(end.clone()));
        }
        let Some(bytes) = journal.read(run.id, Slot::End).await.map_err(io::Error::other)? else {
            return match self.find(run.id) {
                None => Err(io::ErrorKind::NotFound.into()),
                Some(now) if now.head.round != run.head.round => Ok(None),
                Some(_) => Err(io::Error::other("the journal has lost its result")),
            };
        };
        let length = bytes.len() as u64;
        let end = Arc::new(aside_if_large(length, move || payload::read_end(bytes)).await?);
        if length > LARGE_BYTES {
            let recent = &mut self.recent.lock().0;
            recent.truncate(RECENT_ENDS - 1);
            recent.push_front((key, end.clone(), now));
        }
        Ok(Some(end))
    }
}
