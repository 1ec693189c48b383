//! Bytes, on the heap or in the memory that the agent lends.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::MmapRaw;

pub(crate) struct Mapping {
    pub number: u32,
    pub memory: MmapRaw,
}

#[derive(Clone)]
pub(crate) enum Place {
    Heap(Arc<Vec<u8>>),
    /// A mapping, and how many of its first bytes are in use.
    Shared(Arc<Mapping>, usize),
}

/// Bytes in arguments or in a result. Large ones are shared memory, and a clone copies nothing.
///
/// They may be kept after the call, but Levada cannot reuse that memory meanwhile.
#[derive(Clone)]
pub struct Bytes(pub(crate) Place);

/// Memory to write a result in, from [`Call::buffer`](crate::Call::buffer). As [`Bytes`] it passes
/// on with no copy.
pub struct Buffer(pub(crate) Place);

impl Buffer {
    /// Keeps only the first `length` bytes, if there are more.
    pub fn truncate(&mut self, length: usize) {
        match &mut self.0 {
            Place::Heap(bytes) => Arc::make_mut(bytes).truncate(length),
            Place::Shared(_, own) => *own = length.min(*own),
        }
    }
}

impl Place {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            // SAFETY: `length` is within the mapping, and the agent lets nobody write to a buffer
            // while this instance reports that it holds it.
            Self::Shared(mapping, length) => unsafe {
                std::slice::from_raw_parts(mapping.memory.as_ptr(), *length)
            },
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Place::Heap(bytes) => Arc::make_mut(bytes).as_mut_slice(),
            // SAFETY: a granted buffer is writable, and is in this one `Buffer` and no `Bytes`.
            Place::Shared(mapping, length) => unsafe {
                std::slice::from_raw_parts_mut(mapping.memory.as_mut_ptr(), *length)
            },
        }
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self(buffer.0)
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Place::Heap(bytes.into()))
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}
