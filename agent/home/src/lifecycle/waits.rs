//! Carries out `sleep` and `wait` steps.

use std::time::Duration;

use levada_engine::{Outcome, Place, Wait};
use levada_journal::Slot;
use levada_proto::{Failure, FailureKind, Value};
use tokio::time::sleep;

use super::step_request::{Done, StepRequest};
use super::task::{Waiting, cancelled};
use crate::awaited::Awaited;
use crate::host::Host;
use crate::record::Micros;
use crate::replay::deadline_key;

impl<H: Host> StepRequest<'_, H> {
    /// Returns the value of a step that is on record, or of a sleep that had ended before the last
    /// redrive.
    pub async fn earlier_value(&self, wait: &Wait) -> Done<Option<Value>> {
        if !matches!(wait, Wait::Sleep(_)) {
            return self.recall(&self.step).await;
        }
        let deadline = self.recall(&deadline_key(&self.step, 0)).await?;
        let deadline: Option<Micros> = deadline.and_then(|deadline| deadline.as_number());
        Ok(deadline.filter(|deadline| *deadline < self.task.head.driven_at).map(|_| Value::Null))
    }

    /// Carries out a sleep, a wait or a child run. The outer error is the run's, and the inner one
    /// the step's.
    pub async fn wait(&self, wait: Wait, place: Place) -> Done<Outcome> {
        let _waiting = Waiting::begin(self.task);
        match wait {
            Wait::Sleep(length) => {
                // A redrive does not sleep again, so the deadline's key always names redrive 0.
                let Some(deadline) = self.deadline(length, 0).await? else {
                    return Ok(Err(cancelled()));
                };
                Ok(self.while_wanted(self.until(deadline)).await.map(|()| Value::Null))
            }
            Wait::Signal { name, timeout } => self.signal(&name, timeout, &place).await,
            Wait::Child { workflow, input } => self.child(&workflow, input).await,
        }
    }

    async fn signal(&self, name: &str, timeout: Option<Duration>, place: &Place) -> Done<Outcome> {
        let deadline = match timeout {
            Some(timeout) => self.deadline(timeout, self.task.head.redrives).await?,
            None => Some(Micros::MAX),
        };
        let Some(deadline) = deadline else { return Ok(Err(cancelled())) };
        let graph = &H::workflow(self.version).graph;
        let awaited = Awaited {
            step: graph.op(place.op).label.clone(),
            items: graph.items_and_iterations(place.op, &place.scope).0.into_vec(),
            signal: name.into(),
            until: timeout.map(|_| deadline),
        };
        let _listed = self.task.live.awaited.list(&self.step, awaited);
        let waker = self.task.live.wakers.of(name);
        while !self.withdrawn.initialized() && !self.over.initialized() {
            let is_late = self.task.home.host.clock() > deadline;
            let new_signal = waker.notified();
            if let Some(payload) = self.take(name, deadline).await? {
                return Ok(Ok(payload));
            }
            if let Some(timeout) = timeout.filter(|_| is_late) {
                let message =
                    format!("no signal `{name}` came within its `timeout` of {timeout:?}");
                return Ok(Err(Failure::new(FailureKind::Timeout, message)));
            }
            let change = async {
                tokio::select! {
                    biased;
                    () = new_signal => {}
                    () = self.until(deadline.saturating_add(1)), if timeout.is_some() => {}
                }
            };
            _ = self.while_wanted(change).await;
        }
        Ok(Err(cancelled()))
    }

    async fn take(&self, name: &str, deadline: Micros) -> Done<Option<Value>> {
        let (task, mut mailbox) = (self.task, self.task.live.mailbox.lock().await);
        let lost =
            |why| Failure::new(FailureKind::Crashed, format!("its signals cannot be read: {why}"));
        mailbox.load(task.is_durable().then(|| task.slots())).await.map_err(lost)?;
        let Some((number, kept)) = mailbox.first(name, deadline) else { return Ok(None) };
        if !task.is_durable() {
            mailbox.take(number);
            return Ok(Some(kept));
        }
        let slots = task.slots();
        let payload = task.home.read_value(&slots, self.version, Slot::SignalPayload(number));
        let (payload, is_for_good) = (payload.await?.unwrap_or_default(), task.is_by_step());
        self.record(&self.step, &payload, mailbox.taking(number, &self.step, is_for_good)).await?;
        mailbox.note_taken(number, &self.step, is_for_good);
        Ok(Some(payload))
    }

    /// Returns the step's deadline, which is set and recorded once for each value of `redrives`.
    /// Returns None if there is none yet and the step is withdrawn.
    async fn deadline(&self, length: Duration, redrives: u32) -> Done<Option<Micros>> {
        let key = deadline_key(&self.step, redrives);
        if let Some(deadline) = self.recall(&key).await?.and_then(|value| value.as_number()) {
            return Ok(Some(deadline));
        }
        if self.withdrawn.initialized() {
            return Ok(None);
        }
        let deadline = self.task.home.host.clock() + length.as_micros() as Micros;
        self.record(&key, &Value::Int(deadline as i64), Vec::new()).await.map(|()| Some(deadline))
    }

    /// Sleeps until `deadline` by the wall clock, which may be set while a timer runs.
    async fn until(&self, deadline: Micros) {
        const LOOK_AGAIN: Duration = Duration::from_secs(60);
        while let left @ 1.. = deadline.saturating_sub(self.task.home.host.clock()) {
            sleep(Duration::from_micros(left).min(LOOK_AGAIN)).await;
        }
    }
}
