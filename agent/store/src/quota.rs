//! How much memory the store may use: a floor, and what has been taken from instances.

use std::sync::atomic::{AtomicU64, Ordering};

use prometheus::IntGauge;
use tokio::sync::Notify;

pub struct Quota {
    floor_bytes: u64,
    /// The most shared memory that may be on loan. Buffers that calls have mapped cannot spill, so
    /// they are kept within memory that no instance can take back.
    pub(crate) lendable_bytes: u64,
    reclaimed_bytes: AtomicU64,
    /// Wakes the store when the quota shrinks, as the store may now be over it.
    pub(crate) shrunk: Notify,
    /// The gauges of the quota, and of its reclaimed part.
    gauges: [IntGauge; 2],
}

impl Quota {
    pub fn new(floor_bytes: u64, reserve_bytes: u64, gauges: [IntGauge; 2]) -> Self {
        gauges[0].set(floor_bytes as i64);
        let lendable_bytes = floor_bytes + reserve_bytes;
        Self {
            floor_bytes,
            lendable_bytes,
            reclaimed_bytes: 0.into(),
            shrunk: Notify::new(),
            gauges,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.floor_bytes + self.reclaimed_bytes.load(Ordering::Relaxed)
    }

    /// Adds reclaimed memory, once an instance's limit has really been lowered by this much.
    pub fn grow(&self, bytes: u64) {
        self.reclaimed_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.gauges.iter().for_each(|gauge| gauge.add(bytes as i64));
    }

    /// Takes reclaimed memory back. It makes no thread wait for another.
    pub fn shrink(&self, bytes: u64) {
        self.reclaimed_bytes.fetch_sub(bytes, Ordering::Relaxed);
        self.gauges.iter().for_each(|gauge| gauge.sub(bytes as i64));
        self.shrunk.notify_one();
    }
}
