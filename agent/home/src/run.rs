//! A handle on one run, for those who wait for it or cancel it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use levada_proto::RunId;
use tokio::sync::{Mutex, Notify, SetOnce};

use crate::mailbox::{Mailbox, SignalWakers};
use crate::record::{End, Head, Status};
use crate::refusal::Refusal;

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
            why = live.unwritable.wait() => Err(Refusal::NotYetDurable(self.id, why.clone())),
        }
    }

    /// Returns once the run has ended, and its end may be acknowledged.
    pub async fn wait(&self) -> Result<(), Refusal> {
        let State::Live(live) = &self.state else { return Ok(()) };
        live.end.wait().await.clone().map(drop)
    }

    /// Asks the run to stop. It may yet end otherwise, as `wait` will show. `force` cuts its
    /// `finally` blocks short. Returns false if it had ended, or had been asked the same before.
    pub fn cancel(&self, force: bool) -> bool {
        let State::Live(live) = &self.state else { return false };
        live.cancelled.set(()).is_ok() | (force && live.forced.set(()).is_ok())
    }

    pub fn status(&self) -> Status {
        match (&self.state, self.head.ended) {
            (_, Some(ended)) => ended.status,
            (State::Live(live), _) if live.has_started.load(Ordering::Relaxed) => Status::Running,
            _ => Status::Queued,
        }
    }
}

#[derive(Clone)]
pub(crate) enum State {
    Live(Arc<Live>),
    InMemory(Arc<End>),
    OnDisk,
}

/// The state that a run's task shares with those who wait for the run.
#[derive(Default)]
pub(crate) struct Live {
    pub durable: SetOnce<Result<(), Refusal>>,
    /// Why a run that is written late could not be written. It may yet become durable.
    pub unwritable: SetOnce<String>,
    /// The run's end, or an error if the run was refused.
    pub end: SetOnce<Result<Arc<End>, Refusal>>,
    pub has_started: AtomicBool,
    pub write_now: Notify,
    pub cancelled: SetOnce<()>,
    /// Set if the run is cancelled, and must not wait for any `finally`.
    pub forced: SetOnce<()>,
    /// The number of the run's sleeps, waits and children that are under way.
    pub waits: AtomicU32,
    pub mailbox: Mutex<Mailbox>,
    pub wakers: SignalWakers,
}
