//! Bytes inside a value.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::ValueError;

/// Bytes that the store holds, in any of its tiers. They are released when the last `Blob` of them
/// is dropped.
pub trait Stored: Any + Send + Sync {
    fn length(&self) -> usize;

    /// Reads all the bytes, which never change afterwards. Blocks. An error is a sentence for
    /// people.
    fn read(&self) -> Result<Bytes, String>;

    /// Does what `read` does, but the bytes hold on to no part of the store.
    fn copy(&self) -> Result<Bytes, String> {
        self.read().map(|bytes| Bytes::copy_from_slice(&bytes))
    }
}

/// Immutable bytes, on the heap or in the store.
#[derive(Clone)]
pub enum Blob {
    Heap(Bytes),
    Stored(Arc<dyn Stored>),
}

impl Blob {
    pub fn len(&self) -> usize {
        match self {
            Self::Heap(bytes) => bytes.len(),
            Self::Stored(stored) => stored.length(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Stored(_))
    }

    /// Returns the store's own handle, if it is a `T`.
    pub fn stored_as<T: Stored>(&self) -> Option<Arc<T>> {
        match self {
            Self::Stored(stored) => (stored.clone() as Arc<dyn Any + Send + Sync>).downcast().ok(),
            Self::Heap(_) => None,
        }
    }

    /// Returns a key that is equal for clones, so that bytes which stand in many places can be
    /// copied once.
    pub fn identity(&self) -> (usize, usize) {
        match self {
            Self::Heap(bytes) => (bytes.as_ptr().addr(), bytes.len()),
            Self::Stored(stored) => (Arc::as_ptr(stored).addr(), stored.length()),
        }
    }

    /// Returns the bytes. It blocks if they are stored.
    pub fn contents(&self) -> Result<Bytes, ValueError> {
        match self {
            Self::Heap(bytes) => Ok(bytes.clone()),
            Self::Stored(stored) => stored.read().map_err(ValueError::Unreadable),
        }
    }

    /// Returns a copy that holds on to nothing of the store, and to no larger message. Blocks.
    pub fn detached(&self) -> Result<Self, ValueError> {
        match self {
            Self::Heap(bytes) => Ok(bytes.to_vec().into()),
            Self::Stored(stored) => stored.copy().map(Self::Heap).map_err(ValueError::Unreadable),
        }
    }
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Heap(bytes.into())
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}
