//! Counts the bytes of values on the agent's heap against a limit.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

#[derive(Clone, Default)]
pub(crate) struct HeapCount(Arc<AtomicU64>);

impl HeapCount {
    pub fn bytes(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn has_room(&self, length: usize, limit_bytes: u64) -> bool {
        self.bytes() + length as u64 <= limit_bytes
    }

    /// Counts the bytes until their last clone is dropped.
    pub fn count(&self, bytes: Bytes) -> Bytes {
        self.0.fetch_add(bytes.len() as u64, Relaxed);
        Bytes::from_owner(Counted { bytes, count: self.clone() })
    }
}

struct Counted {
    bytes: Bytes,
    count: HeapCount,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.count.0.fetch_sub(self.bytes.len() as u64, Relaxed);
    }
}
