//! Follows each call from the engine to an instance and back, and carries out the scaler's orders.

mod offloads;
mod reports;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use levada_engine::{Call, CallId, CallSource, Event, Outcome, Time};
use levada_proto::{Failure, FailureKind, Offer, PlanId, RunId, ShardId};
use levada_workflow::Protocol;
use rustc_hash::FxHashMap;

use crate::calls::{CallRecord, Entry};
use crate::holdings::{Capacity, Resources};
use crate::ids::{DeviceId, InstanceId, PoolId, Version};
use crate::interface::{Effect, GUEST_PATIENCE};
use crate::pool::Settings;
use crate::rate::RateLimiter;
use crate::scaler::{Order, Scaler};
use crate::warming::Warming;

/// Queues calls, gives them to instances, and tells the engine how they ended.
pub struct Dispatcher<V> {
    /// The one table of calls. Queues elsewhere hold only ids.
    calls: FxHashMap<CallId, Entry<V>>,
    /// How many of `calls` are cancelled.
    cancelled: usize,
    /// Calls that wait for a lease from their run's home.
    awaiting_lease: Vec<CallId>,
    /// Calls whose functions have asked to be tried again, with when.
    deferred: BTreeSet<(Time, CallId)>,
    /// What this node offers.
    offer: Arc<Offer>,
    /// The pools whose functions cannot run on this node, each with the calls that wait for another.
    stranded: BTreeMap<PoolId, BTreeSet<(ShardId, CallId)>>,
    /// Other nodes' calls that may be given back, with when to see whether they are still queued.
    guests: BTreeSet<(Time, CallId)>,
    rate_limiters: FxHashMap<PoolId, RateLimiter>,
    scaler: Scaler<CallId>,
    /// The versions that have pools, by their number.
    versions: FxHashMap<u32, Arc<V>>,
    /// For each instance that is not gone, the time that its start took. Empty until it is ready.
    starts: FxHashMap<InstanceId, Range<Time>>,
    warming: Warming,
    events: VecDeque<Event>,
    effects: VecDeque<Effect<V>>,
}

impl<V: Version> Dispatcher<V> {
    pub fn new(capacity: Capacity, offer: Arc<Offer>) -> Self {
        let mut scaler = Scaler::new(capacity);
        for (kind, devices) in &offer.devices {
            let id = |number| DeviceId { kind: kind.clone(), number };
            scaler.add_devices((0..devices.count).map(id));
        }
        Self {
            calls: FxHashMap::default(),
            cancelled: 0,
            awaiting_lease: Vec::new(),
            deferred: BTreeSet::new(),
            rate_limiters: FxHashMap::default(),
            offer,
            stranded: BTreeMap::new(),
            guests: BTreeSet::new(),
            scaler,
            versions: FxHashMap::default(),
            starts: FxHashMap::default(),
            warming: Warming::default(),
            events: VecDeque::new(),
            effects: VecDeque::new(),
        }
    }

    /// Opens a pool for each of the version's functions.
    pub fn add_version(&mut self, version: &Arc<V>) {
        if self.versions.insert(version.number(), version.clone()).is_some() {
            return;
        }
        for (index, function) in version.workflow().functions.iter().enumerate() {
            let pool = PoolId::of(&**version, index);
            let settings = Settings {
                workflow: version.workflow().name.as_str().into(),
                max_instances: function.max_instances.unwrap_or(u32::MAX),
                memory_bytes: function.memory_bytes,
                grace: function.grace,
                pipelines: version.can_pipeline(index) && function.spacing.is_none(),
                calls_at_once: function.calls_per_instance,
                devices: function.needs.devices.clone(),
            };
            if !self.offer.meets(&settings.workflow, &function.needs) {
                self.stranded.insert(pool, BTreeSet::new());
            }
            self.scaler.add_pool(pool, settings);
            self.rate_limiters.extend(function.spacing.map(|gap| (pool, RateLimiter::new(gap))));
        }
    }

