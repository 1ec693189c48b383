//! A file that instances map: shared memory, or an unnamed file on disk.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, Mode, SealFlags};

pub(crate) struct Buffer {
    /// Never 0, and never used again.
    pub id: u32,
    pub capacity: usize,
    pub(super) file: Arc<File>,
    /// The size of a file on disk cannot be sealed, so the agent maps only shared memory.
    map: Option<MmapRaw>,
}

/// Its size cannot change, so a mapping of it cannot fault.
pub(crate) fn sealed_memory(bytes: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("levada", flags)?);
    file.set_len(bytes as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

impl Buffer {
    pub(super) fn in_memory(id: u32, capacity: usize) -> io::Result<Self> {
        let file = sealed_memory(capacity)?;
        Self::new(id, capacity, Some(MmapRaw::map_raw(&file)?), file)
    }

    /// Empty until it is allocated. Having no name, it cannot outlive those who use it.
    pub(super) fn on_disk(id: u32, capacity: usize, dir: &Path) -> io::Result<Self> {
        Self::new(id, capacity, None, tempfile::tempfile_in(dir)?)
    }

    fn new(id: u32, capacity: usize, map: Option<MmapRaw>, file: File) -> io::Result<Self> {
        // So that another user cannot open a read-only descriptor again for writing.
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        Ok(Self { id, capacity, file: Arc::new(file), map })
    }

    pub fn is_in_memory(&self) -> bool {
        self.map.is_some()
    }

    pub fn descriptor(&self, writable: bool) -> io::Result<OwnedFd> {
        if writable {
            return Ok(self.file.try_clone()?.into());
        }
        Ok(File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?.into())
    }
}

impl super::Lease {
    /// None if it is on disk.
    pub fn bytes(&self) -> Option<&[u8]> {
        let map = self.buffer.map.as_ref()?;
        // SAFETY: the mapping lives as long as the lease, its size is sealed, and `length` is within
        // it. In this process only `bytes_mut` writes to it. The instance that may write to it has
        // ended its call; if it writes anyway, readers get other bytes, which they only copy.
        Some(unsafe { std::slice::from_raw_parts(map.as_ptr(), self.length) })
    }

    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let map = self.buffer.map.as_ref()?;
        // SAFETY: as in `bytes`, and a buffer has one lease at a time, which is borrowed mutably.
        Some(unsafe { std::slice::from_raw_parts_mut(map.as_mut_ptr(), self.length) })
    }
}
