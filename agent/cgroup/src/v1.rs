//! cgroup v1. A lowered limit is the hard one with the OOM killer off: at it a page fault waits,
//! and an allocation inside a system call fails.

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::control::{Control, set, set_if_present};
use crate::memory::{Alarm, Controller};

const WAKE_AGAIN_AFTER_MS: [u64; 4] = [2, 20, 200, 2000];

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
    full_bytes: u64,
    usage: Control,
    peak: Control,
    limit: Arc<Mutex<Limit>>,
}

/// The limit on memory and swap together stays full. Lowered too, it would be hit first, and
/// `memory.failcnt` would miss that.
struct Limit {
    bytes: Control,
    oom: Control,
    hits: Control,
    lowered: Option<Lowered>,
    refused: bool,
}

struct Lowered {
    /// `memory.failcnt` when it was last read.
    hits: u64,
    was_hit: bool,
}

impl Limit {
    fn note_hits(&mut self) {
        let Some(lowered) = &mut self.lowered else { return };
        // In doubt it was hit: that costs a second run, where the opposite could pass a wrong result.
        let hits = self.hits.number().ok();
        if hits != Some(lowered.hits) {
            lowered.hits = hits.unwrap_or(lowered.hits);
            lowered.was_hit = true;
            self.refused = true;
        }
    }

    /// Turning it on also wakes whatever waits, even if it was on.
    fn set_killer(&self, on: bool) -> io::Result<()> {
        self.oom.set(u8::from(!on))
    }
}

impl Memory {
    pub(crate) fn open(dir: &Path) -> io::Result<Memory> {
        let limit = Limit {
            bytes: Control::to_read_and_write(dir, "memory.limit_in_bytes")?,
            oom: Control::to_read_and_write(dir, "memory.oom_control")?,
            hits: Control::to_read(dir, "memory.failcnt")?,
            lowered: None,
            refused: false,
        };
        // Both are inherited. With swappiness, a limit would be met by swapping.
        limit.set_killer(true)?;
        set_if_present(dir, "memory.swappiness", 0)?;
        Ok(Memory {
            dir: dir.to_owned(),
            full_bytes: limit.bytes.number()?,
            usage: Control::to_read(dir, "memory.usage_in_bytes")?,
            peak: Control::to_read_and_write(dir, "memory.max_usage_in_bytes")?,
            limit: Arc::new(Mutex::new(limit)),
        })
    }

    /// A fault that was refused just before the limit rose goes to sleep just after the wake-up,
    /// and the kernel does not look at the limit again.
    fn wake_latecomers(&self) {
        let limit = Arc::downgrade(&self.limit);
        let _ = thread::Builder::new().name("cgroup-wake".into()).spawn(move || {
            for pause_ms in WAKE_AGAIN_AFTER_MS {
                thread::sleep(Duration::from_millis(pause_ms));
                let Some(limit) = limit.upgrade() else { return };
                let limit = limit.lock();
                // Under a newer lowering, the sleeper rings that one's alarm.
                if limit.lowered.is_some() || limit.set_killer(true).is_err() {
                    return;
                }
            }
        });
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
        let peak = self.peak.number()?;
        self.peak.set(0)?;
        Ok(peak)
    }

    fn lower(&self, bytes: u64) -> io::Result<()> {
        let mut limit = self.limit.lock();
        let hits = limit.hits.number()?;
        limit.set_killer(false)?;
        if let Err(error) = limit.bytes.set(bytes) {
            limit.set_killer(limit.lowered.is_none())?;
            return Err(error);
        }
        limit.lowered.get_or_insert(Lowered { hits, was_hit: false });
        Ok(())
    }

    fn restore(&self) -> io::Result<()> {
        let mut limit = self.limit.lock();
        if limit.lowered.is_some() {
            limit.bytes.set(self.full_bytes)?;
            limit.note_hits();
        }
        limit.set_killer(true)?;
        if limit.lowered.take().is_some_and(|lowered| lowered.was_hit) {
            self.wake_latecomers();
        }
        Ok(())
    }

    fn take_refused(&self) -> bool {
        let mut limit = self.limit.lock();
        limit.note_hits();
        mem::take(&mut limit.refused)
    }

    fn alarm(&self, bytes: u64) -> io::Result<Alarm> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let events = Control::to_write(&self.dir, "cgroup.event_control")?;
        let watch = |name, argument: &str| {
            let file = Control::to_read(&self.dir, name)?;
            events.set(format!("{} {} {argument}", alarm.as_raw_fd(), file.as_fd().as_raw_fd()))
        };
        watch("memory.oom_control", "")?;
        // A refused system call raises no OOM event, but it does try to reclaim first.
        watch("memory.pressure_level", "low")?;
        watch("memory.usage_in_bytes", &bytes.to_string())?;

        // The kernel tells only of what happens from now on.
        let mut limit = self.limit.lock();
        limit.note_hits();
        let was_hit = limit.lowered.as_ref().is_some_and(|lowered| lowered.was_hit);
        if was_hit || self.usage()? >= bytes {
            rustix::io::write(&alarm, &1u64.to_ne_bytes())?;
        }
        Ok(Alarm { fd: alarm, _watched: None })
    }

    fn oom_kills(&self) -> io::Result<u64> {
        self.limit.lock().oom.field("oom_kill")
    }
}
