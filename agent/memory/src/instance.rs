//! One instance's memory: its peak in each call, and when its limit moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use levada_cgroup::{Paused, Warning};
use levada_system::blocking;
use parking_lot::Mutex;
use prometheus::IntGauge;

use crate::footprint::{Footprint, Lowered, STEP_BYTES};
use crate::guard::Guard;
use crate::ledger::Booking;
use crate::limit::{Lending, Limit};
use crate::source::Source;

/// How long quick calls share one reading. Without the probes, a reading takes system calls.
const SLOW_READING_INTERVAL: Duration = Duration::from_millis(20);

/// How often, and how many times, a pause is checked for having taken effect.
const PAUSE_CHECKS: (Duration, u32) = (Duration::from_millis(5), 400);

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
    /// True while no new lowering may begin.
    is_held: AtomicBool,
    /// True if a lowering has failed since the manager's last round.
    was_refused: AtomicBool,
    /// True if the instance has been paused since its last call ended.
    was_paused: AtomicBool,
    /// True if a pause may have changed what a system call returned.
    was_disturbed: AtomicBool,
    last_reading: Mutex<Option<(Instant, u64)>>,
    /// The gauges of the latest peak and of the highest.
    gauges: [IntGauge; 2],
}

impl InstanceMemory {
    pub(crate) fn new(
        reclaimer: Arc<Reclaimer>,
        function: Arc<FunctionMemory>,
        source: Source,
        booking: Arc<Booking>,
        lending: Lending,
    ) -> Self {
        let limit = source.cgroup().map(|it| Arc::new(Limit::new(it.clone(), booking, lending)));
        let (gauges, (warning, was_refused, was_paused, was_disturbed, last_reading)) =
            ((function.gauges)(source.name()), Default::default());
        Self {
            reclaimer,
            function,
            source,
            limit,
            warning,
            is_held: true.into(),
            was_refused,
            was_paused,
            was_disturbed,
            last_reading,
            gauges,
        }
    }

    /// Tells of each change to the limit, and whether the instance is paused. A paused instance goes
    /// on only through this.
    pub async fn follow(self: Arc<Self>, tell: impl Fn(u64, bool)) {
        let Some(limit) = &self.limit else { return };
        loop {
            limit.changed.notified().await;
            while limit.is_paused.load(Ordering::SeqCst) {
                tell(limit.booked_bytes(), true);
                self.was_paused.store(true, Ordering::SeqCst);
                self.complete_pause(limit).await;
                limit.booking.ledger.when_freed(|| limit.restore().then_some(())).await;
                // The guard may pause it once more at any point, so the flag is cleared first.
                limit.is_paused.store(false, Ordering::SeqCst);
                limit.cgroup.resume();
            }
            tell(limit.booked_bytes(), false);
        }
    }

    /// Waits until every thread has stopped, also in processes that were forked meanwhile.
    async fn complete_pause(&self, limit: &Limit) {
        let mut paused = Paused::NotYet;
        for _ in 0..PAUSE_CHECKS.1 {
            let cgroup = limit.cgroup.clone();
            paused = blocking(move || (cgroup.pause(), cgroup.inspect_pause()).1).await;
            if paused != Paused::NotYet {
                break;
            }
            tokio::time::sleep(PAUSE_CHECKS.0).await;
        }
        self.was_disturbed.fetch_or(paused != Paused::Cleanly, Ordering::SeqCst);
    }

    /// Lets the limit be lowered from now on. An instance that is loading keeps all its `memory`, as
    /// a pause would count against its `start_timeout`.
    pub fn allow_lowering(self: &Arc<Self>) {
        self.allow_lowering_later();
        self.lower_if_due();
    }

    /// Lets the limit be lowered if the instance lasts until the manager's next round.
    pub fn allow_lowering_later(&self) {
        self.is_held.store(false, Ordering::Release);
    }

    /// Returns the peak since this was last asked.
    pub fn take_peak(&self) -> Option<u64> {
        self.source.take_peak()
    }

    /// Raises the limit if another instance of its function has grown. Returns false if there is no
    /// room for that.
    pub fn begin_call(&self) -> bool {
        let Some(limit) = &self.limit else { return true };
        let reclaimed = limit.reclaimed_bytes();
        if reclaimed == 0 || reclaimed < self.reclaimable(self.wanted()) + STEP_BYTES {
            return true;
        }
        limit.restore().then(|| self.source.warn_at(None)).is_some()
    }

    /// True if the instance was refused memory at a lowered limit. Its function then gets all of
    /// its `memory`, until the refusal is forgotten like any other peak.
    ///
    /// A call that `has_failed` after a pause counts too, as a pause can interrupt a system call.
    pub fn has_hit_lowered_limit(&self, has_failed: bool) -> bool {
        let has_hit = self.source.cgroup().is_some_and(|cgroup| cgroup.take_refused())
            || self.was_disturbed.load(Ordering::SeqCst)
            || has_failed && self.was_paused.load(Ordering::SeqCst);
        if has_hit {
            self.note_peak(self.function.full_bytes);
        }
        has_hit
    }

    /// Returns the call's peak, and lowers the limit if that is due.
    pub fn end_call(self: &Arc<Self>) -> u64 {
        let peak = self.end_last_call();
        if let Some(limit) = self.limit.as_ref().filter(|_| self.has_grown()) {
            limit.has_grown.store(false, Ordering::SeqCst);
            self.was_paused.store(false, Ordering::SeqCst);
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
        self.was_refused.store(false, Ordering::Relaxed);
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
                if peak as i64 > highest.get() {
                    // Instances on other threads raise the same gauge.
                    let _alone = self.function.footprint.lock();
                    highest.set(highest.get().max(peak as i64));
                }
                last.insert((Instant::now(), peak)).1
            }
        }
    }

    fn lower_if_due(self: &Arc<Self>) {
        if let Some(limit) = &self.limit
            && limit.may_be_lowered()
            && !self.was_refused.load(Ordering::Relaxed)
            && let Some(wanted) = self.wanted()
            && self.reclaimable(Some(wanted)) >= limit.reclaimed_bytes() + STEP_BYTES
            && !self.is_held.swap(true, Ordering::Acquire)
        {
            let (memory, limit) = (self.clone(), limit.clone());
            // Setting a warning can take the kernel many milliseconds.
            tokio::task::spawn_blocking(move || {
                let is_below = limit.cgroup.usage().is_ok_and(|usage| usage < wanted.warning_bytes);
                if is_below && memory.lower(&limit, wanted).is_none() {
                    memory.was_refused.store(true, Ordering::Relaxed);
                    limit.raise();
                    memory.source.warn_at(None);
                }
                memory.is_held.store(false, Ordering::Release);
            });
        }
    }

    fn lower(&self, limit: &Arc<Limit>, wanted: Lowered) -> Option<()> {
        let guard = &self.reclaimer.guard;
        guard.add(limit);
        self.source.warn_at(Some(wanted.warning_bytes));
        limit.lower(wanted).then_some(())?;
        let warning = limit.cgroup.warning(wanted.warning_bytes).ok()?;
        guard.listen(&warning, limit.cgroup.id()).ok()?;
        *self.warning.lock() = Some(warning);
        Some(())
    }

    fn wanted(&self) -> Option<Lowered> {
        self.function.footprint.lock().lowered(self.function.full_bytes, self.reclaimer.after_calls)
    }

    fn reclaimable(&self, lowered: Option<Lowered>) -> u64 {
        lowered.map_or(0, |lowered| self.function.full_bytes - lowered.limit_bytes)
    }
}
