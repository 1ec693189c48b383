//! The use of a buffer for one value, and loans of it to readers and writers.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use crate::allocator::{Allocator, Class, Idle, Tier};
use crate::buffer::{Buffer, Fill, Writer, map_file};
use crate::clearing::Clearing;
use crate::disk::read_blocking;

/// The size of the chunks in which a value passes through the heap, to or from the disk.
pub(crate) const DISK_CHUNK_BYTES: usize = 1 << 20;
/// The size of the chunks that are copied from shared memory. The copy is made on the caller's
/// thread, and stays in its cache.
const MEMORY_CHUNK_BYTES: usize = 64 << 10;
/// The size above which fresh memory is mapped on another thread, before the agent writes to it.
const POPULATED_BYTES: usize = 1 << 20;

/// The sole use of a buffer, which goes back to the allocator when this is dropped.
pub(crate) struct Allocation {
    allocator: Arc<Allocator>,
    pub buffer: Arc<Buffer>,
    pub length: usize,
    /// For shared memory, the buffer's class and how many of its bytes have pages. None on disk.
    reuse: Option<(Class, usize)>,
    /// Set until it is ready for use. If it is dropped before that, it needs no other clearing.
    earlier_clearing: Option<Clearing>,
    loans: AtomicUsize,
    /// True for a file that no instance can write or shorten, so that the agent may map it.
    is_agents_file: bool,
}

impl Allocation {
    /// Allocates shared memory. Returns None if that would go over the quota.
    pub async fn in_memory(
        allocator: &Arc<Allocator>,
        pool: u64,
        writer: Writer,
        length: usize,
    ) -> Option<Self> {
        if length as u64 > allocator.options.quota.bytes() {
            return None;
        }
        let class = Class { pool, writer, capacity: length.next_power_of_two() };
        let Idle { buffer, filled, clearing, .. } = allocator.take_in_memory(class, length)?;
        let mut allocation =
            Self::new(allocator, buffer, length, Some((class, filled.max(length))));
        allocation.earlier_clearing = Some(clearing.clone());
        clearing.wait().await;
        if filled < length {
            // Whoever touches a page first is charged for it, and that must not be the function.
            allocation.fill().await.ok()?;
            if writer == Writer::Agent && length > POPULATED_BYTES {
                let buffer = allocation.buffer.clone();
                levada_system::blocking(move || buffer.populate(length)).await;
            }
        }
        allocation.earlier_clearing = None;
        Some(allocation)
    }

    /// Allocates a file with all its blocks, so that an instance that writes it meets no full disk.
    pub async fn on_disk(allocator: &Arc<Allocator>, length: usize) -> io::Result<Self> {
        let buffer = match allocator.take_on_disk(length) {
            Err(_) => {
                allocator.wait_for_disk().await;
                allocator.take_on_disk(length)
            }
            taken => taken,
        };
        let allocation = Self::new(allocator, buffer?, length, None);
        allocation.fill().await.map(|()| allocation)
    }

    /// Takes a buffer on disk that the agent has filled.
    pub fn of_file(allocator: &Arc<Allocator>, buffer: Arc<Buffer>) -> Self {
        let length = buffer.capacity;
        let mut allocation = Self::new(allocator, buffer, length, None);
        allocation.is_agents_file = true;
        allocation
    }

    fn new(
        allocator: &Arc<Allocator>,
        buffer: Arc<Buffer>,
        length: usize,
        reuse: Option<(Class, usize)>,
    ) -> Self {
        let new = Self {
            allocator: allocator.clone(),
            buffer,
            length,
            reuse,
            earlier_clearing: None,
            loans: 0.into(),
            is_agents_file: false,
        };
        allocator.live_bytes(new.tier()).add(length as i64);
        new
    }

    async fn fill(&self) -> io::Result<()> {
        self.allocator.options.disk.allocate(&self.buffer.file, self.length as u64).await
    }

    pub async fn write_to_disk(&self, bytes: Bytes, offset: usize) -> io::Result<()> {
        self.allocator.options.disk.write(&self.buffer.file, bytes, offset as u64).await
    }

    pub fn tier(&self) -> Tier {
        if self.buffer.is_in_memory() { Tier::Memory } else { Tier::Disk }
    }

