//! Decides which instance takes which call, and when instances start and stop. It has no I/O or
//! clock: it is told what happened, and gives orders.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use levada_engine::Time;
use levada_proto::ShardId;
use rustc_hash::FxHashMap;

use crate::affinity::Queued;
use crate::holdings::{Capacity, Holdings, Resources};
use crate::ids::{DeviceId, InstanceId, PoolId};
use crate::interface::PIPELINE_PATIENCE;
use crate::pool::{Pool, Settings};

/// An instance that has been idle this long gives way to any function with calls waiting.
const EVICTABLE_AFTER: Duration = Duration::from_secs(1);

/// What the scaler tells the dispatcher to do.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Order<C> {
    Start(InstanceId, PoolId),
    Run(InstanceId, C),
    /// Give the instance this call, behind those that it has.
    Pipeline(InstanceId, C),
    /// A pipelined call is now first in its instance.
    Begin(C),
    /// Have the instance give back the pipelined calls that it has not begun.
    Withdraw(InstanceId),
    /// Tell the instance that this call of its is cancelled.
    Cancel(InstanceId, C),
    /// Have the instance measure how much of its calls' time it wants a core.
    Sample(InstanceId),
    Stop(InstanceId),
}

struct Instance<C> {
    pool: PoolId,
    /// The shard on whose thread its task runs.
    shard: ShardId,
    state: State<C>,
    /// Its function's `memory`, or less while its limit is lowered.
    limit_bytes: u64,
    devices: Vec<DeviceId>,
    /// When its start ended.
    ready_at: Time,
}

#[derive(Clone, Copy)]
enum State<C> {
    Starting,
    Idle,
    /// Running a call. `call` is None once the call has been cancelled.
    Busy {
        since: Time,
        call: Option<C>,
    },
    /// Running the calls in `Scaler::shared`. It was given the last of them at `since`.
    Sharing {
        since: Time,
    },
    Stopping,
}

/// A call that waits in an instance, behind the running one.
struct Pipelined<C> {
    call: C,
    is_cancelled: bool,
}

/// The pools and their instances. Calls are served in the order of `C`.
pub(crate) struct Scaler<C> {
    cores: u32,
    /// The slots and the `memory` of the instances that are not gone.
    used: Resources,
    holdings: Holdings,
    /// The numbers of the devices that no instance has, by kind.
    free_devices: BTreeMap<String, BTreeSet<u32>>,
    pools: BTreeMap<PoolId, Pool<C>>,
    instances: FxHashMap<InstanceId, Instance<C>>,
    pipelines: FxHashMap<InstanceId, VecDeque<Pipelined<C>>>,
    shared: FxHashMap<InstanceId, Shared<C>>,
    /// Pools that want another instance.
    growing: BTreeSet<PoolId>,
    /// Instances that cannot go on until others have freed memory, with when each was paused.
    paused: BTreeMap<InstanceId, Time>,
    /// Instances whose call was cancelled, with when the call began and when its grace period ends.
    graces: Vec<(InstanceId, Time, Time)>,
    last_instance: u64,
    wake_at: Option<Time>,
    orders: VecDeque<Order<C>>,
}

/// The calls of a shared instance.
struct Shared<C> {
    /// The calls that are wanted, with when each began.
    running: BTreeMap<C, Time>,
    /// The cancelled calls, with when each one's grace period ends. That is None once it has.
    cancelled: BTreeMap<C, Option<Time>>,
    is_retiring: bool,
}

