//! Runs the engine's calls on instances: carries out the scaler's orders, and tells it what came
//! of them.

mod backlog;
mod call_time;
mod context;
mod conversation;
mod desk;
mod exec;
mod gates;
mod job;
mod lambda;
mod launching;
mod life;
mod line;
mod output;
mod packages;
mod pool;
mod scaler;
pub(crate) mod sdk;
mod warming;
mod wire;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use job::Job;
use levada_engine::{Call, CallId, Event, Outcome, Time};
use levada_proto::{Failure, FailureKind, RunId};
use levada_steplog::Step;
use levada_workflow::Protocol;
use life::Life;
pub(crate) use life::{Report, Site};
pub(crate) use packages::Packages;
use prometheus::IntGauge;
use rustc_hash::FxHashMap;
pub(crate) use scaler::Room;
use scaler::{Order, Scaler};
use tokio::sync::{mpsc, oneshot};

use crate::catalog::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct InstanceId(u64);

/// One function of one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PoolId(u64);

impl PoolId {
    fn of(version: &Version, function: usize) -> Self {
        Self(u64::from(version.number) << 32 | function as u64)
    }

    /// The version's number, and the function.
    fn split(self) -> (u32, usize) {
        ((self.0 >> 32) as u32, self.0 as u32 as usize)
    }
}

/// How many instances may die just before they get a call, before the call is blamed.
const MAX_MISSED_DELIVERIES: u32 = 3;

pub(crate) struct Instances {
    site: Arc<Site>,
    scaler: Scaler<CallId>,
    versions: FxHashMap<u32, Arc<Version>>,
    handles: FxHashMap<InstanceId, Handle>,
    jobs: FxHashMap<CallId, Job>,
    /// Calls that may still be running. The engine hears when they have stopped.
    cancelled: FxHashMap<CallId, InstanceId>,
    gates: FxHashMap<PoolId, gates::Gate>,
    /// Calls that wait for a lease from their run's home.
    lapsed: Vec<CallId>,
    warming: warming::Warming,
    events: VecDeque<Event>,
}

struct Handle {
    calls: mpsc::UnboundedSender<Arc<Call>>,
    stop: Option<oneshot::Sender<()>>,
    count: IntGauge,
    /// Empty until it is ready.
    starting: Range<Time>,
}

impl Instances {
    pub fn new(site: Arc<Site>, capacity: Room) -> Self {
        Self {
            site,
            scaler: Scaler::new(capacity),
            versions: FxHashMap::default(),
            handles: FxHashMap::default(),
            jobs: FxHashMap::default(),
            cancelled: FxHashMap::default(),
            gates: FxHashMap::default(),
            lapsed: Vec::new(),
            warming: warming::Warming::default(),
            events: VecDeque::new(),
        }
    }

    pub fn add_version(&mut self, version: &Arc<Version>) {
        if self.versions.insert(version.number, version.clone()).is_some() {
            return;
        }
        for (index, function) in version.workflow.functions.iter().enumerate() {
            let settings = pool::Settings {
                max_instances: function.max_instances.unwrap_or(u32::MAX),
                memory_bytes: function.memory_bytes,
                grace: function.grace,
                takes_ahead: desk::suits(function) && function.spacing.is_none(),
            };
            self.scaler.add_pool(PoolId::of(version, index), settings);
            self.gates.extend(
                function.spacing.map(|_| (PoolId::of(version, index), gates::Gate::default())),
            );
        }
    }

    /// Stops the instances of the other versions. Their calls get no outcome, as that is not their fault.
    pub fn retain_versions(&mut self, wanted: impl Fn(u32) -> bool, now: Time) {
        self.obey(now);
        let unwanted: Vec<_> = self.versions.extract_if(|number, _| !wanted(*number)).collect();
        for (_, version) in unwanted {
            for function in 0..version.workflow.functions.len() {
                let pool = PoolId::of(&version, function);
                let waiting = self.gates.remove(&pool).into_iter().flat_map(|gate| gate.waiting);
                for call in waiting.chain(self.scaler.close_pool(pool)) {
                    self.jobs.remove(&call);
                }
            }
        }
    }

    /// None for a function that no plan puts here, whose instances are kept only for a moment.
    pub fn set_min_instances(
        &mut self,
        version: &Version,
        function: usize,
        count: Option<u32>,
        now: Time,
    ) {
        self.scaler.set_min_instances(PoolId::of(version, function), count, now);
    }

