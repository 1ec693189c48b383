//! How much memory the store may use: a floor, and what has been taken from instances.

use std::sync::atomic::{AtomicU64, Ordering};

use prometheus::IntGauge;
use tokio::sync::Notify;

pub(crate) struct Quota {
    floor_bytes: u64,
    /// Buffers that calls have mapped cannot spill, so they are kept within memory that no
    /// instance can call back.
    pub(super) lendable_bytes: u64,
    reclaimed_bytes: AtomicU64,
    /// Rung when the store may be over it.
    pub(super) bell: Notify,
    /// The quota, and the reclaimed part of it.
    gauges: [IntGauge; 2],
}

impl Quota {
    pub fn new(floor_bytes: u64, reserve_bytes: u64, gauges: [IntGauge; 2]) -> Self {
        gauges[0].set(floor_bytes as i64);
        let lendable_bytes = floor_bytes + reserve_bytes;
        Self { floor_bytes, lendable_bytes, reclaimed_bytes: 0.into(), bell: Notify::new(), gauges }
    }

    pub fn bytes(&self) -> u64 {
        self.floor_bytes + self.reclaimed_bytes.load(Ordering::Relaxed)
    }

    /// Only once an instance's limit has really been lowered by this much.
    pub fn grow(&self, bytes: u64) {
        self.reclaimed_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.gauges.iter().for_each(|gauge| gauge.add(bytes as i64));
    }

    /// From any thread.
    pub fn shrink(&self, bytes: u64) {
        self.reclaimed_bytes.fetch_sub(bytes, Ordering::Relaxed);
        self.gauges.iter().for_each(|gauge| gauge.sub(bytes as i64));
        self.bell.notify_one();
    }
}
