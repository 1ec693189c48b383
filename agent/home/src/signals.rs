//! Delivers a signal to the mailbox of its run.

use std::io;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use levada_journal::Slot;
use levada_proto::{Durability, Value};
use tokio::sync::oneshot;

use crate::home::Home;
use crate::host::Host;
use crate::mailbox::{QueuedSignal, put_signal};
use crate::payload;
use crate::refusal::{MAX_BYTES, MAX_SIGNALS, Refusal};
use crate::request::Signal;
use crate::run::{Live, Run, State};
use crate::shared::Session;

impl<H: Host> Home<H> {
    /// Sends a signal to a run, and returns once the signal may be acknowledged. If this future is
    /// dropped, the signal is still sent whole or not at all.
    pub async fn signal(self: &Arc<Self>, run: Run, signal: Signal) -> Result<(), Refusal> {
        let (home, (done, outcome)) = (self.clone(), oneshot::channel());
        let live = match run.state.clone() {
            State::Live(live) => live,
            State::Elsewhere(_) => return Err(Refusal::Moved),
            State::InMemory { .. } | State::OnDisk => return Err(Refusal::Ended),
        };
        run.wait_until_durable().await?;
        let session = live.hold.as_ref().and(self.shared());
        session.map(Session::open_term).transpose().map_err(Refusal::Unavailable)?;
        self.host.spawn(async move { _ = done.send(home.post(&run, &live, signal).await) });
        tokio::select! {
            biased;
            sent = outcome => sent.unwrap_or_else(|_| Err(Refusal::Disk("the agent is stopping".into()))),
            Some(cause) = OptionFuture::from(session.map(Session::next_trouble)) => {
                Err(Refusal::Unavailable(format!("{cause}; the signal may yet arrive")))
            }
        }
    }

    async fn post(&self, run: &Run, live: &Live, signal: Signal) -> Result<(), Refusal> {
        let Signal { name, key, mut payload } = signal;
        let (is_durable, mut mailbox) =
            (run.head.durability != Durability::None, live.mailbox.lock().await);
        let unwritten = |error: io::Error| Refusal::of(&error, Refusal::Disk);
        if run.is_departing() {
            return Err(Refusal::Moved);
        } else if mailbox.is_closed {
            return Err(Refusal::Ended);
        }
        mailbox
            .load(is_durable.then(|| self.slots(run.id, Some(live))))
            .await
            .map_err(unwritten)?;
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
        if is_durable {
            let put =
                payload::put_value(Slot::SignalPayload(number), std::mem::take(&mut payload)).await;
            self.commit(run.id, live.hold.as_ref(), &[put_signal(number, &queued), put])
                .await
                .map_err(unwritten)?;
        }
        let waker = live.wakers.of(&queued.name);
        mailbox.insert(number, QueuedSignal { payload, ..queued });
        waker.notify_waiters();
        Ok(())
    }
}
