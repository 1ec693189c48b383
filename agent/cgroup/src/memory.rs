//! An instance's memory, the same on either version.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use crate::control::{Control, failed};
use crate::hierarchy::{Folders, Version};
use crate::{v1, v2};

/// The least room above usage, in which an alarm is heard before the limit is hit.
const HEADROOM_BYTES: u64 = 16 << 20;

/// What differs between the versions. See [`Memory`] for the meanings.
pub(crate) trait Controller: Send + Sync {
    fn full_bytes(&self) -> u64;
    fn usage(&self) -> io::Result<u64>;
    fn take_peak(&self) -> io::Result<u64>;
    fn lower(&self, bytes: u64) -> io::Result<()>;
    fn restore(&self) -> io::Result<()>;
    fn take_refused(&self) -> bool;
    fn alarm(&self, bytes: u64) -> io::Result<Alarm>;
    fn oom_kills(&self) -> io::Result<u64>;
}

/// The memory cgroup of one instance. It keeps its files open; they fail once the cgroup is gone.
pub struct Memory {
    id: u64,
    controller: Box<dyn Controller>,
}

impl Memory {
    /// The cgroup that `pid` is in, which must be called `name` and have its full limit set.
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
        Ok(Memory { id, controller })
    }

    /// The inode of its folder.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// In bytes, with the page cache and shared memory that it was first to touch.
    pub fn usage(&self) -> io::Result<u64> {
        self.controller.usage()
    }

    /// The most that it has used since the last take; on v2 before Linux 6.12, since it began.
    /// `Unsupported` on v2 before 5.19.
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
    /// v1 wakes whatever was held up. On v2 a throttled process sleeps out its last delay, which
    /// grows with how far it went past the limit, to two seconds at most.
    pub fn restore(&self) -> io::Result<()> {
        self.controller.restore()
    }

    /// Whether it hit a lowered limit since the last take, so that an allocation may have failed.
    /// v1 counts a page fault that only waited, too. Never on v2.
    pub fn take_refused(&self) -> bool {
        self.controller.take_refused()
    }

    /// Rings once usage passes `bytes` (v1) or the lowered limit is hit, even if that was before
    /// this call. Make one after each [`Memory::lower`].
    ///
    /// On v1 this blocks for some milliseconds, while the kernel waits for an RCU grace period.
    pub fn alarm(&self, bytes: u64) -> io::Result<Alarm> {
        self.controller.alarm(bytes)
    }

    /// Whether the kernel has killed any of its processes for want of memory. This turns true
    /// before the process ends.
    pub fn has_killed(&self) -> bool {
        self.controller.oom_kills().is_ok_and(|kills| kills > 0)
    }
}

/// Polls as readable once it has rung, and stays so. Removing the cgroup may ring it too.
pub struct Alarm {
    pub(crate) fd: OwnedFd,
    /// An epoll forgets a file that is closed.
    pub(crate) _watched: Option<Control>,
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
