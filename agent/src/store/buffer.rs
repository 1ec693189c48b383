//! One piece of shared memory, mapped for as long as it exists.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, Mode, SealFlags};

pub(crate) struct Buffer {
    /// Never 0, and never used again.
    pub id: u32,
    pub(super) file: Arc<File>,
    map: MmapRaw,
}

impl Buffer {
    pub(super) fn create(id: u32, capacity: usize) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("levada", flags)?);
        file.set_len(capacity as u64)?;
        // No instance can shrink it under a reader, or open its read-only descriptor for writing.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        Ok(Self { id, map: MmapRaw::map_raw(&file)?, file: Arc::new(file) })
    }

    pub fn capacity(&self) -> usize {
        self.map.len()
    }

    pub fn descriptor(&self, writable: bool) -> io::Result<OwnedFd> {
        if writable {
            return Ok(self.file.try_clone()?.into());
        }
        Ok(File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?.into())
    }
}

impl super::Lease {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as the lease, its size is sealed, and `length` is within
        // it. In this process only `bytes_mut` writes to it. The instance that may write to it has
        // ended its call; if it writes anyway, readers get other bytes, which they only copy.
        unsafe { std::slice::from_raw_parts(self.buffer.map.as_ptr(), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and a buffer has one lease at a time, which is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.buffer.map.as_mut_ptr(), self.length) }
    }
}
