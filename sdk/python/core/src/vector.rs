//! A vector on Python's heap, since the core has no allocator of its own.

use core::ptr::null_mut;
use core::slice;

use crate::ffi;
use crate::object::{Done, Stop};

/// Its first size in bytes, which Python's allocator for small objects still serves.
const FIRST_BYTES: usize = 512;

pub struct Vector<T> {
    start: *mut T,
    length: usize,
    capacity: usize,
}

impl<T> Vector<T> {
    pub const fn new() -> Self {
        Self { start: null_mut(), length: 0, capacity: 0 }
    }

    pub fn length(&self) -> usize {
        self.length
    }

    pub fn as_slice(&self) -> &[T] {
        if self.length == 0 {
            &[]
        } else {
            // SAFETY: that many items have been written.
            unsafe { slice::from_raw_parts(self.start, self.length) }
        }
    }

    pub fn push(&mut self, item: T) -> Done<()> {
        self.reserve(1)?;
        // SAFETY: there is room for it.
        unsafe { self.start.add(self.length).write(item) };
        self.length += 1;
        Ok(())
    }

    /// Takes out the items from `first` on. Those that the caller does not use are leaked.
    pub fn take_from(&mut self, first: usize) -> impl ExactSizeIterator<Item = T> {
        let end = self.length;
        self.length = first.min(end);
        // SAFETY: each has been written, is read once, and is no longer the vector's.
        (self.length..end).map(move |index| unsafe { self.start.add(index).read() })
    }

    #[inline]
    fn reserve(&mut self, more: usize) -> Done<()> {
        if self.capacity - self.length < more { self.grow(more) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self, more: usize) -> Done<()> {
        let capacity =
            (self.length + more).max(2 * self.capacity).max(FIRST_BYTES / size_of::<T>());
        // SAFETY: the pointer is null or Python's, whose memory is aligned for any of our items.
        unsafe {
            let start = ffi::PyMem_Realloc(self.start.cast(), capacity * size_of::<T>());
            if start.is_null() {
                ffi::PyErr_NoMemory();
                return Err(Stop);
            }
            (self.start, self.capacity) = (start.cast(), capacity);
        }
        Ok(())
    }
}

impl Vector<u8> {
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) -> Done<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.reserve(bytes.len())?;
        // SAFETY: there is room for them, and `bytes` cannot borrow from this vector.
        unsafe {
            self.start.add(self.length).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        self.length += bytes.len();
        Ok(())
    }
}

impl<T> Drop for Vector<T> {
    fn drop(&mut self) {
        self.take_from(0).for_each(drop);
        // SAFETY: the pointer is null or Python's.
        unsafe { ffi::PyMem_Free(self.start.cast()) }
    }
}