    pub fn is_lent(&self) -> bool {
        self.loans.load(Ordering::Relaxed) > 0
    }
}

#[expect(unsafe_code)]
impl Allocation {
    /// Returns the bytes, or None unless they are shared memory that the agent writes.
    fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: a buffer has one allocation at a time, and `bytes_mut` borrows that mutably.
        unsafe { self.buffer.bytes(self.length) }
    }

    /// Returns its memory, which must have been allocated for `Writer::Agent`.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: a buffer has one allocation at a time, which is borrowed mutably.
        unsafe { self.buffer.bytes_mut(self.length) }.expect("the agent is its writer")
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.allocator.live_bytes(self.tier()).sub(self.length as i64);
        let Some((class, filled)) = self.reuse else {
            return self.allocator.free_on_disk(self.buffer.clone());
        };
        let clearing = self.earlier_clearing.take().unwrap_or_else(|| match class.writer {
            Writer::Instance(_, Fill::Zeros) => Clearing::begin(&self.buffer, self.length),
            // The agent fills all that it lends.
            Writer::Agent | Writer::Instance(_, Fill::Any) => Clearing::default(),
        });
        self.allocator.give_back(self.buffer.clone(), class, filled, clearing);
    }
}

/// An allocation that an instance or a transfer is using, so that spilling it would free nothing.
pub struct Loan(pub(crate) Arc<Allocation>);

impl Loan {
    pub(crate) fn new(lent: Arc<Allocation>) -> Self {
        if lent.loans.fetch_add(1, Ordering::Relaxed) == 0 && lent.buffer.is_in_memory() {
            lent.allocator.lent_bytes.fetch_add(lent.length as u64, Ordering::Relaxed);
        }
        Self(lent)
    }

    pub fn buffer(&self) -> &Arc<Buffer> {
        &self.0.buffer
    }

    /// Returns its first bytes with no copy, if only the agent can write to them.
    pub(crate) fn borrow(&self, length: usize) -> Option<Bytes> {
        if self.0.is_agents_file {
            let contents = map_file(&self.buffer().file, length).ok()?;
            return Some(Bytes::from_owner(MappedFile { contents, _allocation: self.0.clone() }));
        }
        self.0.bytes().and_then(|_| self.read_memory(0..length))
    }

    /// Copies a range to the heap. It blocks.
    pub(crate) fn copy(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        match self.0.bytes() {
            Some(bytes) => Ok(bytes[range].to_vec()),
            None => self.buffer().copy_out(range.clone()).map_or_else(
                || read_blocking(&self.buffer().file, range.len(), range.start as u64),
                Ok,
            ),
        }
    }

    /// Reads as much of `offset..length` as can be had without holding up the thread.
    pub(crate) async fn read_chunk(&self, offset: usize, length: usize) -> io::Result<Bytes> {
        let most = if self.0.bytes().is_some() { length } else { MEMORY_CHUNK_BYTES };
        if let Some(bytes) = self.read_memory(offset..length.min(offset + most)) {
            return Ok(bytes);
        }
        let (disk, file) = (&self.0.allocator.options.disk, &self.buffer().file);
        disk.read(file, DISK_CHUNK_BYTES.min(length - offset), offset as u64).await.map(Bytes::from)
    }

    /// Borrows a range of shared memory if only the agent can write to it, and else copies it.
    fn read_memory(&self, range: Range<usize>) -> Option<Bytes> {
        match self.0.bytes() {
            Some(_) => Some(Bytes::from_owner(Mapped(Self::new(self.0.clone()))).slice(range)),
            None => self.buffer().copy_out(range).map(Bytes::from),
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let lent = &self.0;
        if lent.loans.fetch_sub(1, Ordering::Relaxed) == 1 && lent.buffer.is_in_memory() {
            lent.allocator.lent_bytes.fetch_sub(lent.length as u64, Ordering::Relaxed);
        }
    }
}

/// A loan of memory that the agent has mapped.
struct Mapped(Loan);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        self.0.0.bytes().unwrap_or_default()
    }
}

/// A file that the agent has mapped, which is not freed meanwhile.
struct MappedFile {
    contents: Bytes,
    _allocation: Arc<Allocation>,
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.contents
    }
}
