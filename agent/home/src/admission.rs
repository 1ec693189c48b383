//! Accepts new runs, within the limits on how many may be under way.

use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use levada_proto::{Durability, RunId};
use levada_workflow::Queue;

use crate::history::{Counts, History};
use crate::home::Home;
use crate::host::{Host, Target};
use crate::lifecycle::{Beginning, RunTask};
use crate::record::{Head, Parent, QueueEntry};
use crate::refusal::Refusal;
use crate::request::Request;
use crate::run::Run;
use crate::shared::database::Condition;
use crate::shared::{Hold, Term};

/// The limit on all runs under way, as a multiple of `max_runs`. It is higher because waiting runs
/// cost only memory.
const WAITING_FACTOR: usize = 10;

impl<H: Host> Home<H> {
    /// Checks whether a new run would be accepted now.
    pub fn has_room(&self, workflow: &str, durability: Durability) -> Result<(), Refusal> {
        self.check_room(&self.history.lock(), workflow, durability).map(drop)
    }

    /// Starts a new run, or returns the one that began with the request's key. Neither may be
    /// acknowledged before [`Run::wait_until_durable`]. With a database, that is also when a key is
    /// found to be taken; [`Home::accept_once`] deals with that.
    pub fn accept(self: &Arc<Self>, request: Request<H>) -> Result<Run, Refusal> {
        let Request { target, key, parent, scheduled_at, trace, input, queue, is_awaited, charge } =
            request;
        let Target { workflow, version_id, version, durability, timeout, has_handlers } = target;
        let nonce = self.host.random().max(1);
        let mut history = self.history.lock();
        let own_key = key.as_ref().filter(|_| self.shared().is_none());
        if let Some(first) = own_key.and_then(|key| self.first_with(&history, &workflow, key)) {
            return first;
        }
        let entry = self.queue_entry(&history, parent.as_ref(), queue)?;
        let durability = match durability {
            _ if self.journal.is_none() => Durability::None,
            // A queue must outlive a crash.
            Durability::None if entry.is_some() => Durability::Run,
            // Only a run that is in the database can keep its key from all other nodes.
            Durability::None if key.is_some() && self.shared().is_some() => Durability::Run,
            stated => stated,
        };
        check_parent_stays(&history, parent.as_ref())?;
        let term = self.check_room(&history, &workflow, durability)?;
        if own_key.is_some() && history.key_count() >= self.options.max_keys {
            return Err(Refusal::TooManyKeys(self.options.max_keys));
        }
        // With a key, a queue or step records, a crash must not lose the run.
        let writes_late =
            is_awaited && key.is_none() && entry.is_none() && durability == Durability::Run;
        let (serial, now) = history.next_serial(self.host.clock());
        let id = RunId { home: self.options.node, boot: self.options.boot, serial, nonce };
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
            entry,
            created_at: now,
            driven_at: now,
            redrives: 0,
            id_redrives: Some(0),
            ran_before: 0,
            takes_latest: false,
            is_key_only: false,
            ended: None,
        };
        let run = history.begin(id, head, term.map(|term| Hold::new(term, Condition::New)));
        drop(history);
        RunTask::begin(self, run.clone(), Beginning::New { version, input, writes_late, charge });
        Ok(run)
    }

    /// Makes a run's entry in its queue. A descendant of a run in the same queue gets none, as it
    /// would wait for a run that waits for it.
    pub(crate) fn queue_entry(
        &self,
        history: &History,
        parent: Option<&Parent>,
        queue: Option<Queue>,
    ) -> Result<Option<Arc<QueueEntry>>, Refusal> {
        let Some(queue) = queue else { return Ok(None) };
        let head_of = |parent: Option<&Parent>| {
            history.get(parent?.run).map(|run| &run.head).filter(|head| head.ended.is_none())
        };
        let ancestors = successors(head_of(parent), |head| head_of(head.parent.as_deref()));
        let is_nested =
            ancestors.filter_map(|head| head.entry.as_ref()).any(|it| it.queue.name == queue.name);
        if is_nested {
            return Ok(None);
        }
        // A journal's runs go ahead of the database's, even those that it has yet to accept.
        if self.shared().is_some() && self.host.awaits_journals() {
            let why = "a run cannot queue until every node has moved its runs into the database";
            return Err(Refusal::Unavailable(why.into()));
        }
        // It must fit in a signed column.
        let id = self.host.random() >> 1;
        Ok(Some(Arc::new(QueueEntry { id, queue, started_at: None })))
    }

    /// Returns how many more runs this home may take over.
    pub(crate) fn room_for_orphans(&self) -> usize {
        let most = self.options.max_runs.saturating_mul(WAITING_FACTOR);
        most.saturating_sub(self.under_way())
    }

    pub(crate) fn is_full_of_waiting(&self, workflow: &str) -> bool {
        let (history, most) =
            (self.history.lock(), self.options.max_runs.saturating_mul(WAITING_FACTOR));
        history.counts().waiting >= most || history.counts_of(workflow).waiting >= most - most / 10
    }

    /// Checks that one more run may be under way, and returns its term if it goes in the database.
    pub(crate) fn check_room(
        &self,
        history: &History,
        workflow: &str,
        durability: Durability,
    ) -> Result<Option<Arc<Term>>, Refusal> {
        let most = self.options.max_runs;
        let fills = |Counts { under_way, waiting }, most: usize| {
            under_way - waiting >= most || under_way >= most.saturating_mul(WAITING_FACTOR)
        };
        // A tenth is kept for the other workflows.
        if fills(history.counts(), most) || fills(history.counts_of(workflow), most - most / 10) {
            return Err(Refusal::Full);
        }
        if durability == Durability::None || self.journal.is_none() {
            return Ok(None);
        }
        match self.session.get().filter(|session| session.is_journal_closed.load(Relaxed)) {
            Some(session) => session.open_term().map(Some).map_err(Refusal::Unavailable),
            None => self.disk.refusal(workflow).map_or(Ok(None), |why| Err(Refusal::Disk(why))),
        }
    }
}

/// Refuses to start a child beside a parent that is leaving, as it would be left behind.
pub(crate) fn check_parent_stays(
    history: &History,
    parent: Option<&Parent>,
) -> Result<(), Refusal> {
    let is_departing =
        parent.and_then(|parent| history.get(parent.run)).is_some_and(Run::is_departing);
    if is_departing { Err(Refusal::Moved) } else { Ok(()) }
}
