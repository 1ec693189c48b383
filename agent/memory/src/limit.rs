//! An instance's memory limit, and the store's part of it.
//!
//! The guard's thread raises limits, and must never wait for a slower thread. So there is no lock:
//! a lowering that meets a raise undoes itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use levada_cgroup::Memory;
use levada_store::Quota;

use crate::footprint::Lowered;

pub(crate) struct Limit {
    pub cgroup: Arc<Memory>,
    quota: Arc<Quota>,
    /// The part of the instance's memory that the store has been given.
    reclaimed_bytes: AtomicU64,
    /// The usage at which the limit should be raised again, or 0 while it is not lowered.
    warning_bytes: AtomicU64,
    /// Counts the calls of `restore`.
    restores: AtomicU64,
    /// True if the instance has grown during this call, whose peak is not known yet.
    pub has_grown: AtomicBool,
}

impl Limit {
    pub fn new(cgroup: Arc<Memory>, quota: Arc<Quota>) -> Self {
        let (reclaimed_bytes, warning_bytes, restores, has_grown) = Default::default();
        Self { cgroup, quota, reclaimed_bytes, warning_bytes, restores, has_grown }
    }

    pub fn reclaimed_bytes(&self) -> u64 {
        self.reclaimed_bytes.load(SeqCst)
    }

    pub fn is_past_warning(&self) -> bool {
        let warning = self.warning_bytes.load(SeqCst);
        warning > 0 && self.cgroup.usage().is_ok_and(|usage| usage > warning)
    }

    /// Lowers the limit, and gives the store `reclaimed_bytes` in all. One thread at a time may do
    /// so. If this returns false, the caller must `restore`.
    pub fn lower(&self, wanted: Lowered, reclaimed_bytes: u64) -> bool {
        let restores = self.restores.load(SeqCst);
        if self.has_grown.load(SeqCst) || self.cgroup.lower(wanted.limit_bytes).is_err() {
            return false;
        }
        self.warning_bytes.store(wanted.warning_bytes, SeqCst);
        let more = reclaimed_bytes.saturating_sub(self.reclaimed_bytes());
        self.quota.grow(more);
        self.reclaimed_bytes.fetch_add(more, SeqCst);
        self.restores.load(SeqCst) == restores && !self.has_grown.load(SeqCst)
    }

    /// Raises the limit because the function is about to reach it.
    pub fn grow(&self) {
        self.has_grown.store(true, SeqCst);
        self.restore();
    }

    /// Raises the limit, and only then takes the store's part back. After a failure, the manager
    /// tries again when it finds the instance past its warning.
    pub fn restore(&self) {
        if self.cgroup.restore().is_ok() {
            self.warning_bytes.store(0, SeqCst);
            self.restores.fetch_add(1, SeqCst);
            self.quota.shrink(self.reclaimed_bytes.swap(0, SeqCst));
        }
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        self.quota.shrink(*self.reclaimed_bytes.get_mut());
    }
}
