//! The instances and the queue of one function, and how many instances it should have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use levada_engine::Time;

use crate::affinity::Affinity;
use crate::call_time::CallTime;
use crate::core_use::CoreUse;
use crate::ids::InstanceId;

pub(crate) const SPARE_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The idle timeout of a function's last instance. It is longer, as the next call would have to
/// wait for a start.
const LAST_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// The idle timeout for a function that no plan puts here. Its instances may be standing in for a
/// lost node.
const UNPLANNED_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// How late a call may be only because the cores are busy, which more instances would make worse.
const WAIT_FOR_A_CORE: Duration = Duration::from_millis(12);
/// A call that is overdue by this much is slow, and not just waiting for a core.
const SURELY_SLOW: Duration = Duration::from_millis(200);
/// A shard's own work for a call, which bounds how many instances it can keep busy.
const SHARD_SECONDS_A_CALL: f64 = 10e-6;
/// A call of this length is not slowed much by crossing to another shard's thread.
const CROSSING_IS_SLIGHT: Duration = Duration::from_millis(1);

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// The workflow's name. All its versions have one share of the node.
    pub workflow: Arc<str>,
    pub max_instances: u32,
    pub memory_bytes: u64,
    pub grace: Duration,
    /// Whether its instances can hold calls behind the running one.
    pub pipelines: bool,
    /// How many calls an instance runs at once.
    pub calls_at_once: u32,
    /// How many devices of each kind an instance has to itself.
    pub devices: BTreeMap<String, u32>,
}

pub(crate) struct Pool<C> {
    pub settings: Settings,
    /// How many instances stay when idle. None if no plan puts the function on this node.
    pub min_instances: Option<u32>,
    /// How many instances a new plan is waiting for.
    pub warming: u32,
    pub queue: BTreeSet<C>,
    /// Idle instances, with when each became idle, oldest first. The newest is used first, so the
    /// others age out.
    pub idle: Vec<(Time, InstanceId)>,
    /// Busy instances, with when each began its call.
    pub busy: BTreeSet<(Time, InstanceId)>,
    pub affinity: Affinity,
    pub starting: u32,
    pub stopping: u32,
    /// The duration of the quickest start so far. Slower ones were held up by other work.
    pub start_time: Option<Duration>,
    pub call_time: CallTime,
    /// The time up to which all answers are in. A call that seems to run past it may have ended.
    pub heard_up_to: Time,
    /// The memory limit that one of its instances last reported.
    pub latest_limit_bytes: Option<u64>,
    /// Since when it has wanted an instance for which there is no room.
    pub refused_since: Option<Time>,
    cores: u32,
    core_use: CoreUse,
    /// The most instances that can use the cores, by `core_use`.
    useful_instances: u32,
    next_sample_at: Time,
    /// How long slow calls have been queued since the last start was asked for.
    waited: Duration,
    queued_since: Option<Time>,
    failed_starts: u32,
    paused_until: Time,
}

impl<C> Pool<C> {
    pub fn new(settings: Settings, cores: u32) -> Self {
        Self {
            settings,
            min_instances: Some(0),
            warming: 0,
            queue: BTreeSet::new(),
            idle: Vec::new(),
            busy: BTreeSet::new(),
            affinity: Affinity::default(),
            starting: 0,
            stopping: 0,
            start_time: None,
            call_time: CallTime::default(),
            heard_up_to: Time::ZERO,
            latest_limit_bytes: None,
            refused_since: None,
            cores,
            core_use: CoreUse::default(),
            useful_instances: CoreUse::default().useful_instances(cores),
            next_sample_at: Time::ZERO,
            waited: Duration::ZERO,
            queued_since: None,
            failed_starts: 0,
            paused_until: Time::ZERO,
        }
    }

    pub fn size(&self) -> u32 {
        (self.idle.len() + self.busy.len()) as u32 + self.starting
    }

    /// True if a call or a new plan waits for this pool, so that it may evict idle instances.
    pub fn has_demand(&self) -> bool {
        !self.queue.is_empty() || self.warming > 0 && self.start_time.is_none() && self.size() == 0
    }

    pub fn lacks_first_instance(&self) -> bool {
        self.size() == 0 && self.has_demand()
    }

    /// Returns the most instances that it could use beyond those that it has, and at least one.
    pub fn instances_wanted(&self) -> u32 {
        let for_queue = (self.queue.len() as u32).div_ceil(self.settings.calls_at_once);
        let most = self.settings.max_instances.min(self.useful_instances);
        for_queue.saturating_sub(self.starting).min(most.saturating_sub(self.size())).max(1)
    }

    /// Returns false if the pool has grown past its use, so that its other instances should idle.
    pub fn has_core_to_spare(&self) -> bool {
        (self.busy.len() as u32) < self.useful_instances.max(self.min_instances.unwrap_or(0))
    }

    /// Returns true, once in a while, if a sample could let queued calls begin sooner.
    pub fn take_due_sample(&mut self, now: Time) -> bool {
        let is_due = now >= self.next_sample_at
            && !self.busy.is_empty()
            && self.settings.max_instances > 2 * self.cores
            // A queue that will soon be gone is not worth it.
            && (self.size() >= 2 * self.cores || self.call_time.recent().is_none());
        if is_due {
            self.next_sample_at = now + self.core_use.interval();
        }
        is_due
    }

    pub fn note_sample(&mut self, computing: Duration, of: Duration) {
        self.core_use.note(computing, of, self.call_time.recent().unwrap_or_default());
        self.useful_instances = self.core_use.useful_instances(self.cores);
    }

    /// Returns how many more instances would be of use, if the node had room for them.
    pub fn headroom(&self, now: Time) -> u32 {
        let most = self.settings.max_instances.min(self.useful_instances);
        if now < self.paused_until { 0 } else { most.saturating_sub(self.size()) }
    }

