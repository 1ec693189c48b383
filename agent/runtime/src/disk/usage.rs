//! Measures a temporary folder, and the file system that holds it.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use walkdir::WalkDir;

use crate::containerd::NOBODY;
use crate::descriptors::links;

/// Instances leave a 20th of the disk free, or this much if that is less, as the store does.
const MAX_RESERVE_BYTES: u64 = 1 << 30;
const FILES_BETWEEN_CHECKS: u64 = 1024;

/// An amount of the two things of which a file system can run out.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub bytes: u64,
    pub files: u64,
}

pub(super) struct Disk {
    pub free: Usage,
    /// What is free beyond the reserve.
    pub spare: Usage,
}

impl Disk {
    pub fn of(path: &Path) -> Option<Self> {
        let stats = rustix::fs::statvfs(path).ok()?;
        // A file system that makes inodes as it needs them reports none.
        let files = if stats.f_files == 0 { u64::MAX / 2 } else { stats.f_favail };
        let free = Usage { bytes: stats.f_bavail * stats.f_frsize, files };
        let bytes = (stats.f_blocks * stats.f_frsize / 20).min(MAX_RESERVE_BYTES);
        Some(Self { free, spare: free.less(Usage { bytes, files: 0 }) })
    }
}

impl Usage {
    /// Measures a folder, with the deleted files that the instance `pid` still holds open or mapped.
    /// Blocks.
    ///
    /// A function can make files faster than they can be measured. So this asks now and then how
    /// many are allowed, and stops when it has seen more.
    pub fn of(folder: &Path, pid: u32, mut most_files: impl FnMut() -> u64) -> Self {
        let (mut usage, mut linked) = (Self::default(), HashSet::new());
        let mut add = |usage: &mut Self, file: &Metadata| {
            if file.nlink() == 1 || linked.insert(file.ino()) {
                *usage = usage.plus(Self { bytes: file.blocks() * 512, files: 1 });
            }
        };
        let mut is_too_deep = false;
        let entries = WalkDir::new(folder).min_depth(1).same_file_system(true);
        for (entry, count) in entries.into_iter().zip(1..) {
            match entry.and_then(|entry| entry.metadata()).map_err(io::Error::from) {
                Ok(file) => add(&mut usage, &file),
                Err(error) => is_too_deep |= error.kind() == io::ErrorKind::InvalidFilename,
            }
            if count % FILES_BETWEEN_CHECKS == 0 && usage.files > most_files() {
                return usage;
            }
        }
        let folder = &folder.canonicalize().unwrap_or(folder.into());
        let device = fs::metadata(folder).map(|folder| folder.dev()).ok();
        for link in links(pid, &["fd", "map_files"]) {
            let Ok(file) = fs::metadata(&link) else { continue };
            // The store's files are deleted too, and are neither a container's nor in the folder.
            let is_own = || {
                file.uid() == NOBODY && rustix::process::geteuid().is_root()
                    || fs::read_link(&link).is_ok_and(|path| path.starts_with(folder))
            };
            if file.nlink() == 0 && Some(file.dev()) == device && is_own() {
                add(&mut usage, &file);
            }
        }
        // What lies deeper than a path can name cannot be measured, and so is not allowed.
        Self { files: if is_too_deep { u64::MAX } else { usage.files }, ..usage }
    }

    pub fn plus(self, more: Self) -> Self {
        let bytes = self.bytes.saturating_add(more.bytes);
        Self { bytes, files: self.files.saturating_add(more.files) }
    }

    pub fn less(self, other: Self) -> Self {
        let bytes = self.bytes.saturating_sub(other.bytes);
        Self { bytes, files: self.files.saturating_sub(other.files) }
    }
}
