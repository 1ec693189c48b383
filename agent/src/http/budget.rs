//! A bound on the memory that inputs take, from their upload to the end of their runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// Inputs up to this size always pass, since the number of runs bounds them.
const SMALL_BYTES: u64 = 32 << 10;

pub(crate) struct InputBudget {
    limit_bytes: u64,
    used_bytes: AtomicU64,
}

/// One input's share of the budget, which is released when this is dropped.
pub(super) struct Charge {
    budget: Arc<InputBudget>,
    bytes: AtomicU64,
    refused: AtomicBool,
}

impl InputBudget {
    pub fn new(limit_bytes: u64) -> Arc<Self> {
        Arc::new(Self { limit_bytes, used_bytes: 0.into() })
    }

    pub(super) fn open(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), bytes: 0.into(), refused: false.into() }
    }
}

impl Charge {
    /// Adds to the share, or returns false if the budget has no room. A lone large input always
    /// fits.
    pub fn add(&self, bytes: u64) -> bool {
        let (own, used) =
            (self.bytes.load(Ordering::Relaxed), self.budget.used_bytes.load(Ordering::Relaxed));
        let fits = own + bytes <= SMALL_BYTES
            || used == counted(own)
            || used + bytes <= self.budget.limit_bytes;
        match fits {
            true => self.set(own + bytes),
            false => self.refused.store(true, Ordering::Relaxed),
        }
        fits
    }

    pub fn set(&self, bytes: u64) {
        self.budget.used_bytes.fetch_add(counted(bytes), Ordering::Relaxed);
        self.budget
            .used_bytes
            .fetch_sub(counted(self.bytes.swap(bytes, Ordering::Relaxed)), Ordering::Relaxed);
    }

    pub fn was_refused(&self) -> bool {
        self.refused.load(Ordering::Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

fn counted(bytes: u64) -> u64 {
    if bytes > SMALL_BYTES { bytes } else { 0 }
}