    /// Stops the instances of all other versions. Their calls get no outcome, as they are not at
    /// fault.
    pub fn retain_versions(&mut self, is_wanted: impl Fn(u32) -> bool, now: Time) {
        self.follow_orders(now);
        for (_, version) in self.versions.extract_if(|number, _| !is_wanted(*number)) {
            for function in 0..version.workflow().functions.len() {
                let pool = PoolId::of(&*version, function);
                let limited = self.rate_limiters.remove(&pool).map(RateLimiter::into_waiting);
                let stranded = self.stranded.remove(&pool).into_iter().flatten().map(|it| it.1);
                for call in limited
                    .into_iter()
                    .flatten()
                    .chain(stranded)
                    .chain(self.scaler.close_pool(pool))
                {
                    self.calls.remove(&call);
                }
            }
        }
    }

    /// Returns true if this node meets the needs of a function, whose version has been added.
    pub fn can_run(&self, version: &V, function: usize) -> bool {
        !self.stranded.contains_key(&PoolId::of(version, function))
    }

    /// Sets how many instances stay when idle. With None, no plan puts the function on this node,
    /// and its instances stay only for a moment.
    pub fn set_min_instances(
        &mut self,
        version: &V,
        function: usize,
        count: Option<u32>,
        now: Time,
    ) {
        self.scaler.set_min_instances(PoolId::of(version, function), count, now);
    }

    /// Starts the wanted number of instances of each function as far as there is room, and at least
    /// one. `Effect::Warmed` follows.
    pub fn warm(&mut self, plan: PlanId, version: &V, wanted: &[(usize, u32)], now: Time) {
        if !self.versions.contains_key(&version.number()) {
            let closed = Err("the agent is stopping".to_owned());
            return self.effects.push_back(Effect::Warmed(plan, closed));
        }
        let in_pool = |&(function, count)| (PoolId::of(version, function), count);
        let pools: Vec<_> = wanted.iter().map(in_pool).collect();
        self.scaler.warm(&pools, now);
        self.warming.add(plan, pools.into_iter().map(|(pool, _)| pool).collect());
        self.announce_warm();
    }

    /// Counts the instances of a function that have had a call lately.
    pub fn in_use(&self, version: &V, function: usize, now: Time) -> u32 {
        self.scaler.in_use(PoolId::of(version, function), now)
    }

    /// Queues a call. Its version must have been added. `poll_effect` returns `Effect::Deliver`
    /// once the scaler has chosen an instance.
    pub fn submit(&mut self, version: &Arc<V>, call: Call, now: Time) {
        let id = call.id;
        if call.source == CallSource::Overflow {
            self.guests.insert((now + GUEST_PATIENCE, id));
        }
        self.calls.insert(id, Entry::new(version, call, now));
        self.enqueue(id, now);
    }

    /// Queues the calls whose leases hold again.
    pub fn lease_extended(&mut self, now: Time) {
        std::mem::take(&mut self.awaiting_lease)
            .into_iter()
            .for_each(|call| self.resume(call, now));
    }

    /// Queues a call that has waited outside its pool, unless it or its version is gone.
    fn resume(&mut self, call: CallId, now: Time) {
        match self.calls.get(&call) {
            Some(entry) if self.versions.contains_key(&entry.version.number()) => {
                self.enqueue(call, now)
            }
            _ => _ = self.calls.remove(&call),
        }
    }

    /// Delivers the call that waits for a rate token. This answers `Effect::RequestRateToken`.
    pub fn rate_token_granted(&mut self, pool: PoolId, now: Time) {
        let limiter = self.rate_limiters.get_mut(&pool);
        if let Some((instance, call)) = limiter.and_then(|limiter| limiter.take_token(now)) {
            self.deliver(instance, call);
            self.begin(call, now);
            self.submit_next_limited(pool, now);
        }
    }

    /// Stops a call. The engine hears of its end only when no instance can be running it.
    pub fn cancel(&mut self, call: CallId, now: Time) {
        // An instance that the scaler takes for busy must have been given its call.
        self.follow_orders(now);
        let Some(entry) = self.calls.get_mut(&call) else {
            return self.events.push_back(Event::CallEnded(call, cancelled()));
        };
        if entry.is_cancelled() {
            return;
        }
        entry.call.cancelled.set();
        self.cancelled += 1;
        self.effects.push_back(Effect::CallEnded(entry.record(now), Err(entry.why_cancelled(now))));
        let (pool, instance) = (entry.pool(), entry.instance);
        self.stranded.entry(pool).and_modify(|calls| _ = calls.remove(&(call.shard(), call)));
        let is_with_instance = self.scaler.cancel(pool, instance, call, now);
        let reserved = self.leave_rate_limiter(pool, call, now);
        reserved.inspect(|instance| _ = self.release(*instance, call, now));
        if !is_with_instance || reserved.is_some() {
            self.end_if_cancelled(call);
        }
    }

