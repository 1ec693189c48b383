//! How much memory the store may use: a floor, and what has been taken from instances and is not
//! used by more of them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use prometheus::IntGauge;
use tokio::sync::Notify;

const MIN_HEAP_BYTES: u64 = 8 << 20;

pub struct Quota {
    floor_bytes: u64,
    /// The most shared memory that may be on loan. Buffers that calls have mapped cannot spill, so
    /// they are kept within memory that no instance can take back.
    pub(crate) lendable_bytes: u64,
    reclaimed_bytes: AtomicU64,
    /// The part of the reclaimed memory in which further instances run.
    gained_bytes: AtomicU64,
    /// Wakes the store when the quota shrinks, as the store may now be over it.
    pub(crate) shrunk: Notify,
    /// The gauges of the quota, of the reclaimed memory, and of the gained part of that.
    gauges: [IntGauge; 3],
}

impl Quota {
    pub fn new(floor_bytes: u64, reserve_bytes: u64, gauges: [IntGauge; 3]) -> Self {
        gauges[0].set(floor_bytes as i64);
        let lendable_bytes = floor_bytes + reserve_bytes;
        let (reclaimed_bytes, gained_bytes, shrunk) = Default::default();
        Self { floor_bytes, lendable_bytes, reclaimed_bytes, gained_bytes, shrunk, gauges }
    }

    pub fn bytes(&self) -> u64 {
        let [reclaimed, gained] = self.parts();
        self.floor_bytes + (reclaimed - gained)
    }

    /// Returns the most that small values may take on the heap, and as much again for copies of
    /// large ones. It is within the floor, since what is on the heap cannot spill later.
    pub(crate) fn heap_bytes(&self) -> u64 {
        (self.floor_bytes / 2).max(MIN_HEAP_BYTES)
    }

    /// Adds reclaimed memory, once an instance's limit has really been lowered by this much.
    pub fn grow(&self, bytes: u64) {
        self.reclaimed_bytes.fetch_add(bytes, SeqCst);
        self.publish();
    }

    /// Takes reclaimed memory back. It makes no thread wait for another.
    pub fn shrink(&self, bytes: u64) {
        self.reclaimed_bytes.fetch_sub(bytes, SeqCst);
        self.publish();
        self.shrunk.notify_one();
    }

    /// Sets how much of the reclaimed memory instances have, which come before values.
    pub fn set_gained(&self, bytes: u64) {
        if self.gained_bytes.swap(bytes, SeqCst) < bytes {
            self.shrunk.notify_one();
        }
        self.publish();
    }

    fn parts(&self) -> [u64; 2] {
        let reclaimed = self.reclaimed_bytes.load(SeqCst);
        [reclaimed, self.gained_bytes.load(SeqCst).min(reclaimed)]
    }

    /// Sets the gauges, and again if another thread has changed the figures meanwhile.
    fn publish(&self) {
        loop {
            let parts @ [reclaimed, gained] = self.parts();
            let figures = [self.floor_bytes + reclaimed - gained, reclaimed, gained];
            self.gauges.iter().zip(figures).for_each(|(gauge, bytes)| gauge.set(bytes as i64));
            if self.parts() == parts {
                return;
            }
        }
    }
}
