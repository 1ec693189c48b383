//! Writes a run's end, and shelves it.

use std::io;
use std::sync::Arc;

use levada_engine::Outcome;
use levada_journal::{Change, Slot};
use levada_proto::{Value, aside_if_large};
use tokio::time::sleep;

use super::{LAST_RETRY, Life, cancelled, retry_delays};
use crate::history::{Run, State};
use crate::{End, Head, Host, Status, payload};

impl<H: Host> Life<H> {
    /// `input` is given if it is not on disk.
    pub(super) async fn finish(
        &self,
        outcome: Outcome,
        input: Option<Value>,
        version: Option<&H::Version>,
    ) {
        self.live.mailbox.lock().await.close();
        self.stop_children().await;
        let (now, took) = (self.home.host.clock().max(self.head.created_at), self.age());
        let kept = outcome.as_ref().unwrap_or_else(|failure| &failure.data);
        let weight = kept.weight();
        let outcome = self.check_size("the run's result", kept).and(outcome);
        let cost = if weight.stored { u64::MAX } else { weight.total_bytes() };
        let mut end = Arc::new(aside_if_large(cost, move || End::new(outcome, now)).await);
        let mut delays = retry_delays();
        while Box::pin(self.write_end(&end, input.as_ref())).await.is_err() {
            // A cancel is the way out for an output that the disk will never hold.
            tokio::select! {
                biased;
                () = self.live.cancelled.wait(), if end.ended.status != Status::Cancelled => {
                    end = Arc::new(End::new(Err(cancelled()), now));
                }
                () = sleep(delays.next().unwrap_or(LAST_RETRY)) => {}
            }
        }
        drop(input);
        version.inspect(|version| self.home.host.count(version, Some((end.ended.status, took))));
        if self.head.trace.is_some() {
            self.home.host.trace(self.id, &self.head, &end);
        }
        let (state, bytes) = match self.journal() {
            Some(_) => (State::OnDisk, self.bytes_on_disk()),
            None => (State::InMemory(end.clone()), end.bytes()),
        };
        let head = Head { ended: Some(end.ended), ..self.head.clone() };
        let mut history = self.home.history.lock();
        history.shelve(Run { id: self.id, head, state }, bytes);
        history.make_room(now);
        _ = self.live.end.set(Ok(end));
        _ = self.live.secured.set(Ok(()));
    }

    /// A run that did not succeed keeps its input, its steps and the signals that it did not take, for a redrive.
    async fn write_end(&self, end: &Arc<End>, input: Option<&Value>) -> io::Result<()> {
        let Some(journal) = self.journal() else { return Ok(()) };
        let head = Head { ended: Some(end.ended), ..self.head.clone() };
        let mut changes = vec![payload::put_head(&head), payload::put_end(end)];
        match (end.ended.status, input) {
            (Status::Succeeded, _) => changes.push(Change::ClearFrom(Slot::Input)),
            (_, Some(input)) => changes.push(payload::put_value(Slot::Input, input.clone()).await),
            (_, None) => {}
        }
        if end.ended.status != Status::Succeeded {
            changes.extend(self.live.mailbox.lock().await.spending_of_taken());
        }
        journal.commit(self.id, changes).await
    }
}
