//! An instance's memory, the same on either version.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::process::Signal;

use crate::controller::{Controller, Warning};
use crate::file::failed;
use crate::hierarchy::{Folders, Version};
use crate::pause::{self, Paused};
use crate::{contents, v1, v2};

/// The least room above usage, which gives a warning time to fire before the limit is hit.
const HEADROOM_BYTES: u64 = 16 << 20;

/// The memory cgroup of one instance. It keeps its files open; they fail once the cgroup is gone.
pub struct Memory {
    id: u64,
    dir: PathBuf,
    controller: Box<dyn Controller>,
}

impl Memory {
    /// Opens the cgroup that `pid` is in, which must be called `name` and have its full limit set.
    pub fn of_process(pid: u32, name: &str) -> io::Result<Memory> {
        let Folders { version, memory, .. } = Folders::of(pid)?;
        if !memory.ends_with(name) {
            return Err(io::Error::other(format!("process {pid} is not in the cgroup {name}")));
        }
        Memory::open(version, &memory)
    }

    pub(crate) fn open(version: Version, dir: &Path) -> io::Result<Memory> {
        let id = fs::metadata(dir).map_err(failed("find", dir))?.ino();
        let controller: Box<dyn Controller> = match version {
            Version::V1 => Box::new(v1::Memory::open(dir)?),
            Version::V2 => Box::new(v2::Memory::open(dir)?),
        };
        Ok(Memory { id, dir: dir.into(), controller })
    }

    /// Returns the inode of its folder.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the bytes in use, with the page cache and shared memory that it was first to touch.
    pub fn usage(&self) -> io::Result<u64> {
        self.controller.usage()
    }

    /// Returns the bytes in use that the kernel cannot take back, unlike the page cache.
    pub fn held(&self) -> io::Result<u64> {
        let stats = fs::read_to_string(self.dir.join("memory.stat"))?;
        let lines = stats.lines().filter_map(|line| line.split_once(' '));
        // v1 says `rss` where v2 says `anon`.
        let counted = lines.filter(|(name, _)| ["anon", "rss", "shmem"].contains(name));
        Ok(counted.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum())
    }

    /// Returns the peak usage since the last call; on v2 before Linux 6.12, since the cgroup was
    /// made. Fails as `Unsupported` on v2 before 5.19.
    pub fn take_peak(&self) -> io::Result<u64> {
        self.controller.take_peak()
    }

    /// Lowers the real limit so that hitting it never kills. It may be called again, up or down.
    ///
    /// Fails, with nothing changed, unless `bytes` is 16 MiB above usage and below the full limit.
    pub fn lower(&self, bytes: u64) -> io::Result<()> {
        let (usage, full) = (self.usage()?, self.controller.full_bytes());
        if !(usage + HEADROOM_BYTES..full).contains(&bytes) {
            let why = format!("cannot lower a limit of {full} bytes to {bytes}: {usage} are used");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        self.controller.lower(bytes)
    }

    /// Goes back to the full limit, where outgrowing it kills again. Quick and idempotent.
    ///
    /// It waits for no other thread, so a real-time one may call it. If it overlaps a
    /// [`Memory::lower`], nothing is killed, but the caller must restore again after that returns.
    ///
    /// v1 wakes whatever was held up. On v2 a throttled process sleeps out its last delay, which
    /// grows with how far it went past the limit, to two seconds at most.
    pub fn restore(&self) -> io::Result<()> {
        self.controller.restore()
    }

    /// Stops its processes until [`Memory::resume`]. It takes no lock, and does not wait for them.
    ///
    /// A lowered limit alone would not do: v2 lets a process creep past it, and v1 cannot tell a
    /// page fault that waited from a system call that failed.
    pub fn pause(&self) {
        contents::signal(&self.dir, Signal::STOP);
    }

    /// Tells how far a pause has got, and whether a function could notice it. It blocks.
    pub fn inspect_pause(&self) -> Paused {
        pause::inspect(&self.dir)
    }

    pub fn resume(&self) {
        contents::signal(&self.dir, Signal::CONT);
    }

    /// Returns true if it hit a lowered limit since the last call, so that an allocation may have
    /// failed. v1 also counts a page fault that only waited. Always false on v2.
    pub fn take_refused(&self) -> bool {
        self.controller.take_refused()
    }

    /// Makes a warning that fires once usage passes `bytes` (v1) or the lowered limit is hit, even
    /// if that was before this call. Make one after each [`Memory::lower`].
    ///
    /// On v1 this blocks for some milliseconds, while the kernel waits for an RCU grace period.
    pub fn warning(&self, bytes: u64) -> io::Result<Warning> {
        self.controller.warning(bytes)
    }

    /// Returns true if the kernel has killed any of its processes for want of memory. This turns
    /// true before the process ends.
    pub fn has_killed(&self) -> bool {
        self.controller.oom_kills().is_ok_and(|kills| kills > 0)
    }
}
