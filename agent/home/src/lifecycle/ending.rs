//! Writes a run's end, and adds it to the history.

use std::sync::Arc;

use levada_engine::Outcome;
use levada_journal::{Change, Slot};
use levada_system::{LARGE_BYTES, blocking_if_large};
use tokio::time::{sleep, sleep_until};

use super::task::{RunTask, cancelled};
use crate::end::End;
use crate::host::Host;
use crate::input::{copy_for_memory, is_kept_after_success};
use crate::pacing::retry_delays;
use crate::payload;
use crate::record::{Head, Status};
use crate::refusal::Refusal;
use crate::run::{Run, State};

/// When an end has failed to be written this often, its workflow takes no new runs until the end is
/// written.
const TRIES_BEFORE_REFUSING: u32 = 4;

impl<H: Host> RunTask<H> {
    /// Commits the run's end, adds it to the history, and only then wakes those who wait for it.
    pub(super) async fn finish(&self, outcome: Outcome, version: Option<&H::Version>) {
        if self.live.departure.initialized() && outcome.is_err() {
            return Box::pin(self.leave(version)).await;
        }
        // Calls from before a restart may still be on lease, and must not meet the next run's.
        let started_earlier = self.head.entry.as_ref().is_some_and(|it| it.started_at.is_some())
            && !self.live.started_entry.initialized();
        if started_earlier {
            sleep_until(self.home.recovers_from).await;
        }
        self.live.mailbox.lock().await.close();
        self.stop_children().await;
        let now = self.home.host.clock().max(self.head.created_at);
        let kept = outcome.as_ref().unwrap_or_else(|failure| &failure.data);
        let weight = kept.weight();
        let outcome = self.check_size("the run's result", kept).and(outcome);
        let cost = weight.reading_cost();
        let mut end = blocking_if_large(cost, move || End::new(outcome, now)).await;
        if end.value.text.len() as u64 > LARGE_BYTES {
            let text = std::mem::take(&mut end.value.text.0);
            end.value.text.0 = Box::pin(self.home.host.keep_bytes(text)).await;
        }
        let mut end = Arc::new(end);
        if self.is_durable() && !Box::pin(self.write_end(&mut end)).await {
            return Box::pin(self.leave(version)).await;
        }
        let took = self.head.duration_at(now);
        version.inspect(|version| self.home.host.count(version, Some((end.ended.status, took))));
        if self.head.scheduled_at.is_some() && end.ended.status == Status::Failed {
            self.home.host.count_scheduled_failure(&self.head.workflow, now);
        }
        if self.head.trace.is_some() {
            self.home.host.trace(self.id, &self.head, &end);
        }
        let (state, bytes) = match self.is_durable() {
            true => (State::OnDisk, self.bytes_on_disk()),
            false => {
                let input = self.live.input.lock().clone().unwrap_or_default();
                let input = copy_for_memory(input, end.ended.status).await;
                let bytes = end.bytes() + input.as_ref().map_or(0, |input| input.len() as u64);
                (State::InMemory { end: end.clone(), input }, bytes)
            }
        };
        *self.live.input.lock() = None;
        self.home.leave_queue(&self.head, true);
        let head = Head { ended: Some(end.ended), ..self.head.clone() };
        self.set_behind(false);
        let mut history = self.home.history.lock();
        match self.live.hold {
            Some(_) => _ = history.remove(self.id),
            None => history.add_ended(Run { id: self.id, head, state }, bytes),
        }
        history.make_room(now);
        _ = self.live.end.set(Ok(end));
        _ = self.live.durable.set(Ok(()));
    }

    /// Writes what the run has finished, if it still may, and drops the run from this home.
    async fn leave(&self, version: Option<&H::Version>) {
        // A signal that is being written comes first.
        drop(self.live.mailbox.lock().await);
        _ = self.write_calls(|| true).await;
        self.set_behind(false);
        version.inspect(|version| self.home.host.count_departure(version));
        *self.live.input.lock() = None;
        self.home.leave_queue(&self.head, false);
        self.home.history.lock().remove(self.id);
        _ = self.live.end.set(Err(Refusal::Moved));
        _ = self.live.durable.set(Err(Refusal::Moved));
    }

    /// Writes the run's end, waiting for room on the disk if needed. A cancel is the way out for an
    /// output or an input that the disk will never hold. Returns false if the run must leave first.
    async fn write_end(&self, end: &mut Arc<End>) -> bool {
        let mut calls = match end.ended.status {
            Status::Succeeded => Vec::new(),
            _ => self.last_calls().await,
        };
        self.drop_calls();
        let (mut stuck, mut is_cancelled) = (None, end.ended.status == Status::Cancelled);
        for (delay, tries) in retry_delays().zip(1..) {
            let Err(error) = self.commit(&self.end_changes(end, &calls).await).await else {
                break;
            };
            // Try to write the input, so that a client who waits can at least be given the run's
            // id.
            _ = self.write_input().await;
            if tries == TRIES_BEFORE_REFUSING {
                tracing::error!("the end of run {} cannot be written: {error}", self.id);
                stuck.replace(self.home.refuse_for_now(&self.head.workflow, self.id, &error));
            }
            if is_cancelled && tries >= TRIES_BEFORE_REFUSING {
                calls.clear();
                if self.backlog.drop_input() {
                    tracing::error!(
                        "run {} cannot be redriven, as its input does not fit",
                        self.id
                    );
                }
            }
            tokio::select! {
                biased;
                () = self.live.departure.wait() => return false,
                () = self.live.cancelled.wait(), if !is_cancelled => {
                    // A run that has failed stays so, as its `on_failure` has run. Only its data goes.
                    let failure = end.failure.clone().unwrap_or_else(cancelled);
                    (*end, is_cancelled) = (Arc::new(End::new(Err(failure), end.ended.at)), true);
                }
                () = sleep(delay) => {}
            }
        }
        true
    }

    /// Returns the changes that record the run's end. A run that did not succeed keeps its input,
    /// its records and its signals, for a redrive. One that succeeded keeps only a small input.
    async fn end_changes(&self, end: &Arc<End>, calls: &[Change]) -> Vec<Change> {
        let head = Head { ended: Some(end.ended), ..self.head.clone() };
        let mut changes = vec![payload::put_head(&head), payload::put_end(end).await];
        if end.ended.status != Status::Succeeded {
            changes.extend(self.input_changes().await.into_iter().flatten());
            changes.extend_from_slice(calls);
        } else if self.live.input.lock().as_ref().is_some_and(is_kept_after_success) {
            let unwritten = self.backlog.state.lock().input.clone();
            if let Some(input) = unwritten {
                changes.push(payload::put_value(Slot::Input, input).await);
            }
            changes.push(Change::ClearFrom(Slot::Step(Box::default())));
        } else {
            changes.push(Change::ClearFrom(Slot::Input));
        }
        changes
    }
}
