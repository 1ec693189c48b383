//! A file that instances map: shared memory, or an unnamed file on disk.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, Mode, SealFlags};

pub struct Buffer {
    /// The buffer's id, which is never 0 and never used again.
    pub id: u32,
    pub capacity: usize,
    pub(crate) file: Arc<File>,
    is_in_memory: bool,
    /// The agent's mapping, only of shared memory that it writes. It reads other buffers through
    /// their files, since an instance could change them at any time, and a file on disk could even
    /// shrink.
    map: Option<MmapRaw>,
}

/// Who may write to a buffer of shared memory, for as long as it exists.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Writer {
    Agent,
    Instance(u64),
}

/// Makes shared memory whose size cannot change, so that a mapping of it cannot fault.
pub fn sealed_memory(bytes: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("levada", flags)?);
    file.set_len(bytes as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

impl Buffer {
    pub(crate) fn in_memory(id: u32, capacity: usize, writer: Writer) -> io::Result<Self> {
        let file = sealed_memory(capacity)?;
        let map = (writer == Writer::Agent).then(|| MmapRaw::map_raw(&file)).transpose()?;
        Ok(Self { is_in_memory: true, map, ..Self::new(id, capacity, file)? })
    }

    /// Makes a file that is empty until it is allocated. Having no name, it cannot outlive those
    /// who use it.
    pub(crate) fn on_disk(id: u32, capacity: usize, dir: &Path) -> io::Result<Self> {
        Self::new(id, capacity, tempfile::tempfile_in(dir)?)
    }

    fn new(id: u32, capacity: usize, file: File) -> io::Result<Self> {
        // This keeps another user from reopening a read-only descriptor for writing.
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        Ok(Self { id, capacity, file: Arc::new(file), is_in_memory: false, map: None })
    }

    pub fn is_in_memory(&self) -> bool {
        self.is_in_memory
    }

    /// Opens the buffer for an instance. A buffer that the agent has mapped is never writable.
    pub fn descriptor(&self, writable: bool) -> io::Result<OwnedFd> {
        if writable && self.map.is_none() {
            return Ok(self.file.try_clone()?.into());
        }
        Ok(File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))?.into())
    }

    /// Returns its first bytes with no copy, if only the agent writes to it.
    ///
    /// # Safety
    ///
    /// No slice from `bytes_mut` may be alive while this one is.
    pub(crate) unsafe fn bytes(&self, length: usize) -> Option<&[u8]> {
        let map = self.map.as_ref().filter(|map| length <= map.len())?;
        // SAFETY: the mapping lives as long as `self`, and its size is sealed. Instances get only
        // read-only descriptors of a mapped buffer, and the caller rules out writes from here.
        Some(unsafe { std::slice::from_raw_parts(map.as_ptr(), length) })
    }

    /// Returns its first bytes for the agent to fill, if the agent is its writer.
    ///
    /// # Safety
    ///
    /// No other slice of it may be alive while this one is.
    #[expect(clippy::mut_from_ref, reason = "its one allocation is borrowed mutably")]
    pub(crate) unsafe fn bytes_mut(&self, length: usize) -> Option<&mut [u8]> {
        let map = self.map.as_ref().filter(|map| length <= map.len())?;
        // SAFETY: as in `bytes`, and the caller vouches that this is the only slice.
        Some(unsafe { std::slice::from_raw_parts_mut(map.as_mut_ptr(), length) })
    }
}
