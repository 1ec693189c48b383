//! cgroup v2. A lowered limit is `memory.high`: past it a process is slowed almost to a stop, and
//! nothing fails.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::controller::{Controller, NOT_LOWERED, Warning};
use crate::file::{ControlFile, set, set_if_present};

pub(crate) fn limit_memory(dir: &Path, bytes: u64) -> io::Result<()> {
    set(dir, "memory.max", bytes)?;
    set_if_present(dir, "memory.swap.max", 0)
}

pub(crate) fn share_cpu(dir: &Path, cpu: f64) -> io::Result<()> {
    set_if_present(dir, "cpu.weight", ((cpu * 100.0) as u64).clamp(1, 10_000))
}

pub(crate) struct Memory {
    dir: PathBuf,
    full_bytes: u64,
    usage: ControlFile,
    /// `memory.peak`, kept open because a reset holds only for the descriptor that it was written
    /// to.
    peak: Option<ControlFile>,
    high: ControlFile,
    events: ControlFile,
    /// The count of `high` events when the limit was lowered, or `NOT_LOWERED`.
    hits_before: AtomicU64,
}

impl Memory {
    pub(crate) fn open(dir: &Path) -> io::Result<Memory> {
        let peak = ControlFile::to_read_and_write(dir, "memory.peak")
            .or_else(|_| ControlFile::to_read(dir, "memory.peak"));
        let full_bytes = match ControlFile::to_read(dir, "memory.max")?.number() {
            // It says `max`.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => u64::MAX,
            other => other?,
        };
        Ok(Memory {
            dir: dir.to_owned(),
            full_bytes,
            usage: ControlFile::to_read(dir, "memory.current")?,
            peak: peak.ok(),
            high: ControlFile::to_write(dir, "memory.high")?,
            events: ControlFile::to_read(dir, "memory.events")?,
            hits_before: NOT_LOWERED.into(),
        })
    }
}

impl Controller for Memory {
    fn full_bytes(&self) -> u64 {
        self.full_bytes
    }

    fn usage(&self) -> io::Result<u64> {
        self.usage.number()
    }

    fn take_peak(&self) -> io::Result<u64> {
        let missing =
            || io::Error::new(io::ErrorKind::Unsupported, "`memory.peak` needs Linux 5.19");
        let file = self.peak.as_ref().ok_or_else(missing)?;
        let peak = file.number()?;
        // Refused before Linux 6.12.
        let _ = file.set("reset");
        Ok(peak)
    }

    fn lower(&self, bytes: u64) -> io::Result<()> {
        let hits = self.events.field("high")?;
        self.high.set(bytes)?;
        _ = self.hits_before.compare_exchange(NOT_LOWERED, hits, SeqCst, SeqCst);
        Ok(())
    }

    fn restore(&self) -> io::Result<()> {
        self.high.write("max")?;
        self.hits_before.store(NOT_LOWERED, SeqCst);
        Ok(())
    }

    fn take_refused(&self) -> bool {
        false
    }

    fn warning(&self, _bytes: u64) -> io::Result<Warning> {
        // A descriptor of its own, since a read is what makes one wait for the next change.
        let events = ControlFile::to_read(&self.dir, "memory.events")?;
        let hits = events.field("high")?;
        if hits > self.hits_before.load(SeqCst) {
            let fired = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            return Ok(Warning { fd: fired, _watched: None });
        }
        // The file is always readable, and tells of a change as priority data.
        let warning = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&warning, &events, epoll::EventData::new_u64(0), epoll::EventFlags::PRI)?;
        Ok(Warning { fd: warning, _watched: Some(events) })
    }

    fn oom_kills(&self) -> io::Result<u64> {
        self.events.field("oom_kill")
    }
}
