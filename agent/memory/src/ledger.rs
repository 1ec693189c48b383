//! The memory that a node has for instances, and how much of it their limits leave free.
//!
//! Limits never add up to more than the whole, so nothing is killed for another's growth. The
//! scaler starts an instance only where it expects room, but growth may take that first.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use levada_store::Quota;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

pub(crate) struct Ledger {
    capacity_bytes: u64,
    /// The capacity less all limits. It is negative while an instance that is too large runs alone.
    free_bytes: AtomicI64,
    /// The `memory` of all instances. The guard's thread takes this lock only if it is the last to
    /// let go of an instance.
    asked_bytes: Mutex<u64>,
    /// Each lowered instance's `memory`, and how much of that is reclaimed, by its cgroup's id.
    lowered: Mutex<FxHashMap<u64, (u64, Arc<AtomicU64>)>>,
    pub quota: Arc<Quota>,
    pub freed: Notify,
}

/// An instance's `memory`, which is booked in the ledger until this is dropped.
pub struct Booking {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) full_bytes: u64,
    is_released: AtomicBool,
}

impl Ledger {
    pub fn new(capacity_bytes: u64, quota: Arc<Quota>) -> Arc<Self> {
        let (free_bytes, (asked_bytes, lowered, freed)) =
            (AtomicI64::new(signed(capacity_bytes)), Default::default());
        Arc::new(Self { capacity_bytes, free_bytes, asked_bytes, lowered, quota, freed })
    }

    /// Books an instance's `memory`, or returns None if that much is not free and it is not alone.
    pub fn book(self: &Arc<Self>, full_bytes: u64) -> Option<Booking> {
        let mut asked_bytes = self.asked_bytes.lock();
        match *asked_bytes {
            0 => self.adjust(0, full_bytes),
            _ => self.take(full_bytes).then_some(())?,
        }
        *asked_bytes += full_bytes;
        self.quota.set_gained(asked_bytes.saturating_sub(self.capacity_bytes));
        Some(Booking { ledger: self.clone(), full_bytes, is_released: false.into() })
    }

    /// Takes free memory, or returns false if there is too little. It takes no lock.
    pub fn take(&self, bytes: u64) -> bool {
        let less = |free: i64| Some(free - signed(bytes)).filter(|left| *left >= 0);
        bytes == 0 || self.free_bytes.fetch_update(SeqCst, SeqCst, less).is_ok()
    }

    /// Frees some memory and takes some, whatever that leaves.
    pub fn adjust(&self, freed_bytes: u64, taken_bytes: u64) {
        self.free_bytes.fetch_add(signed(freed_bytes) - signed(taken_bytes), SeqCst);
        if freed_bytes > taken_bytes {
            self.freed.notify_waiters();
        }
    }

    /// Makes an attempt each time that memory is freed, until it succeeds.
    pub async fn when_freed<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            let freed = pin!(self.freed.notified());
            match attempt() {
                Some(done) => return done,
                None => freed.await,
            }
        }
    }

    /// Does a lowering that leaves an instance `limit_bytes`, if that is safe. It is safe if, with
    /// only the lowered instances left, any one of them could have all its `memory`. So those that
    /// wait to grow never all wait for each other.
    pub fn lower_if_safe<T>(
        &self,
        (cgroup, full_bytes, reclaimed_bytes): (u64, u64, &Arc<AtomicU64>),
        limit_bytes: u64,
        lower: impl FnOnce() -> T,
    ) -> Option<T> {
        let mut lowered = self.lowered.lock();
        lowered.retain(|id, (_, reclaimed)| *id != cgroup && reclaimed.load(SeqCst) > 0);
        let others = lowered.values().map(|(full, reclaimed)| (*full, reclaimed.load(SeqCst)));
        let (limits, growth) = others
            .fold((limit_bytes, 0), |(limits, most), (full, reclaimed)| {
                (limits + full - reclaimed, most.max(reclaimed))
            });
        let is_safe = limits + growth.max(full_bytes - limit_bytes) <= self.capacity_bytes;
        lowered.insert(cgroup, (full_bytes, reclaimed_bytes.clone()));
        is_safe.then(lower)
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        self.release();
    }
}

impl Booking {
    /// Frees the memory now, for an instance that will never run.
    pub fn release(&self) {
        if self.is_released.swap(true, SeqCst) {
            return;
        }
        let ledger = &self.ledger;
        let mut asked_bytes = ledger.asked_bytes.lock();
        *asked_bytes -= self.full_bytes;
        ledger.quota.set_gained(asked_bytes.saturating_sub(ledger.capacity_bytes));
        ledger.adjust(self.full_bytes, 0);
    }
}

/// Caps a size far above any machine's memory, so that sums of sizes cannot overflow.
fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 60) as i64
}

#[cfg(test)]
mod tests {
    use prometheus::IntGauge;

    use super::*;

    fn ledger(capacity_bytes: u64) -> Arc<Ledger> {
        let gauges = std::array::from_fn(|_| IntGauge::new("gauge", "Any").unwrap());
        Ledger::new(capacity_bytes, Arc::new(Quota::new(10, 0, gauges)))
    }

    #[test]
    fn reclaimed_memory_goes_to_instances_first_and_the_rest_to_the_store() {
        let ledger = ledger(100);
        let first = ledger.book(80);
        assert!(first.is_some() && ledger.book(50).is_none());
        ledger.quota.grow(60);
        ledger.adjust(60, 0);
        assert_eq!(ledger.quota.bytes(), 70);
        let second = ledger.book(50);
        assert_eq!((second.is_some(), ledger.quota.bytes(), ledger.take(60)), (true, 40, false));
        drop(second);
        assert_eq!((ledger.quota.bytes(), ledger.take(60)), (70, true));
    }

    #[test]
    fn an_instance_larger_than_the_node_runs_alone() {
        let ledger = ledger(100);
        let large = ledger.book(500);
        assert!(large.is_some() && ledger.book(1).is_none());
        drop(large);
        assert!(ledger.book(100).is_some());
    }

    #[test]
    fn no_limit_is_lowered_that_could_leave_all_instances_waiting() {
        let ledger = ledger(100);
        let lower = |cgroup, full_bytes: u64, limit_bytes| {
            let reclaimed = Arc::new(AtomicU64::new(0));
            let lower = || reclaimed.store(full_bytes - limit_bytes, SeqCst);
            ledger.lower_if_safe((cgroup, full_bytes, &reclaimed), limit_bytes, lower)?;
            Some(reclaimed)
        };
        let large = lower(1, 80, 10).unwrap();
        assert!(lower(2, 30, 20).is_some());
        assert!(lower(3, 30, 1).is_none(), "the large one could not grow");
        large.store(0, SeqCst);
        assert!(lower(3, 30, 1).is_some());
    }
}
