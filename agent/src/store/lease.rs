//! The use of a buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use super::{Buffer, Class, Store, Tier};

/// Gives its buffer back when it is dropped.
pub(crate) struct Lease {
    pub(super) store: Arc<Store>,
    pub buffer: Arc<Buffer>,
    pub(super) length: usize,
    /// For shared memory: what it can be used for next, and how much of it has pages.
    reuse: Option<(Class, usize)>,
    loans: AtomicUsize,
}

impl Lease {
    pub(super) fn new(
        store: Arc<Store>,
        buffer: Arc<Buffer>,
        length: usize,
        reuse: Option<(Class, usize)>,
    ) -> Self {
        let lease = Self { store, buffer, length, reuse, loans: 0.into() };
        lease.store.live(lease.tier()).add(length as i64);
        lease
    }

    pub(super) fn tier(&self) -> Tier {
        if self.buffer.is_in_memory() { Tier::Memory } else { Tier::Disk }
    }

    pub(super) fn is_lent(&self) -> bool {
        self.loans.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.store.live(self.tier()).sub(self.length as i64);
        self.store.give_back(self.buffer.clone(), self.reuse);
    }
}

/// A lease that an instance or a transfer is using, so that spilling it would free nothing.
pub(crate) struct Loan(pub(super) Arc<Lease>);

impl Loan {
    pub(super) fn new(lease: Arc<Lease>) -> Self {
        if lease.loans.fetch_add(1, Ordering::Relaxed) == 0 && lease.buffer.is_in_memory() {
            lease.store.lent_bytes.fetch_add(lease.length as u64, Ordering::Relaxed);
        }
        Self(lease)
    }

    pub fn buffer(&self) -> &Arc<Buffer> {
        &self.0.buffer
    }

    /// Its first bytes with no copy, or itself again if it is on disk.
    pub(super) fn into_bytes(self, length: usize) -> Result<Bytes, Self> {
        if self.0.buffer.is_in_memory() {
            Ok(Bytes::from_owner(self).slice(..length))
        } else {
            Err(self)
        }
    }
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes().unwrap_or_default()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let lease = &self.0;
        if lease.loans.fetch_sub(1, Ordering::Relaxed) == 1 && lease.buffer.is_in_memory() {
            lease.store.lent_bytes.fetch_sub(lease.length as u64, Ordering::Relaxed);
        }
    }
}
