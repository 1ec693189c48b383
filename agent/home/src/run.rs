//! A handle on one run, for those who wait for it or cancel it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytes::Bytes;
use levada_proto::{NodeId, RunId, Value};
use tokio::sync::{Mutex, Notify, SetOnce};
use tokio::time::Instant;

use crate::awaited::{Awaited, AwaitedSignals};
use crate::end::End;
use crate::mailbox::{Mailbox, SignalWakers};
use crate::record::{Head, QueueEntry, Status};
use crate::refusal::Refusal;
use crate::shared::Hold;
use crate::shared::database::Found;

/// A run as it was when it was looked up.
#[derive(Clone)]
pub struct Run {
    pub id: RunId,
    pub head: Head,
    pub(crate) state: State,
}

impl Run {
    /// Returns once the run may be acknowledged: it is as safe as its durability says.
    pub async fn wait_until_durable(&self) -> Result<(), Refusal> {
        let State::Live(live) = &self.state else { return Ok(()) };
        live.write_now.notify_one();
        tokio::select! {
            biased;
            durable = live.durable.wait() => durable.clone(),
            refusal = live.unwritable.wait() => {
                live.was_refused.store(true, Ordering::Relaxed);
                Err(refusal.clone())
            }
        }
    }

    /// Returns once the run has ended, and its end may be acknowledged. For a run that is at
    /// another home, or leaves for one, it fails with [`Refusal::Moved`].
    pub async fn wait(&self) -> Result<(), Refusal> {
        match &self.state {
            State::Live(live) => live.end.wait().await.clone().map(drop),
            State::Elsewhere(_) => Err(Refusal::Moved),
            State::InMemory { .. } | State::OnDisk => Ok(()),
        }
    }

    /// Returns the home of a run that is under way at another, or None within that if it has none.
    pub fn other_home(&self) -> Option<Option<NodeId>> {
        if let State::Elsewhere(home) = self.state { Some(home) } else { None }
    }

    pub(crate) fn live(&self) -> Option<&Arc<Live>> {
        if let State::Live(live) = &self.state { Some(live) } else { None }
    }

    /// Returns true if another home may have taken the run over, so that this copy may be behind.
    pub fn is_in_doubt(&self) -> bool {
        let term = self.live().and_then(|live| Some(&live.hold.as_ref()?.term));
        term.is_some_and(|term| term.is_lost() || *term.leased_until.lock() <= Instant::now())
    }

    pub(crate) fn is_departing(&self) -> bool {
        self.live().is_some_and(|live| live.departure.initialized())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.live().is_some_and(|live| live.waits.load(Ordering::Relaxed) > 0)
    }

    /// Has the run's task stop without ending the run, so that a home can recover it.
    pub(crate) fn depart(&self) {
        self.live().inspect(|live| _ = live.departure.set(()));
    }

    /// Asks the run to stop. It may yet end otherwise, as `wait` will show. `force` cuts its
    /// `finally` blocks short. Returns false if it had ended, or had been asked the same before.
    pub fn cancel(&self, force: bool) -> bool {
        let State::Live(live) = &self.state else { return false };
        live.cancelled.set(()).is_ok() | (force && live.forced.set(()).is_ok())
    }

    /// Cancels a run whose place in its queue a newer one has taken.
    pub(crate) fn cancel_as_replaced(&self) {
        if self.cancel(false) {
            self.live().inspect(|live| live.is_replaced.store(true, Ordering::Relaxed));
        }
    }

    /// Lists the first of the signals that the run waits for, if it is under way here.
    pub fn waiting_for(&self) -> Vec<Awaited> {
        self.live().map(|live| live.awaited.first()).unwrap_or_default()
    }

    /// Brings the head up to date, if the run has had its turn since it was looked up.
    pub(crate) fn refresh(&mut self) {
        if let Some(entry) = self.live().and_then(|live| live.started_entry.get()) {
            self.head.entry = Some(entry.clone());
        }
    }

    pub fn status(&self) -> Status {
        match (&self.state, self.head.ended) {
            (_, Some(ended)) => ended.status,
            (State::Live(live), _) if live.has_started.load(Ordering::Relaxed) => Status::Running,
            (State::Elsewhere(_), _) => self.head.status(),
            _ => Status::Queued,
        }
    }
}

impl From<Found> for Run {
    fn from(Found { id, head, home }: Found) -> Self {
        let state = if head.ended.is_some() { State::OnDisk } else { State::Elsewhere(home) };
        Self { id, head, state }
    }
}

#[derive(Clone)]
pub(crate) enum State {
    Live(Arc<Live>),
    /// It has ended, and is not durable. `input` has the bytes of a slot.
    InMemory {
        end: Arc<End>,
        input: Option<Bytes>,
    },
    /// It has ended, and is in the journal or the database.
    OnDisk,
    /// It is under way at that home, or waits for one.
    Elsewhere(Option<NodeId>),
}

/// The state that a run's task shares with those who wait for the run.
#[derive(Default)]
pub(crate) struct Live {
    pub durable: SetOnce<Result<(), Refusal>>,
    /// Why the run could not be written so far. It may yet become durable.
    pub unwritable: SetOnce<Refusal>,
    /// True if a client has been told that.
    pub was_refused: AtomicBool,
    /// Set if the run is in the database.
    pub hold: Option<Hold>,
    /// Set when the run must leave this home.
    pub departure: SetOnce<()>,
    /// The run's end, or an error if the run was refused.
    pub end: SetOnce<Result<Arc<End>, Refusal>>,
    pub has_started: AtomicBool,
    /// The run's entry in its queue, from when it has had its turn at this home.
    pub started_entry: SetOnce<Arc<QueueEntry>>,
    /// The run's input, from when it has been loaded until the run ends.
    pub input: parking_lot::Mutex<Option<Value>>,
    pub write_now: Notify,
    pub cancelled: SetOnce<()>,
    /// True if it was cancelled by `when_full: replace`.
    pub is_replaced: AtomicBool,
    /// Set if the run is cancelled, and must not wait for any `finally`.
    pub forced: SetOnce<()>,
    /// The number of the run's sleeps, waits and children that are under way. Its time in its queue
    /// counts as one.
    pub waits: AtomicU32,
    pub mailbox: Mutex<Mailbox>,
    pub wakers: SignalWakers,
    pub awaited: AwaitedSignals,
}