    /// Starts that many instances of each function, as far as there is room, but at least one.
    pub fn warm(
        &mut self,
        version: &Version,
        wanted: Vec<(usize, u32)>,
        reply: warming::Reply,
        now: Time,
    ) {
        if self.versions.contains_key(&version.number) {
            let pools: Vec<_> = wanted
                .into_iter()
                .map(|(function, count)| (PoolId::of(version, function), count))
                .collect();
            self.scaler.warm(&pools, now);
            self.warming.add(pools.into_iter().map(|(pool, _)| pool).collect(), reply);
            self.warming.check(&mut self.scaler);
        }
    }

    /// The instances of a function that have had a call lately.
    pub fn in_use(&self, version: &Version, function: usize, now: Time) -> u32 {
        self.scaler.in_use(PoolId::of(version, function), now)
    }

    pub fn submit(&mut self, version: &Arc<Version>, call: Call, now: Time) {
        let id = call.id;
        self.jobs.insert(id, Job::new(version, call, now));
        self.enqueue(id, now);
    }

    /// Queues the calls whose leases hold again.
    pub fn resume_lapsed(&mut self, now: Time) {
        for call in std::mem::take(&mut self.lapsed) {
            match self.jobs.get(&call) {
                Some(job) if self.versions.contains_key(&job.version.number) => {
                    self.enqueue(call, now)
                }
                _ => _ = self.jobs.remove(&call),
            }
        }
    }

    pub fn cancel(&mut self, call: CallId, now: Time) {
        // An instance that the scaler takes for busy must have been given its call.
        self.obey(now);
        let running_on = self.scaler.cancel(call, now);
        let holder = self.jobs.remove(&call).and_then(|job| {
            job.record(&self.site.recorder, &Err(job.why_stopped(now)), now);
            self.leave_gate(job.pool(), call, now)
        });
        holder.inspect(|holder| _ = self.scaler.answered(*holder, None, now));
        match running_on.filter(|_| holder.is_none()) {
            Some(instance) => _ = self.cancelled.insert(call, instance),
            None => self.end(call, stopped(), now),
        }
    }

    pub fn hear(&mut self, id: InstanceId, report: Report, now: Time) {
        if !self.cancelled.is_empty() {
            self.end_cancelled(id, &report, now);
        }
        match report {
            Report::Started { took } => {
                self.handles.entry(id).and_modify(|handle| handle.starting.end = now);
                self.scaler.started(id, took, now);
                self.warming.check(&mut self.scaler);
            }
            Report::StartFailed(failure) => {
                if let Some(pool) = self.scaler.starting_pool(id) {
                    self.warming.fail(pool, &failure, &mut self.scaler);
                }
                let began = self.handles.get(&id).map_or(now, |handle| handle.starting.start);
                for call in self.scaler.start_failed(id, now) {
                    self.jobs.entry(call).and_modify(|job| job.note_start(began..now));
                    self.end(call, Err(failure.clone()), now);
                }
            }
            Report::Answered { outcome, peak_bytes, took, .. } => {
                let Some(call) = self.scaler.answered(id, took, now) else { return };
                let job = self.jobs.get_mut(&call).expect("the scaler has only live calls");
                job.peak_bytes = peak_bytes.filter(|peak| *peak > 0);
                let meters = job.version.meters.step(job.call.place.op);
                meters.duration.observe((now - job.since).as_secs_f64());
                self.end(call, outcome, now);
            }
            Report::Lapsed(_) => {
                self.scaler.declined(id, now).into_iter().for_each(|call| self.requeue(call, now))
            }
            Report::GivenBack(calls) => self.scaler.given_back(id, &calls, now),
            Report::Lost(failure) => {
                let Some(call) = self.scaler.lost(id, now) else { return };
                match (failure, self.jobs.get_mut(&call)) {
                    (None, Some(job)) if job.missed_deliveries < MAX_MISSED_DELIVERIES => {
                        job.missed_deliveries += 1;
                        self.requeue(call, now);
                    }
                    (failure, _) => {
                        let message = "its instances keep ending before they can be given the call";
                        self.end(
                            call,
                            Err(failure.unwrap_or(Failure::new(FailureKind::Crashed, message))),
                            now,
                        );
                    }
                }
            }
            Report::Squeezed => {
                if let Some((call, job)) =
                    self.scaler.lost(id, now).and_then(|call| Some((call, self.jobs.get(&call)?)))
                {
                    job.version.meters.function(job.call.function).squeezed.inc();
                    self.requeue(call, now);
                }
            }
            Report::Outdated => {
                self.scaler.lost(id, now).into_iter().for_each(|call| self.requeue(call, now))
            }
            Report::Begun(call) => {
                if let Some(job) = self.jobs.get_mut(&call) {
                    job.note_start(job.since..now);
                    job.began_at = Some(now);
                }
                self.events.push_back(Event::CallStarted(call));
            }
            Report::Gate(opening) => self.open_gate(opening, now),
            Report::Gone => {
                self.handles.remove(&id).inspect(|handle| handle.count.dec());
                self.scaler.gone(id, now);
            }
        }
    }