    /// Does what is due by now. It must also be called about once a second.
    pub fn tick(&mut self, now: Time) {
        self.scaler.tick(now);
        while let Some(&(due, call)) = self.deferred.first()
            && due <= now
        {
            self.deferred.pop_first();
            self.resume(call, now);
        }
        for pool in Vec::from_iter(self.rate_limiters.keys().copied()) {
            self.submit_next_limited(pool, now);
        }
        self.give_back_guests(now);
        self.announce_warm();
    }

    /// Notes that every answer which an instance had sent by `time` has been reported.
    pub fn heard_up_to(&mut self, time: Time, now: Time) {
        self.scaler.heard_up_to(time, now);
    }

    /// Returns when `tick` is next needed.
    pub fn next_deadline(&self) -> Option<Time> {
        let limiters = self.rate_limiters.values().filter_map(RateLimiter::next_deadline);
        let deferred = self.deferred.first().map(|(due, _)| *due);
        limiters.chain(self.scaler.next_deadline()).chain(deferred).min()
    }

    /// Returns the next thing that the engine should hear.
    pub fn poll_event(&mut self, now: Time) -> Option<Event> {
        self.follow_orders(now);
        self.events.pop_front()
    }

    pub fn poll_effect(&mut self, now: Time) -> Option<Effect<V>> {
        self.follow_orders(now);
        self.effects.pop_front()
    }

    /// Returns the shard that must carry out an effect, or None if any may. An instance's task is
    /// on one shard's thread, and a step's record must be made before its engine goes on.
    pub fn shard_for(&self, effect: &Effect<V>) -> Option<ShardId> {
        match effect {
            Effect::StartInstance { id, .. }
            | Effect::StopInstance(id)
            | Effect::Deliver(id, _)
            | Effect::Withdraw(id)
            | Effect::Cancel(id, _)
            | Effect::Sample(id) => self.scaler.shard_of(*id),
            Effect::CallEnded(record, _) => Some(record.call.id.shard()),
            Effect::Warmed(..) => Some(ShardId::FIRST),
            _ => None,
        }
    }

    /// Counts the calls that are queued or running.
    pub fn active_calls(&self) -> usize {
        self.calls.len() - self.cancelled
    }

    /// Lists a run's calls that are queued or running.
    pub fn under_way(&self, run: RunId, now: Time) -> impl Iterator<Item = CallRecord<V>> {
        let own = self.calls.values().filter(move |it| it.call.run == run && !it.is_cancelled());
        own.map(move |entry| entry.record(now))
    }

    /// Returns the slots of its instances, and the `memory` that they have asked for.
    pub fn resources_used(&self) -> Resources {
        self.scaler.used()
    }

    /// Puts a call in the first queue that it must pass.
    fn enqueue(&mut self, call: CallId, now: Time) {
        let entry = &self.calls[&call];
        let pool = entry.pool();
        if let Some(stranded) = self.stranded.get_mut(&pool) {
            match entry.call.source {
                CallSource::Own => _ = stranded.insert((call.shard(), call)),
                // This node has restarted with another offer since it said that it had room.
                _ => self.give_back(call),
            }
        } else if !entry.call.may_begin(now) {
            self.leave_rate_limiter(pool, call, now);
            self.awaiting_lease.push(call);
        } else if let Some(limiter) = self.rate_limiters.get_mut(&pool) {
            limiter.push(call);
            self.submit_next_limited(pool, now);
        } else {
            self.scaler.submit(pool, call, now);
        }
    }

    /// Passes the next call from a pool's rate limiter to the scaler, if one may go.
    fn submit_next_limited(&mut self, pool: PoolId, now: Time) {
        if let Some(call) = self.rate_limiters.get_mut(&pool).and_then(|it| it.admit(now)) {
            self.scaler.submit(pool, call, now);
        }
    }

