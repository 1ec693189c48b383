//! The tiers past memory, and moving values there when the quota shrinks.

use std::io;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::cell::Place;
use super::{Buffer, Lease, Store};

/// Left to the journal: this much, or on a small disk one part in this many.
const KEPT_FREE_BYTES: u64 = 1 << 30;
const KEPT_FREE_SHARE: u64 = 20;

impl Store {
    /// Its blocks are allocated, so that an instance that writes to it cannot meet a full disk.
    pub(super) async fn lease_disk(self: &Arc<Self>, length: usize) -> io::Result<Lease> {
        let disk = rustix::fs::statvfs(&self.options.spill_dir)?;
        let kept_free =
            (disk.f_blocks.saturating_mul(disk.f_frsize) / KEPT_FREE_SHARE).min(KEPT_FREE_BYTES);
        // Some file systems give no sizes.
        if disk.f_blocks > 0
            && disk.f_bavail.saturating_mul(disk.f_frsize) < kept_free.saturating_add(length as u64)
        {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        let buffer = {
            let (state, options) = (&mut *self.state.lock(), &self.options);
            if state.spilled_bytes.saturating_add(length as u64) > options.max_spilled_bytes {
                return Err(io::Error::other("it would go over --spill-limit"));
            } else if state.buffers >= options.max_buffers {
                return Err(io::Error::other("too many files are open"));
            }
            let buffer = state.add_buffer(|id| Buffer::on_disk(id, length, &options.spill_dir))?;
            state.spilled_bytes += length as u64;
            buffer
        };
        let lease = Lease::new(self.clone(), buffer, length, None);
        self.options.disk.allocate(&lease.buffer.file, length as u64).await.map(|()| lease)
    }

    pub(super) async fn put_beyond_memory(self: &Arc<Self>, bytes: Bytes) -> Result<Place, String> {
        let on_disk = async {
            let lease = self.lease_disk(bytes.len()).await?;
            self.options.disk.write(&lease.buffer.file, bytes.clone(), 0).await.map(|()| lease)
        };
        let disk_error = match on_disk.await {
            Ok(lease) => return Ok(Place::Here(Arc::new(lease))),
            Err(error) => error,
        };
        let remote =
            self.options.remote.as_ref().ok_or_else(|| no_room(bytes.len(), &disk_error))?;
        let length = bytes.len();
        let object = remote
            .put(bytes)
            .await
            .map_err(|why| format!("{}, and {why}", no_room(length, &disk_error)))?;
        Ok(Place::Remote(Arc::new(object)))
    }

    /// Spills the largest values first. Those that are lent wait for a later ring of the bell.
    pub(super) async fn keep_within_quota(self: Arc<Self>) {
        let mut has_warned = false;
        loop {
            self.options.quota.bell.notified().await;
            let cells: Vec<Weak<_>> = self.state.lock().cells.values().rev().cloned().collect();
            let mut cells = cells.iter().filter_map(Weak::upgrade);
            while self.is_over_quota() {
                self.free_idle(&mut self.state.lock(), |_| true);
                let Some(cell) = cells.next().filter(|_| self.is_over_quota()) else { break };
                let spilled = cell.spill().await;
                if let (Err(why), false) =
                    (&spilled, std::mem::replace(&mut has_warned, spilled.is_err()))
                {
                    tracing::warn!("the store stays over its quota: {why}");
                }
                if spilled.is_err() {
                    break;
                }
            }
        }
    }
}

pub(super) fn no_room(length: usize, disk: &io::Error) -> String {
    format!(
        "the store has no room for {length} bytes: they are over its quota, and the disk cannot take them ({disk})"
    )
}
