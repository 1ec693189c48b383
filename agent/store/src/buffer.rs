//! A file that instances map: shared memory, or an unnamed file on disk.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use levada_proto::value::drop_elsewhere_if_large;
use memmap2::{Advice, Mmap, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, SealFlags};

pub struct Buffer {
    /// The buffer's id, which is never 0 and never used again.
    pub id: u32,
    pub capacity: usize,
    pub(crate) file: Arc<File>,
    map: Mapping,
}

/// How the agent reaches a buffer's bytes.
enum Mapping {
    /// Shared memory that only the agent writes.
    Own(MmapRaw),
    /// Shared memory that an instance may write at any time. It is copied out, never borrowed.
    Foreign(MmapRaw),
    /// A file on disk, which an instance could even shrink. It is read through the file.
    None,
}

/// Who may write to a buffer of shared memory, for as long as it exists.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Writer {
    Agent,
    Instance(u64, Fill),
}

/// What an instance needs to find in a buffer that it is granted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fill {
    Zeros,
    /// It overwrites every byte before its function sees any, so its earlier values may stay.
    Any,
}

/// Makes shared memory whose size cannot change, so that a mapping of it cannot fault.
pub fn sealed_memory(bytes: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("levada", flags)?);
    file.set_len(bytes as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Maps the first bytes of a file that only the agent writes, and never shortens. The pages are the
/// kernel's cache, which it can drop, and so are no part of the agent's own memory.
pub fn map_file(file: &File, length: usize) -> io::Result<Bytes> {
    // SAFETY: no byte is read before it has been written, and none is written twice.
    let map = unsafe { MmapOptions::new().len(length).map(file) }?;
    Ok(Bytes::from_owner(MappedFile(Some(map))))
}

struct MappedFile(Option<Mmap>);

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl Drop for MappedFile {
    /// The mapping may be the last use of a large file, which takes long to free.
    fn drop(&mut self) {
        drop_elsewhere_if_large(self.as_ref().len() as u64, &mut self.0);
    }
}

impl Buffer {
    pub(crate) fn in_memory(id: u32, capacity: usize, writer: Writer) -> io::Result<Self> {
        let file = sealed_memory(capacity)?;
        let map = match writer {
            Writer::Agent => Mapping::Own(MmapRaw::map_raw(&file)?),
            Writer::Instance(..) => Mapping::Foreign(MmapRaw::map_raw(&file)?),
        };
        Ok(Self { map, ..Self::new(id, capacity, file)? })
    }

    /// Makes a file that is empty until it is allocated. Having no name, it cannot outlive those
    /// who use it.
    pub(crate) fn on_disk(id: u32, capacity: usize, dir: &Path) -> io::Result<Self> {
        Self::new(id, capacity, tempfile::tempfile_in(dir)?)
    }

    pub(crate) fn new(id: u32, capacity: usize, file: File) -> io::Result<Self> {
        // This keeps another user from reopening a read-only descriptor for writing.
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        Ok(Self { id, capacity, file: Arc::new(file), map: Mapping::None })
    }

    /// Maps the pages of its first bytes, if the agent is its writer. It blocks.
    pub(crate) fn populate(&self, length: usize) {
        // Other threads can map nothing during one call, so each is short.
        const CHUNK_BYTES: usize = 1 << 20;
        let Some(map) = self.own_map() else { return };
        for offset in (0..length).step_by(CHUNK_BYTES) {
            // Before Linux 5.14 this fails, and the first write to each page maps it.
            _ = map.advise_range(Advice::PopulateWrite, offset, CHUNK_BYTES.min(length - offset));
        }
    }

    pub fn is_in_memory(&self) -> bool {
        !matches!(self.map, Mapping::None)
    }

    fn own_map(&self) -> Option<&MmapRaw> {
        if let Mapping::Own(map) = &self.map { Some(map) } else { None }
    }

    /// Zeroes the first bytes of shared memory that an instance writes.
    pub(crate) fn clear(&self, length: usize) {
        let Mapping::Foreign(map) = &self.map else { return };
        assert!(length <= map.len());
        // SAFETY: the bytes are within the mapping, whose size is sealed, and no reference to them
        // exists.
        unsafe { map.as_mut_ptr().write_bytes(0, length) }
    }

    /// Copies a range out of shared memory that an instance writes. None for any other buffer.
    pub(crate) fn copy_out(&self, range: Range<usize>) -> Option<Vec<u8>> {
        let Mapping::Foreign(map) = &self.map else { return None };
        assert!(range.start <= range.end && range.end <= map.len());
        let mut copy = Vec::with_capacity(range.len());
        // SAFETY: the range is within the mapping, whose size is sealed, and no reference to those
        // bytes exists. If the instance writes meanwhile, the copy has other bytes, and only the
        // copy is looked at.
        unsafe {
            map.as_ptr().add(range.start).copy_to_nonoverlapping(copy.as_mut_ptr(), range.len());
            copy.set_len(range.len());
        }
        Some(copy)
    }

    /// Opens the buffer for an instance. One that the agent writes is never writable.
    pub fn descriptor(&self, writable: bool) -> io::Result<OwnedFd> {
        if writable && self.own_map().is_none() {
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
        let map = self.own_map().filter(|map| length <= map.len())?;
        // SAFETY: the mapping lives as long as `self`, and its size is sealed. Instances get only
        // read-only descriptors of this buffer, and the caller rules out writes from here.
        Some(unsafe { std::slice::from_raw_parts(map.as_ptr(), length) })
    }

    /// Returns its first bytes for the agent to fill, if the agent is its writer.
    ///
    /// # Safety
    ///
    /// No other slice of it may be alive while this one is.
    #[expect(clippy::mut_from_ref, reason = "its one allocation is borrowed mutably")]
    pub(crate) unsafe fn bytes_mut(&self, length: usize) -> Option<&mut [u8]> {
        let map = self.own_map().filter(|map| length <= map.len())?;
        // SAFETY: as in `bytes`, and the caller vouches that this is the only slice.
        Some(unsafe { std::slice::from_raw_parts_mut(map.as_mut_ptr(), length) })
    }
}
