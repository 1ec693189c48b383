//! One instance's memory: its peak in each call, and when its limit moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use levada_cgroup::Warning;
use levada_store::Quota;
use parking_lot::Mutex;
use prometheus::IntGauge;

use crate::footprint::{Footprint, Lowered, STEP_BYTES};
use crate::guard::Guard;
use crate::limit::Limit;
use crate::source::Source;

/// How long quick calls share one reading. Without the probes, a reading takes system calls.
const SLOW_READING_INTERVAL: Duration = Duration::from_millis(20);

/// Returns the gauges of the latest and the highest peak, given the name of their source.
type PeakGauges = dyn Fn(&str) -> [IntGauge; 2] + Send + Sync;

/// What the instances of one function of one version know of its memory.
pub struct FunctionMemory {
    /// The function's `memory` setting.
    full_bytes: u64,
    footprint: Mutex<Footprint>,
    gauges: Box<PeakGauges>,
}

impl FunctionMemory {
    pub fn new(full_bytes: u64, gauges: Box<PeakGauges>) -> Arc<Self> {
        Arc::new(Self { full_bytes, footprint: Mutex::default(), gauges })
    }
}

/// What all instances on a node share for reclaiming memory.
pub(crate) struct Reclaimer {
    pub quota: Arc<Quota>,
    pub guard: Guard,
    /// The number of a function's calls after which its limits are lowered.
    pub after_calls: u32,
}

/// Measures one instance's memory, and lowers and restores its limit.
pub struct InstanceMemory {
    reclaimer: Arc<Reclaimer>,
    function: Arc<FunctionMemory>,
    pub(crate) source: Source,
    /// The instance's limit. None without a cgroup.
    limit: Option<Arc<Limit>>,
    /// Tells the guard that the instance is near its lowered limit.
    warning: Mutex<Option<Warning>>,
    is_lowering: AtomicBool,
    keeps_its_limit: AtomicBool,
    last_reading: Mutex<Option<(Instant, u64)>>,
    /// The gauges of the latest peak and of the highest.
    gauges: [IntGauge; 2],
}

impl InstanceMemory {
    pub(crate) fn new(
        reclaimer: Arc<Reclaimer>,
        function: Arc<FunctionMemory>,
        source: Source,
    ) -> Self {
        let limit =
            source.cgroup().map(|it| Arc::new(Limit::new(it.clone(), reclaimer.quota.clone())));
        let (gauges, (warning, is_lowering, keeps_its_limit, last_reading)) =
            ((function.gauges)(source.name()), Default::default());
        Self {
            reclaimer,
            function,
            source,
            limit,
            warning,
            is_lowering,
            keeps_its_limit,
            last_reading,
            gauges,
        }
    }

    /// Has the limit never be lowered.
    pub fn keep_limit(&self) {
        self.keeps_its_limit.store(true, Ordering::Relaxed);
    }

    /// Returns the peak since this was last asked.
    pub fn take_peak(&self) -> Option<u64> {
        self.source.take_peak()
    }

    /// Raises the limit if another instance of its function has grown.
    pub fn begin_call(&self) {
        let reclaimed = self.limit.as_ref().map_or(0, |limit| limit.reclaimed_bytes());
        if reclaimed > 0 && reclaimed >= self.reclaimable(self.wanted()) + STEP_BYTES {
            self.restore();
        }
    }

    /// True if the instance was refused memory at a lowered limit. Its function then gets all of
    /// its `memory`, until the refusal is forgotten like any other peak.
    pub fn has_hit_lowered_limit(&self) -> bool {
        let was_refused = self.source.cgroup().is_some_and(|cgroup| cgroup.take_refused());
        if was_refused {
            self.note_peak(self.function.full_bytes);
        }
        was_refused
    }

    /// Returns the call's peak, and lowers the limit if that is due.
    pub fn end_call(self: &Arc<Self>) -> u64 {
        let peak = self.end_last_call();
        if let Some(limit) = self.limit.as_ref().filter(|_| self.has_grown()) {
            limit.has_grown.store(false, Ordering::SeqCst);
        }
        self.lower_if_due();
        peak
    }

    /// Records and returns a call's peak, without lowering the limit. An instance's last call uses
    /// this.
    pub fn end_last_call(&self) -> u64 {
        let peak = self.read_peak();
        self.note_peak(peak);
        peak
    }

    /// Raises a limit whose warning was missed, and lowers that of an idle instance.
    pub(crate) fn maintain(self: &Arc<Self>) {
        self.limit.iter().filter(|limit| limit.is_past_warning()).for_each(|limit| limit.grow());
        self.lower_if_due();
    }

    fn note_peak(&self, bytes: u64) {
        self.function.footprint.lock().note(bytes, self.reclaimer.after_calls);
    }

    fn has_grown(&self) -> bool {
        self.limit.as_ref().is_some_and(|limit| limit.has_grown.load(Ordering::Relaxed))
    }

    fn read_peak(&self) -> u64 {
        let mut last = self.last_reading.lock();
        let must_read = matches!(self.source, Source::Probes(..)) || self.has_grown();
        match *last {
            Some((at, peak)) if !must_read && at.elapsed() < SLOW_READING_INTERVAL => peak,
            _ => {
                let (peak, [latest, highest]) = (self.take_peak().unwrap_or(0), &self.gauges);
                latest.set(peak as i64);
                highest.set(highest.get().max(peak as i64));
                last.insert((Instant::now(), peak)).1
            }
        }
    }

    fn lower_if_due(self: &Arc<Self>) {
        if let Some(limit) = &self.limit
            && !self.keeps_its_limit.load(Ordering::Relaxed)
            && let Some(wanted) = self.wanted()
            && self.reclaimable(Some(wanted)) >= limit.reclaimed_bytes() + STEP_BYTES
            && !self.has_grown()
            && !self.is_lowering.swap(true, Ordering::Acquire)
        {
            let memory = self.clone();
            // Setting a warning can take the kernel many milliseconds.
            tokio::task::spawn_blocking(move || {
                if memory.lower(wanted).is_none() {
                    memory.restore();
                }
                memory.is_lowering.store(false, Ordering::Release);
            });
        }
    }

    fn lower(&self, wanted: Lowered) -> Option<()> {
        let (limit, guard) = (self.limit.as_ref()?, &self.reclaimer.guard);
        limit.cgroup.usage().ok().filter(|usage| *usage < wanted.warning_bytes)?;
        guard.add(limit);
        self.source.warn_at(Some(wanted.warning_bytes));
        limit.lower(wanted, self.reclaimable(Some(wanted))).then_some(())?;
        let warning = limit.cgroup.warning(wanted.warning_bytes).ok()?;
        guard.listen(&warning, limit.cgroup.id()).ok()?;
        *self.warning.lock() = Some(warning);
        Some(())
    }

    fn restore(&self) {
        self.source.warn_at(None);
        self.limit.iter().for_each(|limit| limit.restore());
    }

    fn wanted(&self) -> Option<Lowered> {
        self.function.footprint.lock().lowered(self.function.full_bytes, self.reclaimer.after_calls)
    }

    fn reclaimable(&self, lowered: Option<Lowered>) -> u64 {
        lowered.map_or(0, |lowered| self.function.full_bytes - lowered.limit_bytes)
    }
}
