//! Sends the controller the audit log's entries for cancels and redrives, and keeps them on disk while
//! it is away.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::audit::Entry;
use levada_system::{blocking, stored};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::controller::ControllerHandle;

/// The most entries that wait for the controller. Later ones go to the agent's own log.
const MAX_WAITING: usize = 10_000;
const SEND_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct AuditOutbox(mpsc::UnboundedSender<(Entry, oneshot::Sender<()>)>);

impl AuditOutbox {
    /// Starts sending, with the entries that an earlier start has left in `file`.
    pub fn start(file: Option<PathBuf>, controller: ControllerHandle) -> io::Result<Self> {
        let waiting = file.as_deref().map(stored::load).transpose()?.flatten().unwrap_or_default();
        let (outbox, entries) = mpsc::unbounded_channel();
        tokio::spawn(send_all(waiting, entries, file.map(Arc::new), controller));
        Ok(Self(outbox))
    }

    /// Takes an entry at once. The future ends when the controller or this node has it on disk.
    pub fn record(&self, entry: Entry) -> impl Future<Output = ()> + use<> {
        let (done, is_done) = oneshot::channel();
        _ = self.0.send((entry, done));
        async { _ = is_done.await }
    }
}

async fn send_all(
    mut waiting: Vec<Entry>,
    mut entries: mpsc::UnboundedReceiver<(Entry, oneshot::Sender<()>)>,
    file: Option<Arc<PathBuf>>,
    controller: ControllerHandle,
) {
    // Whether the file has any entries, and whether `waiting` has changed since it was written.
    let (mut has_saved_any, mut has_changed) = (!waiting.is_empty(), false);
    loop {
        let mut new = Vec::new();
        let patience = if waiting.is_empty() { Duration::MAX } else { RETRY_DELAY };
        if timeout(patience, entries.recv_many(&mut new, MAX_WAITING)).await == Ok(0) {
            return;
        }
        // Those who wait for the new entries go on when `senders` is dropped.
        let (new, senders): (Vec<_>, Vec<_>) = new.into_iter().unzip();
        has_changed |= !new.is_empty();
        waiting.extend(new);
        if timeout(SEND_TIMEOUT, controller.audit(waiting.clone()))
            .await
            .is_ok_and(|sent| sent.unwrap_or(false))
        {
            waiting.clear();
            has_changed = has_saved_any;
        }
        for entry in waiting.drain(MAX_WAITING.min(waiting.len())..) {
            tracing::error!("the audit log lacks {entry:?}, as the controller has long been away");
        }
        if let Some(file) = file.clone().filter(|_| has_changed) {
            let entries = waiting.clone();
            match blocking(move || stored::save(&file, &entries)).await {
                Ok(()) => (has_saved_any, has_changed) = (!waiting.is_empty(), false),
                Err(error) if !senders.is_empty() => {
                    let new = &waiting[waiting.len().saturating_sub(senders.len())..];
                    tracing::error!("the audit log will lack {new:?} after a restart: {error}");
                }
                Err(_) => {}
            }
        }
    }
}
