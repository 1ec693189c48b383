//! One instance's memory: its peak in each call, and its limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use levada_cgroup::{Alarm, Memory};
use levada_probes::Watch;
use parking_lot::Mutex;
use prometheus::IntGauge;

use super::Warden;
use super::footprint::{Lowered, STEP_BYTES};
use crate::catalog::Version;

/// Without the probes a reading takes system calls, so quick calls share one.
const SLOW_READING_INTERVAL: Duration = Duration::from_millis(20);

pub(super) enum Source {
    Probes(Watch, Arc<Memory>),
    Cgroup(Arc<Memory>),
    Procfs(Option<u32>),
}

impl Source {
    fn name(&self) -> &'static str {
        match self {
            Self::Probes(..) => "ebpf",
            Self::Cgroup(_) => "cgroup",
            Self::Procfs(_) => "procfs",
        }
    }

    pub fn cgroup(&self) -> Option<&Memory> {
        match self {
            Self::Probes(_, cgroup) | Self::Cgroup(cgroup) => Some(cgroup),
            Self::Procfs(_) => None,
        }
    }

    fn take_peak(&self) -> Option<u64> {
        match self {
            Self::Probes(watch, cgroup) => {
                Some(watch.take_peak()).filter(|peak| *peak > 0).or_else(|| cgroup.usage().ok())
            }
            Self::Cgroup(cgroup) => cgroup.take_peak().ok(),
            Self::Procfs(pid) => {
                let peak = status_bytes((*pid)?, "VmHWM:");
                // Starts the kernel's high-water mark afresh.
                _ = std::fs::write(format!("/proc/{}/clear_refs", (*pid)?), "5");
                peak
            }
        }
    }

    pub fn usage(&self) -> Option<u64> {
        match self {
            Self::Procfs(pid) => status_bytes((*pid)?, "VmRSS:"),
            _ => self.cgroup()?.usage().ok(),
        }
    }

    fn warn_at(&self, bytes: Option<u64>) {
        if let Self::Probes(watch, _) = self {
            watch.warn_at(bytes);
        }
    }
}

fn status_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib: u64 = status.split_once(field)?.1.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

pub(crate) struct Gauge {
    warden: Arc<Warden>,
    version: Arc<Version>,
    function: usize,
    pub(super) source: Source,
    /// Held while the limit moves.
    lowered: Mutex<Option<Lowered>>,
    alarm: Mutex<Option<Alarm>>,
    /// What the store has of its memory.
    taken_bytes: AtomicU64,
    is_lowering: AtomicBool,
    /// It has grown during this call, whose peak is not known yet.
    has_grown: AtomicBool,
    last_reading: Mutex<Option<(Instant, u64)>>,
    /// The latest peak, and the highest.
    meters: [IntGauge; 2],
}

impl Gauge {
    pub(super) fn new(
        warden: Arc<Warden>,
        version: Arc<Version>,
        function: usize,
        source: Source,
    ) -> Self {
        Self {
            meters: version.meters.memory(function, source.name()),
            warden,
            version,
            function,
            source,
            lowered: Mutex::new(None),
            alarm: Mutex::new(None),
            taken_bytes: 0.into(),
            is_lowering: false.into(),
            has_grown: false.into(),
            last_reading: Mutex::new(None),
        }
    }

    /// Since this was last asked.
    pub fn take_peak(&self) -> Option<u64> {
        self.source.take_peak()
    }

    /// If another instance of its function has grown, this one need not find that out the hard way.
    pub fn begin_call(&self) {
        let taken = self.taken_bytes.load(Ordering::Relaxed);
        if taken > 0 && taken >= self.takeable(self.wanted()) + STEP_BYTES {
            self.restore();
        }
    }

    /// Whether it was refused memory at a lowered limit. If so, its function has all of its
    /// `memory` from now on, until that is forgotten like any other peak.
    pub fn was_squeezed(&self) -> bool {
        let was_refused = self.source.cgroup().is_some_and(Memory::take_refused);
        if was_refused {
            self.note(self.memory_bytes());
        }
        was_refused
    }

    /// Gives the peak.
    pub fn end_call(self: &Arc<Self>) -> u64 {
        let peak = self.end_last_call();
        self.has_grown.store(false, Ordering::Relaxed);
        self.lower_if_due();
        peak
    }