    /// Removes a call from its pool's rate limiter, and returns the instance that was reserved for
    /// it.
    fn leave_rate_limiter(&mut self, pool: PoolId, call: CallId, now: Time) -> Option<InstanceId> {
        let reserved = self.rate_limiters.get_mut(&pool)?.remove(call);
        self.submit_next_limited(pool, now);
        reserved
    }

    /// Turns the scaler's pending orders into effects and events.
    fn follow_orders(&mut self, now: Time) {
        while let Some(order) = self.scaler.poll_order() {
            match order {
                Order::Start(id, pool) => {
                    let (number, function) = pool.split();
                    let version = self.versions[&number].clone();
                    self.starts.insert(id, now..now);
                    let devices = self.scaler.devices_of(id);
                    self.effects.push_back(Effect::StartInstance {
                        id,
                        version,
                        function,
                        devices,
                    });
                }
                Order::Stop(id) => self.effects.push_back(Effect::StopInstance(id)),
                Order::Run(id, call) if self.reserve_for_token(id, call) => {}
                Order::Run(id, call) => {
                    self.deliver(id, call);
                    self.begin(call, now);
                }
                Order::Pipeline(id, call) => self.deliver(id, call),
                Order::Begin(call) => self.begin(call, now),
                Order::Cancel(id, call) => self.effects.push_back(Effect::Cancel(id, call)),
                Order::Sample(id) => self.effects.push_back(Effect::Sample(id)),
                Order::Withdraw(id) => self.effects.push_back(Effect::Withdraw(id)),
            }
        }
    }

    /// Has the instance wait with the call for a rate token. Returns false if it needs none.
    fn reserve_for_token(&mut self, id: InstanceId, call: CallId) -> bool {
        if self.rate_limiters.is_empty() {
            return false;
        }
        let Some(entry) = self.calls.get_mut(&call) else { return false };
        let pool = entry.pool();
        let Some(limiter) = self.rate_limiters.get_mut(&pool) else { return false };
        entry.instance = Some(id);
        if limiter.reserve(id) {
            let (version, function) = (entry.version.clone(), entry.call.function);
            self.effects.push_back(Effect::RequestRateToken { pool, version, function });
        }
        true
    }

    /// Gives a call to an instance. If the instance has just died, its report requeues the call.
    fn deliver(&mut self, id: InstanceId, call: CallId) {
        let Some(entry) = self.calls.get_mut(&call) else { return };
        entry.instance = Some(id);
        entry.count_cold_start(self.starts[&id].clone());
        self.effects.push_back(Effect::Deliver(id, entry.call.clone()));
    }

    /// Notes that a call is now first in its instance. An `exec` call begins when its process does.
    fn begin(&mut self, call: CallId, now: Time) {
        let Some(entry) = self.calls.get_mut(&call) else { return };
        let queued_for = now - std::mem::replace(&mut entry.since, now);
        let (version, op) = (entry.version.clone(), entry.call.place.op);
        self.effects.push_back(Effect::CallTaken { version, op, queued_for });
        if entry.function().protocol != Protocol::Exec {
            entry.began_at = Some(now);
            let is_paused = entry.instance.is_some_and(|id| self.scaler.is_paused(id));
            entry.resumed_at = if is_paused { Time::MAX } else { Time::ZERO };
            self.events.extend((!is_paused).then_some(Event::CallStarted(call)));
        }
    }

    /// Notes that an instance will not run a call. Returns the call, unless it was cancelled.
    fn release(&mut self, id: InstanceId, call: CallId, now: Time) -> Option<CallId> {
        match self.scaler.is_shared(id) {
            true => self.scaler.release_shared(id, call, false, now),
            false => self.scaler.released(id, now),
        }
    }

    fn end_if_cancelled(&mut self, call: CallId) {
        if self.calls.get(&call).is_some_and(Entry::is_cancelled) {
            self.calls.remove(&call);
            self.cancelled -= 1;
            self.events.push_back(Event::CallEnded(call, cancelled()));
        }
    }

    fn announce_warm(&mut self) {
        let warm = self.warming.take_warm(&mut self.scaler);
        self.effects.extend(warm.into_iter().map(|plan| Effect::Warmed(plan, Ok(()))));
    }
}

fn cancelled() -> Outcome {
    Err(Failure::new(FailureKind::Cancelled, "the call was cancelled"))
}
