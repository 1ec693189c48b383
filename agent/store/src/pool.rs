//! The store as one version of a workflow uses it: putting values in, and getting them out.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use levada_proto::limits::INLINE_BYTES;
use levada_proto::value::Part;
use levada_proto::{Blob, Value};
use levada_system::{blocking, blocking_if_large};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::allocation::{Allocation, DISK_CHUNK_BYTES, Loan};
use crate::allocator::Allocator;
use crate::buffer::{Fill, Writer};
use crate::tiers::{Location, no_room};
use crate::upload::Upload;
use crate::value::{StoredValue, Values};

/// The largest value that may pass through the heap on its way to the remote store.
const MAX_HEAP_BYTES: usize = 2 << 30;
/// The largest copy that is made on the caller's thread.
const QUICK_COPY_BYTES: usize = 1 << 20;
/// The most JSON that stays parsed, where its tree is not counted.
const PARSED_BYTES: u64 = 256;

#[derive(Clone)]
pub struct BufferPool {
    values: Arc<Values>,
    id: u64,
}

/// A value, ready to be read.
pub enum Opened {
    Bytes(Bytes),
    /// That many bytes at the start of the loan's buffer.
    Buffer(Loan, usize),
}

impl BufferPool {
    pub(crate) fn new(values: Arc<Values>) -> Self {
        Self { id: values.next_serial(), values }
    }

    /// Returns a buffer for an instance to write. If there is none, the instance sends the bytes
    /// instead.
    pub async fn grant(&self, instance: u64, length: usize, fill: Fill) -> Option<Loan> {
        let in_memory = match length {
            0 => return None,
            _ if self.can_lend(length) => {
                self.allocate(Writer::Instance(instance, fill), length).await
            }
            _ => None,
        };
        let allocation = match in_memory {
            Some(allocation) => allocation,
            None => Allocation::on_disk(self.allocator(), length).await.ok()?,
        };
        Some(Loan::new(Arc::new(allocation)))
    }

    /// Returns what an instance wrote at the start of a granted buffer. None if `length` is more
    /// than the buffer holds.
    pub fn written(&self, loan @ Loan(allocation): &Loan, length: usize) -> Option<Blob> {
        match length {
            _ if length > allocation.length => None,
            // Small values are always on the heap, where messages can take them in.
            ..=INLINE_BYTES => loan.copy(0..length).ok().map(Blob::from),
            _ => Some(self.values.add(self.id, length, Location::Local(allocation.clone()))),
        }
    }

    /// Puts bytes in the store, so that they count against its quota. Large ones leave the heap,
    /// and need not be copied for each reader.
    pub async fn adopt(&self, bytes: Bytes) -> Result<Blob, String> {
        let length = bytes.len();
        if length <= INLINE_BYTES {
            return self.values.small.keep(&self.values.tiers, bytes).await.map(Blob::Heap);
        }
        match self.allocate(Writer::Agent, length).await {
            Some(mut allocation) => {
                let copy = move || {
                    allocation.bytes_mut().copy_from_slice(&bytes);
                    allocation
                };
                Ok(self.add(if length <= QUICK_COPY_BYTES { copy() } else { blocking(copy).await }))
            }
            None if self.allocator().is_out_of_files() => Ok(Blob::Heap(bytes)),
            None => {
                let location = self.values.tiers.put_beyond_memory(bytes).await?;
                Ok(self.values.add(self.id, length, location))
            }
        }
    }

    /// Puts a parsed value's JSON in the store as text, unless there is little of it.
    pub async fn adopt_value(&self, value: Value) -> Result<Value, String> {
        let text_bytes = value.weight().text_bytes;
        if text_bytes <= PARSED_BYTES {
            return Ok(value);
        }
        let mut parts = blocking_if_large(text_bytes, move || value.to_parts()).await;
        if let Some(Part { blob, .. }) = parts.first_mut()
            && let Blob::Heap(text) = blob
        {
            *blob = self.adopt(std::mem::take(text)).await?;
        }
        Value::from_parts(parts).map_err(|error| error.to_string())
    }

    /// Returns true if the disk could take a value of that length now.
    pub fn has_room_on_disk(&self, length: usize) -> bool {
        let allocator = self.allocator();
        allocator.could_reserve_on_disk(length) && !allocator.is_out_of_files()
    }

