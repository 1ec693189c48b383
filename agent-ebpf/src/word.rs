//! Atomic operations, which `core` lacks for BPF or LLVM cannot compile for it.

use core::intrinsics::{AtomicOrdering, atomic_cxchg};
use core::sync::atomic::AtomicU64;

pub trait Word {
    fn read(&self) -> u64;
    fn write(&self, value: u64);
    /// Compare-and-swap, which kernels have from 5.12 on.
    fn replace(&self, old: u64, new: u64) -> bool;
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn read(&self) -> u64 {
        // SAFETY: the pointer comes from a live atomic, and BPF reads an aligned word whole.
        unsafe { self.as_ptr().read_volatile() }
    }

    #[inline(always)]
    fn write(&self, value: u64) {
        // SAFETY: the pointer comes from a live atomic, and BPF writes an aligned word whole.
        unsafe { self.as_ptr().write_volatile(value) }
    }

    #[inline(always)]
    fn replace(&self, old: u64, new: u64) -> bool {
        const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
        // SAFETY: the pointer comes from a live atomic.
        unsafe { atomic_cxchg::<u64, ORDER, ORDER>(self.as_ptr(), old, new) }.1
    }
}