    fn end_cancelled(&mut self, id: InstanceId, report: &Report, now: Time) {
        let mut calls = match report {
            Report::Answered { call, .. } | Report::Lapsed(call) => vec![*call],
            Report::GivenBack(calls) => calls.clone(),
            Report::Gone => {
                self.cancelled.iter().filter(|(_, at)| **at == id).map(|(call, _)| *call).collect()
            }
            _ => return,
        };
        calls.retain(|call| self.cancelled.remove(call).is_some());
        calls.into_iter().for_each(|call| self.end(call, stopped(), now));
    }

    pub fn tick(&mut self, now: Time) {
        self.scaler.tick(now);
        self.warming.check(&mut self.scaler);
    }

    pub fn heard_up_to(&mut self, time: Time, now: Time) {
        self.scaler.heard_up_to(time, now);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.scaler.next_deadline()
    }

    /// The next thing that the engine should know.
    pub fn poll_event(&mut self, now: Time) -> Option<Event> {
        self.obey(now);
        self.events.pop_front()
    }

    /// Calls that are queued or running.
    pub fn calls(&self) -> usize {
        self.jobs.len()
    }

    pub fn under_way(&self, run: RunId, now: Time) -> impl Iterator<Item = Step<'_>> {
        let jobs = self.jobs.values().filter(move |job| job.call.run == run);
        jobs.map(move |job| job.so_far(&self.site.recorder, now))
    }

    /// The slots of its instances, and the `memory` that they have asked for.
    pub fn room_used(&self) -> Room {
        self.scaler.used()
    }

    pub fn all_gone(&self) -> bool {
        self.handles.is_empty()
    }

    fn obey(&mut self, now: Time) {
        while let Some(order) = self.scaler.poll_order() {
            match order {
                Order::Start(id, pool) => self.start(id, pool, now),
                Order::Stop(id) => _ = self.handles.get_mut(&id).map(|handle| handle.stop.take()),
                Order::Run(id, call) if !self.gates.is_empty() && self.hold_for_turn(id, call) => {}
                Order::Run(id, call) => self.deliver(id, call, now),
                Order::Ahead(id, call) => self.hand_over(id, call),
                Order::Begin(call) => self.begin(call, now),
            }
        }
    }

    fn start(&mut self, id: InstanceId, pool: PoolId, now: Time) {
        let (version, function) = pool.split();
        let version = self.versions[&version].clone();
        let meters = version.meters.function(function);
        meters.cold_starts.inc();
        meters.instances.inc();
        let ((calls, taken), (stop, stopped)) = (mpsc::unbounded_channel(), oneshot::channel());
        self.handles.insert(
            id,
            Handle { calls, stop: Some(stop), count: meters.instances, starting: now..now },
        );
        tokio::spawn(Life { id, site: self.site.clone(), version, function }.run(taken, stopped));
    }

    fn deliver(&mut self, id: InstanceId, call: CallId, now: Time) {
        self.hand_over(id, call);
        self.begin(call, now);
    }

    fn hand_over(&mut self, id: InstanceId, call: CallId) {
        let Some(job) = self.jobs.get_mut(&call) else { return };
        let handle = &self.handles[&id];
        job.note_start(handle.starting.clone());
        // If the instance has just died, its report puts the call back in the queue.
        _ = handle.calls.send(job.call.clone());
    }

    fn begin(&mut self, call: CallId, now: Time) {
        let Some(job) = self.jobs.get_mut(&call) else { return };
        let waited = now - std::mem::replace(&mut job.since, now);
        job.version.meters.step(job.call.place.op).queue.observe(waited.as_secs_f64());
        if job.version.workflow.functions[job.call.function].protocol != Protocol::Exec {
            job.began_at = Some(now);
            self.events.push_back(Event::CallStarted(call));
        }
    }

    fn requeue(&mut self, call: CallId, now: Time) {
        self.jobs.entry(call).and_modify(|job| job.began_at = None);
        self.enqueue(call, now);
        self.events.push_back(Event::CallRequeued(call));
    }

    fn end(&mut self, call: CallId, outcome: Outcome, now: Time) {
        if let Some(job) = self.jobs.remove(&call) {
            job.record(&self.site.recorder, &outcome, now);
            self.leave_gate(job.pool(), call, now);
        }
        self.events.push_back(Event::CallEnded(call, outcome));
    }
}

fn stopped() -> Outcome {
    Err(Failure::new(FailureKind::Cancelled, "the call was cancelled"))
}