    /// Begins a value that goes to the disk as it arrives.
    pub fn upload(&self) -> io::Result<Upload> {
        Upload::begin(self.values.clone(), self.id)
    }

    /// Reads a value from a stream straight into its tier. The value is consumed even if no tier
    /// has room.
    pub async fn receive(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        length: usize,
    ) -> io::Result<Result<Blob, String>> {
        if length <= INLINE_BYTES {
            let mut bytes = vec![0; length];
            stream.read_exact(&mut bytes).await?;
            return Ok(self.adopt(bytes.into()).await);
        }
        if let Some(mut allocation) = self.allocate(Writer::Agent, length).await {
            stream.read_exact(allocation.bytes_mut()).await?;
            return Ok(Ok(self.add(allocation)));
        }
        let mut on_disk = Allocation::on_disk(self.allocator(), length).await;
        let has_other_tier =
            self.values.tiers.remote.is_some() || self.allocator().is_out_of_files();
        if on_disk.is_err() && has_other_tier && length <= MAX_HEAP_BYTES {
            let mut bytes = vec![0; length];
            stream.read_exact(&mut bytes).await?;
            return Ok(self.adopt(bytes.into()).await);
        }
        for offset in (0..length).step_by(DISK_CHUNK_BYTES) {
            let mut chunk = vec![0; DISK_CHUNK_BYTES.min(length - offset)];
            stream.read_exact(&mut chunk).await?;
            if let Ok(allocation) = on_disk {
                on_disk = allocation.write_to_disk(chunk.into(), offset).await.map(|()| allocation);
            }
        }
        Ok(on_disk.map(|allocation| self.add(allocation)).map_err(|error| no_room(length, &error)))
    }

    /// Opens a value for an instance, which gets a buffer only if the value belongs to this pool.
    pub async fn lend(&self, blob: &Blob) -> Result<Opened, String> {
        match blob.stored_as::<StoredValue>() {
            Some(value) if value.pool != self.id => {
                let blob = blob.clone();
                let read = blocking(move || blob.contents()).await;
                read.map(Opened::Bytes).map_err(|error| error.to_string())
            }
            Some(value) if !self.can_lend(blob.len()) => {
                // If it cannot spill, lending it as it is takes no more memory than it has now.
                _ = value.spill().await;
                open(blob).await
            }
            _ => open(blob).await,
        }
    }

    /// Returns a number that changes whenever a buffer has been freed.
    pub fn freed(&self) -> u64 {
        self.allocator().freed.load(Ordering::Relaxed)
    }

    fn allocator(&self) -> &Arc<Allocator> {
        &self.values.tiers.allocator
    }

    async fn allocate(&self, writer: Writer, length: usize) -> Option<Allocation> {
        Allocation::in_memory(self.allocator(), self.id, writer, length).await
    }

    fn add(&self, allocation: Allocation) -> Blob {
        self.values.add(self.id, allocation.length, Location::Local(Arc::new(allocation)))
    }

    fn can_lend(&self, length: usize) -> bool {
        let lent = self.allocator().lent_bytes.load(Ordering::Relaxed);
        lent.saturating_add(length as u64) <= self.allocator().options.quota.lendable_bytes
    }
}

/// Opens a value of any pool for the agent itself.
pub async fn open(blob: &Blob) -> Result<Opened, String> {
    match blob.stored_as::<StoredValue>().map(|value| value.location_to_read()) {
        None => blob.contents().map(Opened::Bytes).map_err(|error| error.to_string()),
        Some(Location::Local(allocation)) => Ok(Opened::Buffer(Loan::new(allocation), blob.len())),
        Some(Location::Remote(object)) => object.get().await.map(Opened::Bytes),
    }
}

impl Opened {
    /// Reads the next piece from `offset` on, or returns None at the end. It holds up no thread.
    pub async fn read_chunk(&self, offset: usize) -> io::Result<Option<Bytes>> {
        match self {
            Self::Bytes(bytes) if offset < bytes.len() => Ok(Some(bytes.slice(offset..))),
            Self::Buffer(loan, length) if offset < *length => {
                loan.read_chunk(offset, *length).await.map(Some)
            }
            _ => Ok(None),
        }
    }
}
