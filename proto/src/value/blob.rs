use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;

/// Bytes that the store holds. They are released when the last `Blob` of them is dropped.
pub trait Stored: Any + Send + Sync {
    fn bytes(&self) -> &[u8];
}

/// Immutable bytes, on the heap or in the store.
#[derive(Clone)]
pub enum Blob {
    Heap(Bytes),
    Stored(Arc<dyn Stored>),
}

impl Blob {
    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Stored(_))
    }

    /// The store's own handle, if it is a `T`.
    pub fn stored_as<T: Stored>(&self) -> Option<&T> {
        match self {
            Self::Stored(stored) => (&**stored as &dyn Any).downcast_ref(),
            Self::Heap(_) => None,
        }
    }

    /// Equal for clones, so that bytes which stand in many places can be copied once.
    pub fn identity(&self) -> (usize, usize) {
        (self.as_ptr().addr(), self.len())
    }

    /// The same memory, for libraries that take `Bytes`.
    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Heap(bytes) => bytes,
            stored => Bytes::from_owner(stored),
        }
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Stored(stored) => stored.bytes(),
        }
    }
}

impl AsRef<[u8]> for Blob {
    fn as_ref(&self) -> &[u8] {
        self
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
