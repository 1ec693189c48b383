//! An instance's memory limit, and the part of its `memory` that others may use.
//!
//! The guard's thread raises limits, and must never wait for a slower thread. So there is no lock:
//! a lowering that meets a raise undoes itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use levada_cgroup::Memory;
use tokio::sync::Notify;

use crate::footprint::Lowered;
use crate::ledger::Booking;

/// Who may use what is taken from an instance's limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lending {
    /// Nobody, as the limit is never lowered.
    Never,
    ToTheStore,
    ToInstancesToo,
}

pub(crate) struct Limit {
    pub cgroup: Arc<Memory>,
    pub booking: Arc<Booking>,
    lending: Lending,
    /// The part of the instance's memory that others have been given.
    reclaimed_bytes: Arc<AtomicU64>,
    /// The usage at which the limit should be raised again, or 0 while it is not lowered.
    warning_bytes: AtomicU64,
    /// Counts the calls of `restore`.
    restores: AtomicU64,
    /// True if the instance has grown during this call, whose peak is not known yet.
    pub has_grown: AtomicBool,
    /// True if its processes have been stopped, as there was no room to grow.
    pub is_paused: AtomicBool,
    /// Notified when the limit moves, or the instance is paused.
    pub changed: Notify,
}

impl Limit {
    pub fn new(cgroup: Arc<Memory>, booking: Arc<Booking>, lending: Lending) -> Self {
        let (reclaimed_bytes, warning_bytes, restores, has_grown, is_paused, changed) =
            Default::default();
        Self {
            cgroup,
            booking,
            lending,
            reclaimed_bytes,
            warning_bytes,
            restores,
            has_grown,
            is_paused,
            changed,
        }
    }

    pub fn reclaimed_bytes(&self) -> u64 {
        self.reclaimed_bytes.load(SeqCst)
    }

    /// Returns what the instance counts for in the ledger.
    pub fn booked_bytes(&self) -> u64 {
        self.booking.full_bytes - self.for_instances(self.reclaimed_bytes())
    }

    pub fn may_be_lowered(&self) -> bool {
        self.lending != Lending::Never
            && !self.has_grown.load(SeqCst)
            && !self.is_paused.load(SeqCst)
    }

    pub fn is_past_warning(&self) -> bool {
        let warning = self.warning_bytes.load(SeqCst);
        warning > 0 && self.cgroup.usage().is_ok_and(|usage| usage > warning)
    }

    /// Lowers the limit, and gives others the rest. One thread at a time may do so. If this returns
    /// false, the caller must `raise`.
    pub fn lower(&self, wanted: Lowered) -> bool {
        let Booking { ledger, full_bytes, .. } = &*self.booking;
        let lower = || {
            let restores = self.restores.load(SeqCst);
            if !self.may_be_lowered() || self.cgroup.lower(wanted.limit_bytes).is_err() {
                return false;
            }
            self.warning_bytes.store(wanted.warning_bytes, SeqCst);
            let more = (full_bytes - wanted.limit_bytes).saturating_sub(self.reclaimed_bytes());
            ledger.quota.grow(more);
            self.reclaimed_bytes.fetch_add(more, SeqCst);
            ledger.adjust(self.for_instances(more), 0);
            self.changed.notify_one();
            self.restores.load(SeqCst) == restores && !self.has_grown.load(SeqCst)
        };
        if self.lending != Lending::ToInstancesToo {
            return lower();
        }
        let instance = (self.cgroup.id(), *full_bytes, &self.reclaimed_bytes);
        ledger.lower_if_safe(instance, wanted.limit_bytes, lower).unwrap_or(false)
    }

    /// Raises the limit because the function is about to reach it.
    pub fn grow(&self) {
        self.has_grown.store(true, SeqCst);
        self.raise();
    }

    /// Raises the limit, or pauses the instance until there is room for that.
    pub fn raise(&self) {
        if !self.restore() {
            self.cgroup.pause();
            self.is_paused.store(true, SeqCst);
            self.changed.notify_one();
        }
    }

    /// Raises the limit, and only then takes the store's part back. Returns false if other
    /// instances have that memory. After any other failure, the manager tries again when it finds
    /// the instance past its warning.
    pub fn restore(&self) -> bool {
        let (ledger, booked) = (&self.booking.ledger, self.for_instances(self.reclaimed_bytes()));
        if !ledger.take(booked) {
            return false;
        }
        let mut returned = 0;
        if self.cgroup.restore().is_ok() {
            self.warning_bytes.store(0, SeqCst);
            self.restores.fetch_add(1, SeqCst);
            returned = self.reclaimed_bytes.swap(0, SeqCst);
        }
        // These differ if another thread has moved the limit meanwhile.
        ledger.adjust(booked, self.for_instances(returned));
        ledger.quota.shrink(returned);
        self.changed.notify_one();
        if self.is_paused.load(SeqCst) {
            // Whoever waits to resume the instance has nothing left to wait for.
            ledger.freed.notify_waiters();
        }
        true
    }

    fn for_instances(&self, reclaimed_bytes: u64) -> u64 {
        if self.lending == Lending::ToInstancesToo { reclaimed_bytes } else { 0 }
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        let (ledger, returned) = (&self.booking.ledger, self.reclaimed_bytes.swap(0, SeqCst));
        ledger.adjust(0, self.for_instances(returned));
        ledger.quota.shrink(returned);
    }
}