impl<C: Queued> Scaler<C> {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            cores: capacity.cores,
            used: Resources::default(),
            holdings: Holdings::new(capacity),
            free_devices: BTreeMap::new(),
            pools: BTreeMap::new(),
            instances: FxHashMap::default(),
            pipelines: FxHashMap::default(),
            shared: FxHashMap::default(),
            growing: BTreeSet::new(),
            paused: BTreeMap::new(),
            graces: Vec::new(),
            last_instance: 0,
            wake_at: None,
            orders: VecDeque::new(),
        }
    }

    pub fn poll_order(&mut self) -> Option<Order<C>> {
        self.orders.pop_front()
    }

    /// Returns when `tick` is next needed. It is also needed about once a second.
    pub fn next_deadline(&self) -> Option<Time> {
        self.wake_at
    }

    pub fn used(&self) -> Resources {
        self.used
    }

    pub fn shard_of(&self, id: InstanceId) -> Option<ShardId> {
        self.instances.get(&id).map(|instance| instance.shard)
    }

    pub fn add_pool(&mut self, id: PoolId, settings: Settings) {
        // A version may come back while its last instances are still ending.
        let pool = self.pools.entry(id).or_insert_with(|| {
            self.holdings.add_pool(&settings.workflow);
            Pool::new(settings.clone(), self.cores)
        });
        (pool.settings, pool.start_time) = (settings, None);
    }

    pub fn set_min_instances(&mut self, id: PoolId, count: Option<u32>, now: Time) {
        self.pool(id).min_instances = count;
        self.serve(id, now);
    }

    /// Stops a pool's instances, and returns the calls that the pool had. An instance whose call
    /// was cancelled stops after its grace period.
    pub fn close_pool(&mut self, id: PoolId) -> Vec<C> {
        self.pool(id).settings.max_instances = 0;
        let mut calls = self.empty_queue(id);
        let own = self.instances.iter().filter(|(_, instance)| instance.pool == id);
        for (instance, state) in own.map(|(id, own)| (*id, own.state)).collect::<Vec<_>>() {
            for pipelined in self.pipelines.get_mut(&instance).into_iter().flatten() {
                let was_cancelled = std::mem::replace(&mut pipelined.is_cancelled, true);
                calls.extend((!was_cancelled).then_some(pipelined.call));
            }
            if matches!(state, State::Sharing { .. }) {
                calls.extend(self.take_shared(instance));
                self.retire(instance);
            } else if !matches!(state, State::Busy { call: None, .. }) {
                calls.extend(self.stop(instance));
            }
        }
        self.drop_if_closed(id);
        calls
    }

    pub fn submit(&mut self, id: PoolId, call: C, now: Time) {
        self.pool(id).queue.insert(call);
        self.serve(id, now);
    }

    /// Forgets a call that was last given to `instance`. Returns true if the instance may still run
    /// it.
    pub fn cancel(
        &mut self,
        pool: PoolId,
        instance: Option<InstanceId>,
        call: C,
        now: Time,
    ) -> bool {
        let was_queued = self.pools.get_mut(&pool).is_some_and(|pool| pool.queue.remove(&call));
        let Some(id) = instance.filter(|_| !was_queued) else { return false };
        if self.shared.contains_key(&id) {
            return self.cancel_shared(id, call, now);
        }
        if let Some(Instance { state: State::Busy { since, call: running }, .. }) =
            self.instances.get_mut(&id)
            && running.take_if(|running| *running == call).is_some()
        {
            let since = *since;
            self.begin_grace(id, call, since, now);
            return true;
        }
        let mut pipeline = self.pipelines.get_mut(&id).into_iter().flatten();
        let Some(pipelined) = pipeline.find(|it| it.call == call) else { return false };
        pipelined.is_cancelled = true;
        self.orders.push_back(Order::Withdraw(id));
        true
    }

    fn begin_grace(&mut self, id: InstanceId, call: C, call_began: Time, now: Time) {
        self.orders.push_back(Order::Cancel(id, call));
        let deadline = now.saturating_add(self.pools[&self.instances[&id].pool].settings.grace);
        self.graces.push((id, call_began, deadline));
        self.wake_by(deadline);
    }

    pub fn started(&mut self, id: InstanceId, took: Duration, now: Time) {
        let Some(&Instance { pool, state: State::Starting, .. }) = self.instances.get(&id) else {
            return;
        };
        self.pool(pool).note_start(took);
        self.instances.entry(id).and_modify(|instance| instance.ready_at = now);
        self.change(id, State::Idle, now);
        self.serve(pool, now);
        // The calls that it was started for may be gone.
        self.offer_room(pool, now);
    }

    /// Notes a failed start. Returns the calls that fail with it: all queued ones, unless another
    /// instance is up.
    pub fn start_failed(&mut self, id: InstanceId, now: Time) -> Vec<C> {
        let Some(&Instance { pool: pool_id, state: State::Starting, .. }) = self.instances.get(&id)
        else {
            return Vec::new();
        };
        self.stop(id);
        let pool = self.pool(pool_id);
        pool.note_failed_start(now);
        if pool.size() == pool.starting { self.empty_queue(pool_id) } else { Vec::new() }
    }

    /// Notes an instance's answer. Returns the answered call, unless it was cancelled.
    pub fn answered(&mut self, id: InstanceId, took: Option<Duration>, now: Time) -> Option<C> {
        let &Instance { pool, state: State::Busy { since, .. }, .. } = self.instances.get(&id)?
        else {
            return None;
        };
        self.pool(pool).note_call(took.unwrap_or(now.saturating_sub(since)));
        self.released(id, now)
    }

    /// Notes that an instance is done with its call, begun or not. Returns the call, unless it was
    /// cancelled.
    pub fn released(&mut self, id: InstanceId, now: Time) -> Option<C> {
        let &Instance { pool, state: State::Busy { .. }, .. } = self.instances.get(&id)? else {
            return None;
        };
        let next = self.advance_pipeline(id, now).unwrap_or(State::Idle);
        let call = self.change(id, next, now);
        if self.pool(pool).settings.max_instances == 0 {
            self.stop(id);
        }
        self.offer_room(pool, now);
        self.serve(pool, now);
        call
    }

    /// Notes that an instance has died. Returns the call that it was running.
    pub fn lost(&mut self, id: InstanceId, now: Time) -> Option<C> {
        if let Instance { pool, state: State::Idle, .. } = *self.instances.get(&id)? {
            // It died with no call to blame, so its replacement would die too.
            self.pool(pool).note_failed_start(now);
        }
        self.stop(id)
    }

    fn stop(&mut self, id: InstanceId) -> Option<C> {
        let &Instance { pool, state, .. } = self.instances.get(&id)?;
        if matches!(state, State::Stopping) {
            return None;
        }
        self.shared.remove(&id);
        let pipeline = self.pipelines.remove(&id);
        self.queue_again(pool, pipeline.into_iter().flatten());
        self.orders.push_back(Order::Stop(id));
        self.change(id, State::Stopping, Time::ZERO)
    }

    /// Notes that a stopped instance has ended, which frees its slot.
    pub fn gone(&mut self, id: InstanceId, now: Time) {
        let Some(Instance { pool: pool_id, limit_bytes, devices, .. }) = self.instances.remove(&id)
        else {
            return;
        };
        self.add_devices(devices);
        let pool = self.pool(pool_id);
        pool.stopping -= 1;
        let memory_bytes = pool.settings.memory_bytes;
        self.used -= Resources::of_one(memory_bytes);
        self.holdings.ending -= Resources::of_one(limit_bytes);
        self.serve(pool_id, now);
        self.grow_pools(now);
        self.drop_if_closed(pool_id);
    }

    pub fn tick(&mut self, now: Time) {
        self.wake_at = None;
        self.end_shared_graces(now);
        for (id, began, deadline) in std::mem::take(&mut self.graces) {
            let state = self.instances.get(&id).map(|instance| instance.state);
            if !matches!(state, Some(State::Busy { since, call: None }) if since == began) {
                continue;
            }
            // The instance may have gone on to a pipelined call, or is about to give those back.
            let deadline = if self.has_pipelined(id) {
                deadline.max(now + PIPELINE_PATIENCE)
            } else {
                deadline
            };
            if deadline <= now {
                self.stop(id);
            } else {
                self.graces.push((id, began, deadline));
                self.wake_by(deadline);
            }
        }
        for id in self.pools.keys().copied().collect::<Vec<_>>() {
            while let Some(instance) = self.pools[&id].expired(now) {
                self.stop(instance);
            }
            self.serve(id, now);
        }
        self.grow_pools(now);
    }

    /// Notes that every call that had ended by `time` has been reported.
    pub fn heard_up_to(&mut self, time: Time, now: Time) {
        self.pools.values_mut().for_each(|pool| pool.heard_up_to = time);
        let waiting = self.pools.iter().filter(|(_, pool)| !pool.queue.is_empty());
        for id in waiting.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.serve(id, now);
        }
    }

    /// Gives queued calls to instances, and asks for more instances if that is quicker.
    fn serve(&mut self, id: PoolId, now: Time) {
        if !self.share_out(id, now) && !self.pools[&id].queue.is_empty() {
            let pipeline_length = self.pipeline_length(id);
            while self.hand_out(id, pipeline_length, now) {}
        }
        let pool = self.pool(id);
        pool.note_queue(now);
        let is_empty = pool.size() == 0;
        // A pool that has been refused is looked at again when room is freed, and at each tick.
        if pool.wants_another(now) && (self.growing.insert(id) || is_empty) {
            self.grow_pools(now);
        }
        if !self.pools[&id].queue.is_empty() {
            self.sample(id, now);
        }
        let pool = &self.pools[&id];
        if let Some(start_time) = pool.start_time.filter(|_| !pool.queue.is_empty()) {
            self.wake_by(now + (start_time / 8).max(Duration::from_millis(1)));
        }
    }

    /// Gives the oldest queued call to an instance, of the call's own shard if one can take it.
    /// Returns false if none can.
    fn hand_out(&mut self, id: PoolId, pipeline_length: usize, now: Time) -> bool {
        let pool = &self.pools[&id];
        let Some(&call) = pool.queue.first() else { return false };
        let choose = |fits: &dyn Fn(InstanceId) -> bool| {
            let busy = self.pipelines_with_room(pool, pipeline_length, now);
            let idle = pool.idle.iter().rev().take_while(|_| pool.has_core_to_spare());
            busy.chain(idle.map(|idle| idle.1)).find(|instance| fits(*instance))
        };
        let is_own = |instance| self.instances[&instance].shard == call.shard();
        let has_own = pool.affinity.has(call.shard());
        let own = has_own.then(|| choose(&is_own)).flatten();
        let Some(instance) = own.or_else(|| choose(&|_| true)) else { return false };
        let pool = self.pool(id);
        pool.queue.pop_first();
        if !has_own {
            pool.affinity.note_crossing(call.shard());
        }
        if matches!(self.instances[&instance].state, State::Idle) {
            self.change(instance, State::Busy { since: now, call: Some(call) }, now);
            self.orders.push_back(Order::Run(instance, call));
        } else {
            self.pipeline(instance, call);
        }
        true
    }

    fn start(&mut self, pool_id: PoolId) {
        let pool = self.pool(pool_id);
        pool.begin_start();
        let shard = pool.affinity.place(pool.queue.last().map(|call| call.shard()));
        let Settings { ref workflow, memory_bytes, .. } = self.pools[&pool_id].settings;
        self.used += Resources::of_one(memory_bytes);
        self.holdings.add(workflow, Resources::of_one(memory_bytes));
        self.last_instance += 1;
        let id = InstanceId(self.last_instance);
        let (state, devices) = (State::Starting, self.take_devices(pool_id));
        let instance = Instance {
            pool: pool_id,
            shard,
            state,
            limit_bytes: memory_bytes,
            devices,
            ready_at: Time::MAX,
        };
        self.instances.insert(id, instance);
        self.orders.push_back(Order::Start(id, pool_id));
    }

    /// Moves an instance between its pool's lists. Returns the call that it no longer runs.
    fn change(&mut self, id: InstanceId, state: State<C>, now: Time) -> Option<C> {
        let instance = self.instances.get_mut(&id)?;
        let pool = self.pools.get_mut(&instance.pool)?;
        let mut left = None;
        match std::mem::replace(&mut instance.state, state) {
            State::Starting => pool.starting -= 1,
            State::Idle => pool.idle.retain(|idle| idle.1 != id),
            State::Busy { since, call } => {
                pool.busy.remove(&(since, id));
                left = call;
            }
            State::Sharing { since } => _ = pool.busy.remove(&(since, id)),
            State::Stopping => unreachable!("a stopped instance can only end"),
        }
        match state {
            State::Starting => unreachable!("an instance starts once"),
            State::Idle => pool.idle.push((now, id)),
            State::Busy { since, .. } | State::Sharing { since } => {
                _ = pool.busy.insert((since, id))
            }
            State::Stopping => {
                pool.stopping += 1;
                pool.affinity.remove(instance.shard);
                let taken = Resources::of_one(instance.limit_bytes);
                self.holdings.remove(&pool.settings.workflow, taken);
                self.holdings.ending += taken;
                self.paused.remove(&id);
            }
        }
        left
    }

    fn empty_queue(&mut self, id: PoolId) -> Vec<C> {
        Vec::from_iter(std::mem::take(&mut self.pool(id).queue))
    }

    fn drop_if_closed(&mut self, id: PoolId) {
        let pool = &self.pools[&id];
        if pool.settings.max_instances == 0 && pool.size() + pool.stopping == 0 {
            self.holdings.remove_pool(&pool.settings.workflow);
            self.pools.remove(&id);
        }
    }

    fn wake_by(&mut self, deadline: Time) {
        self.wake_at = Some(self.wake_at.map_or(deadline, |known| known.min(deadline)));
    }

    fn pool(&mut self, id: PoolId) -> &mut Pool<C> {
        self.pools.get_mut(&id).expect("a pool outlives its calls and instances")
    }
}

mod devices;
mod measures;
mod overflow;
mod pauses;
mod pipeline;
mod room;
mod shared;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod warm;
