//! A run's way through the queue of a workflow that has `concurrency`.

use std::sync::Arc;
use std::time::Duration;

use levada_proto::Failure;
use tokio::time::{sleep, timeout};

use super::task::{Beginning, RunTask, Waiting};
use crate::host::Host;
use crate::pacing::retry_delays;
use crate::payload;
use crate::record::{Head, QueueEntry};
use crate::refusal::Refusal;

/// How long a new run waits for its workflow's coordinator, before it is refused.
const JOIN_PATIENCE: Duration = Duration::from_secs(4);
/// How long a durable run holds its input while it waits for its turn. After that it is loaded as in
/// a recovery, so that a long queue does not use up the memory for inputs.
const HOLDS_INPUT_FOR: Duration = Duration::from_millis(200);

impl<H: Host> RunTask<H> {
    /// Waits until the coordinator has the entry of a new or a redriven run. A database takes the
    /// entry with the run's first commit instead.
    pub(super) async fn join_queue(&self) -> Result<(), Refusal> {
        let Some((member, entry)) = self.member.as_ref().zip(self.head.entry.as_ref()) else {
            return Ok(());
        };
        if self.live.hold.is_some() {
            return Ok(());
        }
        match timeout(JOIN_PATIENCE, member.has_joined.wait()).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(Refusal::AtLimit(entry.queue.limit)),
            Err(_) => Err(Refusal::Unavailable(format!(
                "the coordinator of `{}`, which keeps its `concurrency` queues, does not answer",
                self.head.workflow
            ))),
        }
    }

    /// Waits for the run's turn, unless it has had that, and records that the run has started.
    pub(super) async fn wait_for_turn(
        &mut self,
        beginning: &mut Beginning<H>,
    ) -> Result<(), Box<Failure>> {
        let waiting = self.head.entry.clone().filter(|entry| entry.started_at.is_none());
        let Some((member, entry)) = self.member.clone().zip(waiting) else { return Ok(()) };
        self.home.note_accepted(&self.head);
        {
            let _waiting = Waiting::begin(self);
            let is_due = || self.unless_withdrawn(member.is_due.wait());
            if self.is_durable() && timeout(HOLDS_INPUT_FOR, is_due()).await.is_err() {
                (*beginning, *self.live.input.lock()) = (Beginning::Recovered, None);
            }
            is_due().await?;
        }
        let started_at = Some(self.home.host.clock().max(self.head.driven_at));
        let entry = Arc::new(QueueEntry { started_at, ..QueueEntry::clone(&entry) });
        let head = Head { entry: Some(entry.clone()), ..self.head.clone() };
        for delay in retry_delays().take_while(|_| self.is_durable()) {
            if self.commit(&[payload::put_head(&head)]).await.is_ok() {
                break;
            }
            self.unless_withdrawn(sleep(delay)).await?;
        }
        self.home.history.lock().note_start(self.id, entry);
        self.head = head;
        Ok(())
    }

    /// Awaits `work` unless the run is cancelled or must leave. No step has run, so there is nothing
    /// for a handler to do.
    async fn unless_withdrawn<T>(&self, work: impl Future<Output = T>) -> Result<T, Box<Failure>> {
        tokio::select! {
            biased;
            () = self.live.departure.wait() => Err(self.cancellation()),
            () = self.live.cancelled.wait() => Err(self.cancellation()),
            done = work => Ok(done),
        }
    }
}
