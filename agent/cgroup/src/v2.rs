//! cgroup v2. A lowered limit is `memory.high`: past it a process is slowed almost to a stop, and
//! nothing fails.

use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::control::{Control, set, set_if_present};
use crate::memory::{Alarm, Controller};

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
    usage: Control,
    /// A reset holds only for the descriptor that it was written to.
    peak: Option<Control>,
    high: Control,
    events: Control,
    /// While it is lowered: the count of `high` events from before.
    hits_before: Mutex<Option<u64>>,
}

impl Memory {
    pub(crate) fn open(dir: &Path) -> io::Result<Memory> {
        let peak = Control::to_read_and_write(dir, "memory.peak")
            .or_else(|_| Control::to_read(dir, "memory.peak"));
        let full_bytes = match Control::to_read(dir, "memory.max")?.number() {
            // It says `max`.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => u64::MAX,
            other => other?,
        };
        Ok(Memory {
            dir: dir.to_owned(),
            full_bytes,
            usage: Control::to_read(dir, "memory.current")?,
            peak: peak.ok(),
            high: Control::to_write(dir, "memory.high")?,
            events: Control::to_read(dir, "memory.events")?,
            hits_before: Mutex::new(None),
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
        let mut hits_before = self.hits_before.lock();
        let hits = self.events.field("high")?;
        self.high.set(bytes)?;
        hits_before.get_or_insert(hits);
        Ok(())
    }

    fn restore(&self) -> io::Result<()> {
        let mut hits_before = self.hits_before.lock();
        self.high.set("max")?;
        *hits_before = None;
        Ok(())
    }

    fn take_refused(&self) -> bool {
        false
    }

    fn alarm(&self, _bytes: u64) -> io::Result<Alarm> {
        // A descriptor of its own, since a read is what makes one wait for the next change.
        let events = Control::to_read(&self.dir, "memory.events")?;
        let hits = events.field("high")?;
        if self.hits_before.lock().is_some_and(|before| hits > before) {
            let rung = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            return Ok(Alarm { fd: rung, _watched: None });
        }
        // The file is always readable, and tells of a change as priority data.
        let alarm = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&alarm, &events, epoll::EventData::new_u64(0), epoll::EventFlags::PRI)?;
        Ok(Alarm { fd: alarm, _watched: Some(events) })
    }

    fn oom_kills(&self) -> io::Result<u64> {
        self.events.field("oom_kill")
    }
}
