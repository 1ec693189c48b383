//! The agent's own copies of large values, for outputs and records. They lie on the heap up to a
//! limit, and past that in unnamed files, which the agent maps.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;

use crate::allocation::{DISK_CHUNK_BYTES, Loan};
use crate::allocator::{Allocator, Reservation};
use crate::buffer::map_file;

/// Copies a loan's first bytes. Blocks.
pub(crate) fn copy(allocator: &Arc<Allocator>, loan: &Loan, length: usize) -> io::Result<Bytes> {
    let starts = (0..length).step_by(DISK_CHUNK_BYTES);
    let chunks = starts.map(|start| loan.copy(start..length.min(start + DISK_CHUNK_BYTES)));
    match copy_if_heap_is_full(allocator, length, chunks) {
        Some(mapped) => Ok(mapped),
        None => Ok(allocator.copies.count(loan.copy(0..length)?.into())),
    }
}

/// Counts bytes that are on the heap already, or else moves them to a file. Blocks.
pub(crate) fn keep(allocator: &Arc<Allocator>, bytes: Bytes) -> Bytes {
    let mapped = copy_if_heap_is_full(allocator, bytes.len(), [Ok(&bytes)]);
    mapped.unwrap_or_else(|| allocator.copies.count(bytes))
}

/// Returns None if the heap has room. It does so too if the disk has none, since that must not cost
/// a run its result.
fn copy_if_heap_is_full(
    allocator: &Arc<Allocator>,
    length: usize,
    chunks: impl IntoIterator<Item = io::Result<impl AsRef<[u8]>>>,
) -> Option<Bytes> {
    let limit = allocator.options.quota.heap_bytes();
    if length <= DISK_CHUNK_BYTES || allocator.copies.has_room(length, limit) {
        return None;
    }
    let mut reservation = Reservation::new(allocator);
    reservation.grow(length).ok()?;
    let mut file = tempfile::tempfile_in(&allocator.options.spill_dir).ok()?;
    chunks.into_iter().try_for_each(|chunk| file.write_all(chunk?.as_ref())).ok()?;
    let contents = map_file(&file, length).ok()?;
    Some(Bytes::from_owner(OnDisk { contents, _reservation: reservation }))
}

/// A copy in a file, which counts against the disk's limits.
struct OnDisk {
    contents: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for OnDisk {
    fn as_ref(&self) -> &[u8] {
        &self.contents
    }
}
