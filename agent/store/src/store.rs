//! The store as a whole: it frees idle buffers, and spills values when its quota shrinks.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use levada_system::blocking;

use crate::allocator::{Allocator, Options};
use crate::copies;
use crate::pool::BufferPool;
use crate::remote::Remote;
use crate::tiers::Tiers;
use crate::value::Values;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Store(pub(crate) Arc<Values>);

impl Store {
    pub fn start(options: Options, remote: Option<Arc<Remote>>) -> Self {
        let store = Self(Values::new(Tiers { allocator: Allocator::new(options), remote }));
        tokio::spawn(store.clone().maintain());
        store
    }

    /// Makes the pool for one version of a workflow.
    pub fn new_pool(&self) -> BufferPool {
        BufferPool::new(self.0.clone())
    }

    /// Takes large bytes that the agent may have to hold for long, such as an output for a slow
    /// client. They stay on the heap while that has room for them, and else move to a file.
    pub async fn keep(&self, bytes: Bytes) -> Bytes {
        let allocator = self.0.tiers.allocator.clone();
        blocking(move || copies::keep(&allocator, bytes)).await
    }

    /// Waits a little for remote objects to be deleted. The agent calls this when it stops.
    pub async fn finish(&self) {
        if let Some(remote) = &self.0.tiers.remote {
            remote.finish().await;
        }
    }

    async fn maintain(self) {
        let (allocator, mut has_warned) = (&self.0.tiers.allocator, false);
        loop {
            let shrunk = allocator.options.quota.shrunk.notified();
            _ = tokio::time::timeout(MAINTENANCE_INTERVAL, shrunk).await;
            allocator.free_idle_at(Some(Instant::now()));
            self.0.small.close_unused();
            let spilled = self.spill_to_quota().await;
            if let (Err(why), false) = (&spilled, has_warned) {
                tracing::warn!("the store stays over its quota: {why}");
            }
            has_warned = spilled.is_err();
        }
    }

    /// Spills the largest values first. Those on loan wait for a later pass.
    async fn spill_to_quota(&self) -> Result<(), String> {
        let allocator = &self.0.tiers.allocator;
        let values = if allocator.is_over_quota() { self.0.largest_first() } else { return Ok(()) };
        let mut values = values.iter().filter_map(Weak::upgrade);
        while allocator.is_over_quota() {
            allocator.free_idle_at(None);
            let Some(value) = values.next().filter(|_| allocator.is_over_quota()) else { break };
            value.spill().await?;
        }
        Ok(())
    }
}
