//! The agent's own copies of large values, for outputs and records. They lie on the heap up to a
//! limit, and past that in unnamed files, which the agent maps.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;

use crate::allocation::{DISK_CHUNK_BYTES, Loan};
use crate::allocator::Allocator;
use crate::buffer::map_file;

/// Copies a loan's first bytes. Blocks.
pub(crate) fn copy(allocator: &Arc<Allocator>, loan: &Loan, length: usize) -> io::Result<Bytes> {
    let heap = &allocator.copies;
    let is_for_disk =
        length > DISK_CHUNK_BYTES && !heap.has_room(length, allocator.options.quota.heap_bytes());
    match is_for_disk.then(|| copy_to_file(allocator, loan, length)) {
        Some(Ok(mapped)) => Ok(mapped),
        // A full disk must not cost a run its result.
        None | Some(Err(_)) => Ok(heap.count(loan.copy(0..length)?.into())),
    }
}

fn copy_to_file(allocator: &Arc<Allocator>, loan: &Loan, length: usize) -> io::Result<Bytes> {
    allocator.reserve_on_disk(length)?;
    let mut copy = OnDisk { contents: Bytes::new(), allocator: allocator.clone(), length };
    let mut file = tempfile::tempfile_in(&allocator.options.spill_dir)?;
    for start in (0..length).step_by(DISK_CHUNK_BYTES) {
        file.write_all(&loan.copy(start..length.min(start + DISK_CHUNK_BYTES))?)?;
    }
    copy.contents = map_file(&file, length)?;
    Ok(Bytes::from_owner(copy))
}

/// A copy in a file, which counts against the disk's limits.
struct OnDisk {
    contents: Bytes,
    allocator: Arc<Allocator>,
    length: usize,
}

impl AsRef<[u8]> for OnDisk {
    fn as_ref(&self) -> &[u8] {
        &self.contents
    }
}

impl Drop for OnDisk {
    fn drop(&mut self) {
        self.allocator.release_on_disk(self.length);
    }
}