    /// For an instance that has ended with its call. Gives the peak.
    pub fn end_last_call(&self) -> u64 {
        let peak = self.read_peak();
        self.note(peak);
        peak
    }

    fn note(&self, peak_bytes: u64) {
        self.version.footprints[self.function].lock().note(peak_bytes, self.warden.reclaim_after);
    }

    fn read_peak(&self) -> u64 {
        let mut last = self.last_reading.lock();
        let is_cheap =
            matches!(self.source, Source::Probes(..)) || self.has_grown.load(Ordering::Relaxed);
        match *last {
            Some((at, peak)) if !is_cheap && at.elapsed() < SLOW_READING_INTERVAL => peak,
            _ => {
                let (peak, [latest, highest]) = (self.take_peak().unwrap_or(0), &self.meters);
                latest.set(peak as i64);
                highest.set(highest.get().max(peak as i64));
                last.insert((Instant::now(), peak)).1
            }
        }
    }

    /// From any thread, and at once: the function may be about to reach its lowered limit.
    pub(super) fn grow(&self) {
        self.has_grown.store(true, Ordering::Relaxed);
        self.restore();
    }

    /// Catches what crossed its warning before the alarm was set, and lowers what is idle.
    pub(super) fn tend(self: &Arc<Self>) {
        let warning = self.lowered.try_lock().and_then(|lowered| Some((*lowered)?.warning_bytes));
        let usage = || self.source.cgroup()?.usage().ok();
        if warning.is_some_and(|warning| usage() > Some(warning)) {
            self.grow();
        }
        self.lower_if_due();
    }

    fn lower_if_due(self: &Arc<Self>) {
        let wanted = self.source.cgroup().and_then(|_| self.wanted());
        let is_due = self.takeable(wanted) >= self.taken_bytes.load(Ordering::Relaxed) + STEP_BYTES;
        if let Some(wanted) = wanted.filter(|_| is_due && !self.has_grown.load(Ordering::Relaxed))
            && !self.is_lowering.swap(true, Ordering::Relaxed)
        {
            let gauge = self.clone();
            // Setting an alarm can take the kernel many milliseconds.
            tokio::task::spawn_blocking(move || {
                if gauge.lower(wanted).is_none() {
                    gauge.restore();
                }
                gauge.is_lowering.store(false, Ordering::Relaxed);
            });
        }
    }

    fn lower(&self, wanted: Lowered) -> Option<()> {
        let cgroup = self
            .source
            .cgroup()
            .filter(|cgroup| cgroup.usage().is_ok_and(|now| now < wanted.warning_bytes))?;
        {
            let mut lowered = self.lowered.lock();
            if self.has_grown.load(Ordering::Relaxed) {
                return None;
            }
            self.source.warn_at(Some(wanted.warning_bytes));
            cgroup.lower(wanted.limit_bytes).ok()?;
            *lowered = Some(wanted);
            let taken = self.takeable(Some(wanted));
            self.warden.quota.grow(taken - self.taken_bytes.swap(taken, Ordering::Relaxed));
        }
        let alarm = cgroup.alarm(wanted.warning_bytes).ok()?;
        self.warden.guard.listen(&alarm, cgroup.id()).ok()?;
        *self.alarm.lock() = Some(alarm);
        Some(())
    }

    /// The limit first, and only then the store's part.
    fn restore(&self) {
        let mut lowered = self.lowered.lock();
        self.source.warn_at(None);
        let Some(cgroup) = self.source.cgroup().filter(|_| lowered.is_some()) else { return };
        match cgroup.restore() {
            Ok(()) => {
                *lowered = None;
                self.warden.quota.shrink(self.taken_bytes.swap(0, Ordering::Relaxed));
            }
            // `tend` tries again, unless the instance has ended.
            Err(error) => tracing::debug!("cannot raise an instance's limit: {error}"),
        }
    }

    fn wanted(&self) -> Option<Lowered> {
        self.version.footprints[self.function]
            .lock()
            .lowered(self.memory_bytes(), self.warden.reclaim_after)
    }

    fn takeable(&self, lowered: Option<Lowered>) -> u64 {
        lowered.map_or(0, |lowered| self.memory_bytes() - lowered.limit_bytes)
    }

    fn memory_bytes(&self) -> u64 {
        self.version.workflow.functions[self.function].memory_bytes
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.warden.quota.shrink(*self.taken_bytes.get_mut());
    }
}