    /// Returns how many queued calls would begin sooner on a node with room, even after `delay` and
    /// a start there. That is none while the pool can grow, or if its calls are quick.
    pub fn overflow(&self, delay: Duration) -> u32 {
        let is_full = self.refused_since.is_some() || self.size() >= self.useful_instances;
        if !is_full || self.size() + self.stopping >= self.settings.max_instances {
            return 0;
        }
        let age = |busy: Option<&(Time, _)>| busy.map(|it| self.heard_up_to.saturating_sub(it.0));
        let call = match self.call_time.recent() {
            _ if self.size() == 0 => return self.queue.len() as u32,
            // If even the newest call is overdue, calls have become slower.
            Some(usual) => usual.max(age(self.busy.last()).unwrap_or_default()),
            None => age(self.busy.first()).unwrap_or_default(),
        };
        if call < WAIT_FOR_A_CORE {
            return 0;
        }
        let rounds = (self.start_time.unwrap_or_default() + delay).div_duration_f64(call);
        let free =
            (self.busy.len() as f64 * rounds) as u32 + self.starting + self.idle.len() as u32;
        (self.queue.len() as u32).saturating_sub(free.saturating_mul(self.settings.calls_at_once))
    }

    pub fn has_spare(&self) -> bool {
        self.size() > self.min_instances.unwrap_or(0)
    }

    /// Returns an instance that has been idle for long enough to stop.
    pub fn expired(&self, now: Time) -> Option<InstanceId> {
        let timeout = match self.min_instances {
            None => UNPLANNED_IDLE_TIMEOUT,
            Some(_) if self.size() == 1 => LAST_IDLE_TIMEOUT,
            Some(_) => SPARE_IDLE_TIMEOUT,
        };
        let &(since, instance) = self.idle.first()?;
        (self.has_spare() && now >= since + timeout).then_some(instance)
    }

    pub fn begin_start(&mut self) {
        self.starting += 1;
        self.refused_since = None;
        (self.waited, self.queued_since) = (Duration::ZERO, None);
    }

    /// Adds to the time for which slow calls have been queued with no instance starting.
    pub fn note_queue(&mut self, now: Time) {
        self.waited += self.queued_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        let is_slow = self.call_time.recent() > Some(WAIT_FOR_A_CORE);
        self.queued_since =
            (is_slow && !self.queue.is_empty() && self.starting == 0).then_some(now);
    }

    pub fn note_start(&mut self, took: Duration) {
        self.start_time = Some(self.start_time.map_or(took, |best| best.min(took)));
    }

    pub fn note_failed_start(&mut self, now: Time) {
        self.paused_until = now + Duration::from_secs(1 << self.failed_starts.min(6));
        self.failed_starts += 1;
    }

    pub fn note_call(&mut self, took: Duration) {
        self.failed_starts = 0;
        self.call_time.note(took);
    }

    /// True if the pool should start another instance now.
    pub fn wants_another(&self, now: Time) -> bool {
        if self.size() + self.stopping >= self.settings.max_instances {
            return false;
        }
        // A call or a deployment always gets its chance, whatever happened to earlier starts.
        if self.size() < self.warming || self.size() == 0 && !self.queue.is_empty() {
            return true;
        }
        now >= self.paused_until
            && (self.size() < self.min_instances.unwrap_or(0)
                || self.size() < self.useful_instances
                    && (self.waiting_is_slower(now) || self.crossing_is_slower()))
    }

    /// True if a shard makes many quick calls, and has no instance on its own thread.
    fn crossing_is_slower(&self) -> bool {
        self.affinity.lacking().is_some()
            && self.call_time.recent().is_some_and(|usual| usual < CROSSING_IS_SLIGHT)
    }

    /// True if some call would still be queued by the time that a new instance had started.
    fn waiting_is_slower(&self, now: Time) -> bool {
        let Some(start) = self.start_time.filter(|_| !self.queue.is_empty()) else { return false };
        // A single burst may not be worth a start, but repeated bursts add up to one.
        if self.waited >= start {
            return true;
        }
        let start = start.as_secs_f64();
        let usual = self.call_time.mean().unwrap_or_default().as_secs_f64();
        // If even the newest call is overdue, calls have become slower than the average says.
        let newest = self.busy.last().map_or(now, |began| began.0);
        let overdue = self.heard_up_to.saturating_sub(newest + WAIT_FOR_A_CORE);
        // Or the calls have only lost their cores, so a pool of quick calls at most doubles at
        // once.
        let is_quick = self.call_time.recent().is_some_and(|usual| usual < WAIT_FOR_A_CORE);
        let is_doubling =
            is_quick && overdue < SURELY_SLOW && self.starting as usize >= self.busy.len();
        let call = if is_doubling { usual } else { overdue.as_secs_f64().max(usual) }.max(1e-6);
        if self.size() as f64
            >= self.affinity.shards().max(1) as f64 * (1.0 + call / SHARD_SECONDS_A_CALL)
        {
            return false;
        }
        let taken_by_busy = self.busy.iter().map(|&(began, _)| {
            let age = |at: Time| at.saturating_sub(began).as_secs_f64();
            // The longer a call is overdue, the longer it is likely to go on.
            let left = (usual - age(now)).max(age(self.heard_up_to) - usual).max(0.0);
            if left <= start { 1.0 + (start - left) / call } else { 0.0 }
        });
        let taken_by_new = f64::from(self.starting) * (start / call).max(1.0);
        let taken = taken_by_busy.sum::<f64>() + taken_by_new;
        self.queue.len() as f64 > taken * f64::from(self.settings.calls_at_once)
    }
}
