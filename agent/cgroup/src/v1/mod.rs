//! cgroup v1. A lowered limit is the hard one with the OOM killer off: at it a page fault waits,
//! and an allocation inside a system call fails.

mod limit;
mod waker;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustix::event::{EventfdFlags, eventfd};

use self::limit::Limit;
use self::waker::Waker;
use crate::controller::{Controller, Warning};
use crate::file::{ControlFile, set, set_if_present};

pub(crate) fn limit_memory(dir: &Path, bytes: u64) -> io::Result<()> {
    set(dir, "memory.limit_in_bytes", bytes)?;
    // This is memory and swap together.
    set_if_present(dir, "memory.memsw.limit_in_bytes", bytes)
}

pub(crate) fn share_cpu(dir: &Path, cpu: f64) -> io::Result<()> {
    set_if_present(dir, "cpu.shares", ((cpu * 1024.0) as u64).clamp(2, 262_144))
}

pub(crate) struct Memory {
    dir: PathBuf,
    usage: ControlFile,
    peak: ControlFile,
    limit: Arc<Limit>,
    /// Set when the limit is first lowered.
    waker: OnceLock<Waker>,
}

impl Memory {
    pub(crate) fn open(dir: &Path) -> io::Result<Memory> {
        // It is inherited, and would let a limit be met by swapping.
        set_if_present(dir, "memory.swappiness", 0)?;
        Ok(Memory {
            dir: dir.to_owned(),
            usage: ControlFile::to_read(dir, "memory.usage_in_bytes")?,
            peak: ControlFile::to_read_and_write(dir, "memory.max_usage_in_bytes")?,
            limit: Arc::new(Limit::open(dir)?),
            waker: OnceLock::new(),
        })
    }
}

impl Controller for Memory {
    fn full_bytes(&self) -> u64 {
        self.limit.full_bytes
    }

    fn usage(&self) -> io::Result<u64> {
        self.usage.number()
    }

    fn take_peak(&self) -> io::Result<u64> {
        let peak = self.peak.number()?;
        self.peak.set(0)?;
        Ok(peak)
    }

    fn lower(&self, bytes: u64) -> io::Result<()> {
        if self.waker.get().is_none() {
            _ = self.waker.set(Waker::new(&self.limit)?);
        }
        self.limit.lower(bytes)
    }

    fn restore(&self) -> io::Result<()> {
        let was_hit = self.limit.restore()?;
        if was_hit && let Some(waker) = self.waker.get() {
            waker.wake_later();
        }
        Ok(())
    }

    fn take_refused(&self) -> bool {
        self.limit.take_refused()
    }

    fn warning(&self, bytes: u64) -> io::Result<Warning> {
        let warning = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let events = ControlFile::to_write(&self.dir, "cgroup.event_control")?;
        let watch = |name, argument: &str| {
            let file = ControlFile::to_read(&self.dir, name)?;
            events.set(format!("{} {} {argument}", warning.as_raw_fd(), file.as_fd().as_raw_fd()))
        };
        watch("memory.oom_control", "")?;
        // A refused system call raises no OOM event, but it does try to reclaim first.
        watch("memory.pressure_level", "low")?;
        watch("memory.usage_in_bytes", &bytes.to_string())?;

        // The kernel tells only of what happens from now on.
        if self.limit.was_hit() || self.usage()? >= bytes {
            rustix::io::write(&warning, &1u64.to_ne_bytes())?;
        }
        Ok(Warning { fd: warning, _watched: None })
    }

    fn oom_kills(&self) -> io::Result<u64> {
        self.limit.oom_kills()
    }
}
