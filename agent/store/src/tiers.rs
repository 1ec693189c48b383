//! Where a stored value can lie, and putting one in the tiers past memory.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use levada_system::blocking;

use crate::allocation::{Allocation, Loan};
use crate::allocator::{Allocator, Tier};
use crate::copies::copy;
use crate::remote::{Object, Remote};

#[derive(Clone)]
pub(crate) enum Location {
    /// In shared memory or on disk.
    Local(Arc<Allocation>),
    Remote(Arc<Object>),
}

impl Location {
    pub fn tier(&self) -> Tier {
        match self {
            Self::Local(allocation) => allocation.tier(),
            Self::Remote(_) => Tier::Remote,
        }
    }
}

pub(crate) struct Tiers {
    pub allocator: Arc<Allocator>,
    pub remote: Option<Arc<Remote>>,
}

impl Tiers {
    /// Puts bytes on disk, or else in the remote store.
    pub async fn put_beyond_memory(&self, bytes: Bytes) -> Result<Location, String> {
        let on_disk = async {
            let allocation = Allocation::on_disk(&self.allocator, bytes.len()).await?;
            allocation.write_to_disk(bytes.clone(), 0).await.map(|()| allocation)
        };
        match on_disk.await {
            Ok(allocation) => Ok(Location::Local(Arc::new(allocation))),
            Err(error) => self.put_remote(no_room(bytes.len(), &error), async { Ok(bytes) }).await,
        }
    }

    /// Copies the start of a buffer to the disk a chunk at a time, or else whole to the remote
    /// store.
    pub async fn spill(&self, loan: Loan, length: usize) -> Result<Location, String> {
        let on_disk = async {
            let (allocation, mut offset) = (Allocation::on_disk(&self.allocator, length).await?, 0);
            while offset < length {
                let chunk = loan.read_chunk(offset, length).await?;
                let end = offset + chunk.len();
                allocation.write_to_disk(chunk, std::mem::replace(&mut offset, end)).await?;
            }
            Ok(allocation)
        };
        match on_disk.await {
            Ok(allocation) => Ok(Location::Local(Arc::new(allocation))),
            Err(error) => {
                let allocator = self.allocator.clone();
                let read =
                    move || loan.borrow(length).map_or_else(|| copy(&allocator, &loan, length), Ok);
                self.put_remote(no_room(length, &error), blocking(read)).await
            }
        }
    }

    /// Puts bytes in the remote store. `no_room` says why the other tiers could not take them.
    async fn put_remote(
        &self,
        no_room: String,
        bytes: impl Future<Output = io::Result<Bytes>>,
    ) -> Result<Location, String> {
        let Some(remote) = &self.remote else { return Err(no_room) };
        let put = async { remote.put(bytes.await.map_err(|error| error.to_string())?).await };
        let object = put.await.map_err(|why| format!("{no_room}, and {why}"))?;
        Ok(Location::Remote(Arc::new(object)))
    }
}

pub(crate) fn no_room(length: usize, disk: &io::Error) -> String {
    format!(
        "the store has no room for {length} bytes: they are over its quota, and the disk cannot take them ({disk})"
    )
}
