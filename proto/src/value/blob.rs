use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::{Value, ValueError, postpone};

/// Bytes that the store holds, in any of its tiers. They are released when the last `Blob` of them
/// is dropped. An error is a sentence.
pub trait Stored: Any + Send + Sync {
    fn length(&self) -> usize;

    /// None if reading them would mean waiting.
    fn at_hand(&self) -> Option<Result<Bytes, String>>;

    /// Blocks.
    fn read(&self) -> Result<Bytes, String>;

    /// Blocks, and from then on they are at hand.
    fn fetch(&self);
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

    /// The store's own handle, if it is a `T`.
    pub fn stored_as<T: Stored>(&self) -> Option<Arc<T>> {
        match self {
            Self::Stored(stored) => (stored.clone() as Arc<dyn Any + Send + Sync>).downcast().ok(),
            Self::Heap(_) => None,
        }
    }

    /// Equal for clones, so that bytes which stand in many places can be copied once.
    pub fn identity(&self) -> (usize, usize) {
        match self {
            Self::Heap(bytes) => (bytes.as_ptr().addr(), bytes.len()),
            Self::Stored(stored) => (Arc::as_ptr(stored).addr(), stored.length()),
        }
    }

    pub fn is_at_hand(&self) -> bool {
        !matches!(self, Self::Stored(stored) if stored.at_hand().is_none())
    }

    /// Blocks if they are on disk or further away, or is postponed where that is not allowed.
    pub fn contents(&self) -> Result<Bytes, ValueError> {
        match self {
            Self::Heap(bytes) => Ok(bytes.clone()),
            Self::Stored(stored) => match stored.at_hand() {
                None if postpone::postpones(&Value::Bytes(self.clone())) => {
                    Err(ValueError::Postponed)
                }
                near => near.unwrap_or_else(|| stored.read()).map_err(ValueError::Unreadable),
            },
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
