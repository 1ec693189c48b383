//! Delivers a signal to the mailbox of its run.

use std::io;
use std::sync::Arc;

use levada_journal::Slot;
use levada_proto::Value;
use tokio::sync::oneshot;

use crate::home::Home;
use crate::host::Host;
use crate::mailbox::{QueuedSignal, put_signal};
use crate::payload;
use crate::refusal::{MAX_BYTES, MAX_SIGNALS, Refusal};
use crate::request::Signal;
use crate::run::{Live, Run, State};

impl<H: Host> Home<H> {
    /// Sends a signal to a run, and returns once the signal may be acknowledged. If this future is
    /// dropped, the signal is still sent whole or not at all.
    pub async fn signal(self: &Arc<Self>, run: Run, signal: Signal) -> Result<(), Refusal> {
        let (home, (done, outcome)) = (self.clone(), oneshot::channel());
        let State::Live(live) = run.state.clone() else { return Err(Refusal::Ended) };
        run.wait_until_durable().await?;
        self.host.spawn(async move { _ = done.send(home.post(&run, &live, signal).await) });
        outcome.await.unwrap_or_else(|_| Err(Refusal::Disk("the agent is stopping".into())))
    }

    async fn post(&self, run: &Run, live: &Live, signal: Signal) -> Result<(), Refusal> {
        let Signal { name, key, mut payload } = signal;
        let (journal, mut mailbox) =
            (self.journal_for(run.head.durability), live.mailbox.lock().await);
        let unwritten = |error: io::Error| Refusal::Disk(error.to_string());
        if mailbox.is_closed {
            return Err(Refusal::Ended);
        }
        mailbox.load(journal, run.id).await.map_err(unwritten)?;
        if let Some(key) = &key
            && let Some(digest) = mailbox.digests.get(&(name.clone(), key.text.clone()))
        {
            return key.has_input(digest).then_some(()).ok_or(Refusal::SignalKeyReused);
        }
        let (number, bytes) = (mailbox.next_number, payload.weight().total_bytes());
        if mailbox.signals.len() >= MAX_SIGNALS || mailbox.bytes + bytes > MAX_BYTES {
            return Err(Refusal::MailboxFull);
        }
        let sent_at = self.host.clock();
        let (is_spent, taken_by) = (false, None);
        let queued =
            QueuedSignal { name, key, sent_at, bytes, is_spent, taken_by, payload: Value::Null };
        if journal.is_some() {
            let put =
                payload::put_value(Slot::SignalPayload(number), std::mem::take(&mut payload)).await;
            self.commit(run.id, &[put_signal(number, &queued), put]).await.map_err(unwritten)?;
        }
        let waker = live.wakers.of(&queued.name);
        mailbox.insert(number, QueuedSignal { payload, ..queued });
        waker.notify_waiters();
        Ok(())
    }
}
