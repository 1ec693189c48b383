//! The store as one version of a workflow uses it: putting values in, and getting them out.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use levada_proto::Blob;
use levada_proto::limits::INLINE_BYTES;
use levada_system::blocking;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::cell::Place;
use super::spill::no_room;
use super::{Cell, Lease, Loan, Store, Writer};
use levada_system::blocking_if_large;

/// Between the network and the disk, a value passes through memory this much at a time.
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Pool {
    pub(super) store: Arc<Store>,
    pub(super) id: u64,
}

/// A value, ready to be read.
/// Of a value on its way to the remote store.
const MAX_HEAP_BYTES: usize = 2 << 30;

pub(crate) enum Opened {
    Bytes(Bytes),
    /// It starts the loan's buffer.
    Buffer(Loan, usize),
}

impl Pool {
    /// A buffer for an instance to write. With None, the instance sends the bytes instead.
    pub async fn grant(&self, instance: u64, length: usize) -> Option<Loan> {
        let in_memory = match length {
            0 => return None,
            _ if self.can_lend(length) => {
                self.store.lease_memory(self.id, Writer::Instance(instance), length).await
            }
            _ => None,
        };
        let lease = match in_memory {
            Some(lease) => lease,
            None => self.store.lease_disk(length).await.ok()?,
        };
        Some(Loan::new(Arc::new(lease)))
    }

    /// What an instance wrote at the start of a granted buffer. None if that is more than it holds.
    pub fn written(&self, Loan(lease): &Loan, length: usize) -> Option<Blob> {
        let blob = Cell::blob(&self.store, self.id, length, Place::Here(lease.clone()));
        match length {
            _ if length > lease.length => None,
            // Small values are always on the heap, where messages can take them in.
            ..=INLINE_BYTES => Some(blob.contents().ok()?.to_vec().into()),
            _ => Some(blob),
        }
    }

    /// Takes large bytes off the heap, so that they count, and need not be copied for each reader.
    pub async fn adopt(&self, bytes: Bytes) -> Result<Blob, String> {
        let length = bytes.len();
        if length <= INLINE_BYTES {
            return Ok(Blob::Heap(bytes));
        }
        match self.store.lease_memory(self.id, Writer::Agent, length).await {
            Some(mut lease) => {
                let copy = move || {
                    lease.bytes_mut().expect("it is in memory").copy_from_slice(&bytes);
                    lease
                };
                Ok(self.hold(blocking_if_large(length as u64, copy).await))
            }
            None if self.is_out_of_files() => Ok(Blob::Heap(bytes)),
            None => Ok(Cell::blob(
                &self.store,
                self.id,
                length,
                self.store.put_beyond_memory(bytes).await?,
            )),
        }
    }

    /// Reads a value from a peer straight into its tier. The stream is past it even if none has room.
    pub async fn receive(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        length: usize,
    ) -> io::Result<Result<Blob, String>> {
        if let Some(mut lease) = self.store.lease_memory(self.id, Writer::Agent, length).await {
            stream.read_exact(lease.bytes_mut().expect("it is in memory")).await?;
            return Ok(Ok(self.hold(lease)));
        }
        let mut on_disk = self.store.lease_disk(length).await;
        let has_other_tier = self.store.options.remote.is_some() || self.is_out_of_files();
        if on_disk.is_err() && has_other_tier && length <= MAX_HEAP_BYTES {
            let mut bytes = vec![0; length];
            stream.read_exact(&mut bytes).await?;
            return Ok(self.adopt(bytes.into()).await);
        }
        for offset in (0..length).step_by(CHUNK_BYTES) {
            let mut chunk = vec![0; CHUNK_BYTES.min(length - offset)];
            stream.read_exact(&mut chunk).await?;
            if let Ok(lease) = on_disk {
                let written = self
                    .store
                    .options
                    .disk
                    .write(&lease.buffer.file, chunk.into(), offset as u64)
                    .await;
                on_disk = written.map(|()| lease);
            }
        }
        Ok(on_disk.map(|lease| self.hold(lease)).map_err(|error| no_room(length, &error)))
    }

    /// For an instance: a buffer only if it is this pool's own.
    pub async fn lend(&self, blob: &Blob) -> Result<Opened, String> {
        match blob.stored_as::<Cell>() {
            Some(cell) if cell.pool != self.id => {
                let blob = blob.clone();
                blocking(move || blob.contents())
                    .await
                    .map(Opened::Bytes)
                    .map_err(|error| error.to_string())
            }
            Some(cell) if !self.can_lend(blob.len()) => {
                // If it cannot, lending it as it is takes no more memory than it has now.
                _ = cell.spill().await;
                open(blob).await
            }
            _ => open(blob).await,
        }
    }

    /// Changes whenever a buffer has been freed.
    pub fn freed(&self) -> u64 {
        self.store.freed.load(Ordering::Relaxed)
    }

    fn hold(&self, lease: Lease) -> Blob {
        Cell::blob(&self.store, self.id, lease.length, Place::Here(Arc::new(lease)))
    }

    fn can_lend(&self, length: usize) -> bool {
        let lent = self.store.lent_bytes.load(Ordering::Relaxed);
        lent.saturating_add(length as u64) <= self.store.options.quota.lendable_bytes
    }

    fn is_out_of_files(&self) -> bool {
        self.store.state.lock().buffers >= self.store.options.max_buffers
    }
}

pub(crate) async fn open(blob: &Blob) -> Result<Opened, String> {
    match blob.stored_as::<Cell>().map(|cell| cell.place_to_read()) {
        None => blob.contents().map(Opened::Bytes).map_err(|error| error.to_string()),
        Some(Place::Here(lease)) => Ok(Opened::Buffer(Loan::new(lease), blob.len())),
        Some(Place::Remote(object)) => object.get().await.map(Opened::Bytes),
    }
}

impl Opened {
    /// From memory with no copy, and from disk a chunk at a time.
    pub async fn send(self, stream: &mut quinn::SendStream) -> io::Result<()> {
        let (loan, length) = match self {
            Self::Bytes(bytes) => return Ok(stream.write_chunk(bytes).await?),
            Self::Buffer(loan, length) => match loan.into_bytes(length) {
                Ok(bytes) => return Ok(stream.write_chunk(bytes).await?),
                Err(on_disk) => (on_disk, length),
            },
        };
        for offset in (0..length).step_by(CHUNK_BYTES) {
            let chunk = loan.0.store.options.disk.read(
                &loan.buffer().file,
                CHUNK_BYTES.min(length - offset),
                offset as u64,
            );
            stream.write_chunk(chunk.await?.into()).await?;
        }
        Ok(())
    }
}
