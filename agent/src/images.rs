//! Removes the images that this node's versions no longer need, in the background.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_runtime::Runtime;
use tokio::sync::watch;

/// How often it looks while nothing changes, which renews this agent's claims on its images.
const INTERVAL: Duration = Duration::from_secs(3600);

/// Holds the images that are wanted, and when that was last found to be so.
pub(crate) struct ImageKeeper(watch::Sender<Option<(BTreeSet<String>, Instant)>>);

impl ImageKeeper {
    pub fn start(runtime: Arc<Runtime>) -> Self {
        let (sender, mut latest) = watch::channel(None);
        tokio::spawn(async move {
            while !matches!(tokio::time::timeout(INTERVAL, latest.changed()).await, Ok(Err(_))) {
                let Some((wanted, as_of)) = latest.borrow_and_update().clone() else { continue };
                if let Err(error) = runtime.keep_images(&wanted, as_of).await {
                    tracing::warn!("cannot remove unused images: {error}");
                }
            }
        });
        Self(sender)
    }

    /// Has the next `keep_only` look again, as an image may have come and gone since the last.
    pub fn invalidate(&self) {
        self.0.send_replace(None);
    }

    pub fn keep_only(&self, wanted: BTreeSet<String>) {
        self.0.send_if_modified(|latest| {
            let has_changed = latest.as_ref().is_none_or(|(before, _)| *before != wanted);
            *latest = Some((wanted, Instant::now()));
            has_changed
        });
    }
}
