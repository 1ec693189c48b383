//! Random mixed loads on one node, in virtual time. The checks know only what a user would see.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;
use levada_model::{check_seeds, seeds};

use super::*;
use crate::interface::SAMPLE_TIME;

const MIB: u64 = 1 << 20;
const GPUS: u32 = 3;
const START: Duration = Duration::from_millis(50);
const LONGEST_CALL: Duration = Duration::from_secs(3);
/// How long a workflow may have less than its share: for calls to end, and instances to start.
const CATCHING_UP: Duration = Duration::from_secs(10);

struct Function {
    workflow: usize,
    full_bytes: u64,
    /// Its instances' limit, once they have started.
    lowered_bytes: u64,
    time: Duration,
    computes: bool,
    /// One call in this many needs all its `memory`.
    grows_once_in: u32,
    min_instances: u32,
    gpus: u32,
}

struct Process {
    function: usize,
    limit_bytes: u64,
    gpus: Vec<DeviceId>,
    call: Option<usize>,
    is_stopping: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Burst { function: usize, calls: usize },
    Started(InstanceId),
    Answered(InstanceId),
    Sampled(InstanceId),
    Gone(InstanceId),
}

struct Call {
    function: usize,
    came_at: Time,
    began_at: Option<Time>,
}

struct World {
    random: Rng,
    capacity: Capacity,
    functions: Vec<Function>,
    scaler: Scaler<usize>,
    now: Time,
    due: BinaryHeap<Reverse<(Time, Due)>>,
    processes: BTreeMap<InstanceId, Process>,
    paused: BTreeSet<InstanceId>,
    calls: Vec<Call>,
    /// The number of each function's calls that have not begun.
    queued: Vec<usize>,
    ended: usize,
    /// For each workflow, since when it has waited with less than its share.
    behind_since: BTreeMap<usize, Time>,
}

impl World {
    fn new(seed: u64, capacity: Capacity, functions: Vec<Function>) -> Self {
        let mut scaler = Scaler::new(capacity);
        scaler.add_devices((0..GPUS).map(|number| DeviceId { kind: "gpu".into(), number }));
        for (index, function) in functions.iter().enumerate() {
            let settings = Settings {
                workflow: function.workflow.to_string().into(),
                max_instances: u32::MAX,
                memory_bytes: function.full_bytes,
                grace: Duration::ZERO,
                pipelines: false,
                calls_at_once: 1,
                devices: BTreeMap::from_iter(
                    (function.gpus > 0).then(|| ("gpu".into(), function.gpus)),
                ),
            };
            scaler.add_pool(PoolId(index as u64), settings);
            scaler.set_min_instances(
                PoolId(index as u64),
                Some(function.min_instances),
                Time::ZERO,
            );
        }
        let (now, due, processes, paused, calls, ended, behind_since) = Default::default();
        let (random, queued) = (Rng::with_seed(seed), vec![0; functions.len()]);
        Self {
            random,
            capacity,
            functions,
            scaler,
            now,
            due,
            processes,
            paused,
            calls,
            queued,
            ended,
            behind_since,
        }
    }

    fn after(&mut self, time: Duration, due: Due) {
        self.due.push(Reverse((self.now + time, due)));
    }

    /// Runs until every call has ended, with a check after each step.
    fn run(&mut self, mut check: impl FnMut(&mut Self)) {
        let (mut last_event, mut ticked) = (self.now, self.now);
        loop {
            while let Some(order) = self.scaler.poll_order() {
                self.obey(order);
                self.grow_paused();
            }
            self.check_limits();
            check(self);
            let has_bursts = || self.due.iter().any(|due| matches!(due.0.1, Due::Burst { .. }));
            if self.ended == self.calls.len() && !has_bursts() {
                return;
            }
            let is_waiting = self.ended < self.calls.len();
            assert!(!is_waiting || self.now < last_event + 4 * LONGEST_CALL, "no call ends");
            let tick = self.scaler.next_deadline().unwrap_or(Time::MAX);
            let tick =
                tick.clamp(ticked + START / 2, ticked + Duration::from_secs(1)).max(self.now);
            if self.due.peek().is_some_and(|due| due.0.0 < tick) {
                let Reverse((at, due)) = self.due.pop().unwrap();
                self.now = at;
                if matches!(due, Due::Burst { .. } | Due::Answered(_)) {
                    last_event = at;
                }
                self.handle(due);
                self.grow_paused();
            } else {
                (self.now, ticked) = (tick, tick);
                self.scaler.tick(tick);
                self.scaler.heard_up_to(tick, tick);
            }
        }
    }

    fn obey(&mut self, order: Order<usize>) {
        match order {
            Order::Start(id, PoolId(function)) => {
                let function = function as usize;
                let gpus = self.scaler.devices_of(id);
                let mut taken = self.processes.values().flat_map(|process| &process.gpus);
                assert!(!taken.any(|gpu| gpus.contains(gpu)), "two instances have one GPU");
                assert_eq!(gpus.len() as u32, self.functions[function].gpus);
                let process =
                    Process { function, limit_bytes: 0, gpus, call: None, is_stopping: false };
                self.processes.insert(id, process);
                self.ask_for_all(id);
            }
            Order::Run(id, call) => {
                let process = self.processes.get_mut(&id).unwrap();
                assert_eq!(process.call.replace(call), None);
                assert_eq!(self.calls[call].began_at.replace(self.now), None, "it ran twice");
                self.queued[process.function] -= 1;
                let Function { time, grows_once_in, .. } = self.functions[process.function];
                match self.random.u32(..grows_once_in) {
                    0 => self.ask_for_all(id),
                    _ => self.after(time, Due::Answered(id)),
                }
            }
            Order::Sample(id) => self.after(SAMPLE_TIME, Due::Sampled(id)),
            Order::Stop(id) => {
                let process = self.processes.get_mut(&id).unwrap();
                assert_eq!(process.call, None, "a call was preempted");
                process.is_stopping = true;
                self.after(Duration::from_millis(5), Due::Gone(id));
            }
            order => panic!("nothing here leads to {order:?}"),
        }
    }

    fn handle(&mut self, due: Due) {
        let now = self.now;
        match due {
            Due::Burst { function, calls } => (0..calls).for_each(|_| {
                self.scaler.submit(PoolId(function as u64), self.calls.len(), now);
                self.calls.push(Call { function, came_at: now, began_at: None });
                self.queued[function] += 1;
            }),
            Due::Started(id) => {
                self.scaler.started(id, START, now);
                self.lower_if_safe(id);
            }
            Due::Answered(id) => {
                let call = self.processes.get_mut(&id).unwrap().call.take();
                assert_eq!(self.scaler.answered(id, None, now), call);
                self.ended += 1;
            }
            Due::Sampled(id) => {
                let Some(process) = self.processes.get(&id) else { return };
                let part = if self.functions[process.function].computes { 1 } else { 200 };
                self.scaler.sampled(id, SAMPLE_TIME / part, SAMPLE_TIME, now);
            }
            Due::Gone(id) => {
                self.processes.remove(&id);
                self.scaler.gone(id, now);
            }
        }
    }

    fn full_bytes(&self, id: InstanceId) -> u64 {
        self.functions[self.processes[&id].function].full_bytes
    }

    fn limits(&self) -> u64 {
        self.processes.values().map(|process| process.limit_bytes).sum()
    }

    fn set_limit(&mut self, id: InstanceId, bytes: u64) {
        self.processes.get_mut(&id).unwrap().limit_bytes = bytes;
        self.scaler.memory_changed(id, bytes, false, self.now);
    }

    /// Lowers a limit by the rule of the agent's ledger.
    fn lower_if_safe(&mut self, id: InstanceId) {
        let lowered_bytes = self.functions[self.processes[&id].function].lowered_bytes;
        let others = self.processes.iter().map(|(id, it)| (it.limit_bytes, self.full_bytes(*id)));
        let others = others.filter(|(limit, full)| (1..*full).contains(limit));
        let (limits, growth) = (others.chain([(lowered_bytes, self.full_bytes(id))]))
            .fold((0, 0), |(sum, most), (limit, full)| (sum + limit, most.max(full - limit)));
        if limits + growth <= self.capacity.memory_bytes {
            self.set_limit(id, lowered_bytes);
        }
    }

    /// Has an instance start, or go on with its call, once it can have all its `memory`.
    fn ask_for_all(&mut self, id: InstanceId) {
        self.paused.insert(id);
        self.grow_paused();
        if self.paused.contains(&id) {
            let limit_bytes = Some(self.processes[&id].limit_bytes).filter(|bytes| *bytes > 0);
            self.scaler.memory_changed(
                id,
                limit_bytes.unwrap_or(self.full_bytes(id)),
                true,
                self.now,
            );
        }
    }

    fn grow_paused(&mut self) {
        for id in self.paused.clone() {
            let Process { limit_bytes, call, function, .. } = self.processes[&id];
            if self.limits() - limit_bytes + self.full_bytes(id) <= self.capacity.memory_bytes {
                self.paused.remove(&id);
                self.set_limit(id, self.full_bytes(id));
                match call {
                    Some(_) => self.after(self.functions[function].time, Due::Answered(id)),
                    None => self.after(START, Due::Started(id)),
                }
            }
        }
    }

    fn instances_of(&self, function: usize) -> u32 {
        self.processes.values().filter(|it| it.function == function && !it.is_stopping).count()
            as u32
    }

    fn check_limits(&self) {
        assert!(self.processes.len() as u32 <= self.capacity.slots);
        for (index, function) in self.functions.iter().enumerate().filter(|it| it.1.computes) {
            let most = function.min_instances.max(2 * self.capacity.cores);
            assert!(self.instances_of(index) <= most, "too many instances compute");
        }
    }

    /// Returns the greater of the parts of the slots and the memory that some instances take.
    fn part(&self, instances: usize, bytes: u64) -> f64 {
        let Capacity { slots, memory_bytes, .. } = self.capacity;
        (instances as f64 / f64::from(slots)).max(bytes as f64 / memory_bytes as f64)
    }

    /// A workflow has less than its share if it could use another instance, and another workflow
    /// has so much more that it would still be ahead after giving it room.
    fn check_shares(&mut self) {
        let mut held: BTreeMap<usize, (usize, u64)> = BTreeMap::new();
        for process in self.processes.values().filter(|process| !process.is_stopping) {
            let held = held.entry(self.functions[process.function].workflow).or_default();
            *held = (held.0 + 1, held.1 + process.limit_bytes);
        }
        let share = |workflow| held.get(&workflow).map_or(0.0, |it| self.part(it.0, it.1));
        let largest = held.keys().copied().map(share).fold(0.0, f64::max);
        let instance =
            self.functions.iter().map(|it| self.part(1, it.full_bytes)).fold(0.0, f64::max);
        let waiting = self.functions.iter().enumerate().filter(|(index, function)| {
            let is_slow = function.time > 4 * START && !function.computes;
            self.queued[*index] > 0
                && function.gpus == 0
                && (is_slow || self.instances_of(*index) == 0)
        });
        let behind =
            waiting.map(|it| it.1.workflow).filter(|it| share(*it) + 4.0 * instance < largest);
        let since = |workflow| (workflow, *self.behind_since.get(&workflow).unwrap_or(&self.now));
        self.behind_since = behind.map(since).collect();
        let longest = self.behind_since.iter().find(|(_, since)| self.now > **since + CATCHING_UP);
        assert!(longest.is_none(), "{longest:?} waits at {:?}, beside {held:?}", self.now);
    }
}

fn random_node(random: &mut Rng) -> Capacity {
    let slots = random.choice([2, 8, 24, 64]).unwrap();
    let memory_bytes = random.choice([1024, 1792, 8192, 65536]).unwrap() * MIB;
    Capacity { slots, memory_bytes, cores: random.u32(1..=4) }
}

fn random_function(random: &mut Rng, workflow: usize) -> Function {
    let full_bytes = random.choice([64, 256, 256, 1024]).unwrap() * MIB;
    Function {
        workflow,
        full_bytes,
        lowered_bytes: full_bytes / random.choice([1, 2, 4]).unwrap(),
        time: random.choice([1, 10, 100, 1000]).map(|part| LONGEST_CALL / part).unwrap(),
        computes: random.u8(..4) == 0,
        grows_once_in: random.choice([1, 10, u32::MAX, u32::MAX]).unwrap(),
        min_instances: u32::from(random.u8(..8) == 0),
        gpus: random.choice([0, 0, 0, 0, 1, 2]).unwrap(),
    }
}

#[test]
fn mixed_loads_all_end_within_the_node_and_no_workflow_waits_with_less_than_its_share() {
    check_seeds(seeds(0..100), |seed| {
        let random = &mut Rng::with_seed(seed);
        let (capacity, workflows) = (random_node(random), random.usize(1..=4));
        let functions =
            (0..random.usize(workflows..=7)).map(|n| random_function(random, n % workflows));
        let mut world = World::new(seed, capacity, functions.collect());
        for _ in 0..random.usize(1..10) {
            let function = random.usize(..world.functions.len());
            let calls = random.choice([1, 5, 40, 300]).unwrap().min(5 * capacity.slots as usize);
            world
                .after(Duration::from_millis(random.u64(..15_000)), Due::Burst { function, calls });
        }
        world.run(World::check_shares);
    });
}

/// Short bursts may end before unfairness shows. These batches each outlast `CATCHING_UP`.
#[test]
fn long_batches_that_come_one_after_another_each_get_their_share() {
    check_seeds(seeds(0..40), |seed| {
        let random = &mut Rng::with_seed(seed);
        let capacity = Capacity { slots: random.choice([24, 64]).unwrap(), ..random_node(random) };
        let batch = |workflow| {
            let full_bytes = random.choice([32, 64]).unwrap() * MIB;
            let lowered_bytes = full_bytes / random.choice([1, 2]).unwrap();
            let time = LONGEST_CALL / random.u32(1..=2);
            Function { full_bytes, lowered_bytes, ..sleeper(workflow, time) }
        };
        let functions = Vec::from_iter((0..2 + seed as usize % 3).map(batch));
        let mut world = World::new(seed, capacity, functions);
        for function in 0..world.functions.len() {
            let calls = 12 * capacity.slots as usize;
            world.after(Duration::from_millis(random.u64(..5000)), Due::Burst { function, calls });
        }
        world.run(World::check_shares);
    });
}

fn sleeper(workflow: usize, time: Duration) -> Function {
    let (full_bytes, grows_once_in) = (256 * MIB, u32::MAX);
    Function {
        workflow,
        full_bytes,
        lowered_bytes: full_bytes,
        time,
        computes: false,
        grows_once_in,
        min_instances: 0,
        gpus: 0,
    }
}

const NODE: Capacity = Capacity { slots: 64, memory_bytes: 64 << 30, cores: 2 };
const SMALL_NODE: Capacity = Capacity { memory_bytes: 1792 * MIB, ..NODE };

#[test]
fn beside_batches_that_fill_the_node_a_quick_call_waits_only_for_its_first_start() {
    for (capacity, batches) in [(NODE, 1), (NODE, 2), (SMALL_NODE, 1)] {
        let mut functions = vec![sleeper(0, Duration::from_millis(20))];
        functions.extend((1..=batches).map(|workflow| sleeper(workflow, LONGEST_CALL)));
        let mut world = World::new(0, capacity, functions);
        for function in 1..=batches {
            world.after(
                Duration::from_millis(function as u64 * 500),
                Due::Burst { function, calls: 500 },
            );
        }
        for second in [2, 5, 11, 17] {
            world.after(Duration::from_secs(second), Due::Burst { function: 0, calls: 1 });
        }
        world.run(|_| {});
        let quick = world.calls.iter().filter(|call| call.function == 0);
        let waits = Vec::from_iter(quick.map(|call| call.began_at.unwrap() - call.came_at));
        assert_eq!(waits, [START, Duration::ZERO, Duration::ZERO, Duration::ZERO], "{capacity:?}");
    }
}

/// Returns the most calls of a batch that run at once.
fn most_at_once(capacity: Capacity, function: Function) -> usize {
    let (mut world, mut most) = (World::new(0, capacity, vec![function]), 0);
    world.after(Duration::ZERO, Due::Burst { function: 0, calls: 100 });
    world.run(|world| most = most.max(world.processes.values().flat_map(|it| it.call).count()));
    most
}

#[test]
fn a_batch_gets_the_instances_that_the_cores_and_the_measured_memory_can_use() {
    let nap = || sleeper(0, LONGEST_CALL);
    assert_eq!(most_at_once(NODE, nap()), 57);
    assert_eq!(most_at_once(NODE, Function { computes: true, ..nap() }), 4);
    assert_eq!(most_at_once(SMALL_NODE, nap()), 7);
    assert_eq!(most_at_once(SMALL_NODE, Function { lowered_bytes: 71 * MIB, ..nap() }), 21);
}

#[test]
fn a_call_that_does_not_fit_holds_up_only_its_own_function_and_still_gets_its_turn() {
    let large = Function { full_bytes: 1700 * MIB, lowered_bytes: 1700 * MIB, ..sleeper(0, START) };
    let mut world =
        World::new(0, SMALL_NODE, vec![large, sleeper(1, LONGEST_CALL), sleeper(2, START)]);
    world.after(Duration::ZERO, Due::Burst { function: 1, calls: 200 });
    world.after(Duration::from_secs(1), Due::Burst { function: 0, calls: 1 });
    world.after(Duration::from_millis(1500), Due::Burst { function: 2, calls: 1 });
    world.run(|_| {});
    let [large, quick] =
        [200, 201].map(|n| world.calls[n].began_at.unwrap() - world.calls[n].came_at);
    assert!(quick == START && large < 5 * LONGEST_CALL, "{quick:?}, {large:?}");
}

#[test]
fn no_workflow_takes_the_min_instances_of_another() {
    let promised = Function { min_instances: 3, ..sleeper(0, START) };
    let mut world = World::new(
        0,
        SMALL_NODE,
        vec![
            promised,
            sleeper(1, LONGEST_CALL),
            sleeper(2, LONGEST_CALL),
            sleeper(3, LONGEST_CALL),
        ],
    );
    for function in 1..=3 {
        world.after(Duration::from_secs(function as u64), Due::Burst { function, calls: 50 });
    }
    world.run(|world| assert_eq!(world.instances_of(0), 3));
}

#[test]
fn calls_that_wait_to_grow_hold_up_no_other_workflow() {
    let quick = |workflow| Function { full_bytes: 32 * MIB, ..sleeper(workflow, START) };
    let small = |workflow| Function { lowered_bytes: 32 * MIB, ..quick(workflow) };
    let batch = Function { lowered_bytes: 71 * MIB, ..sleeper(0, LONGEST_CALL) };
    let functions = vec![batch, Function { min_instances: 1, ..small(1) }, small(2)];
    let mut world = World::new(0, SMALL_NODE, functions);
    world.after(Duration::ZERO, Due::Burst { function: 0, calls: 40 });
    world.after(Duration::from_secs(4), Due::Burst { function: 2, calls: 1 });
    let mut was_paused_meanwhile = false;
    world.run(|world| {
        if world.now > Time::ZERO + Duration::from_secs(2) {
            world.functions[0].grows_once_in = 1;
        }
        was_paused_meanwhile |=
            world.queued[2] + world.instances_of(2) as usize > 0 && !world.paused.is_empty();
        assert_eq!(world.instances_of(1), 1);
    });
    let call = &world.calls[40];
    assert!(was_paused_meanwhile);
    assert_eq!(call.began_at.unwrap() - call.came_at, START);
}

#[test]
fn functions_take_turns_with_scarce_devices_and_load_seldom() {
    let model = |workflow, gpus| Function { gpus, ..sleeper(workflow, START) };
    let mut world = World::new(0, NODE, vec![model(0, 1), model(1, GPUS)]);
    world.after(Duration::ZERO, Due::Burst { function: 0, calls: 600 });
    world.after(Duration::from_secs(1), Due::Burst { function: 1, calls: 100 });
    world.run(|_| {});
    let first_waits = world.calls[600].began_at.unwrap() - world.calls[600].came_at;
    assert!(first_waits < Duration::from_secs(2), "{first_waits:?}");
    assert!(world.scaler.last_instance < 30, "{} starts", world.scaler.last_instance);
}

#[test]
fn no_instance_gives_up_its_devices_in_vain() {
    let model = |workflow, gpus| Function { gpus, ..sleeper(workflow, START) };
    let mut world = World::new(0, NODE, vec![model(0, 1), model(1, 3)]);
    world.scaler.add_devices((GPUS..7).map(|number| DeviceId { kind: "gpu".into(), number }));
    world.after(Duration::ZERO, Due::Burst { function: 1, calls: 1 });
    world.after(START, Due::Burst { function: 0, calls: 2000 });
    world.after(Duration::from_millis(900), Due::Burst { function: 1, calls: 300 });
    world.run(|_| {});
    assert!(world.scaler.last_instance < 12, "{} starts", world.scaler.last_instance);
}

#[test]
fn a_function_without_work_leaves_its_device_to_one_with_a_queue() {
    let model = |workflow| Function { gpus: 1, ..sleeper(workflow, Duration::from_secs(5)) };
    let mut world = World::new(0, NODE, vec![model(0), model(1)]);
    world.after(Duration::ZERO, Due::Burst { function: 0, calls: 1 });
    world.after(Duration::from_secs(8), Due::Burst { function: 1, calls: GPUS as usize });
    world.run(|_| {});
    let last = world.calls.last().unwrap();
    let waited = last.began_at.unwrap() - last.came_at;
    assert!(waited < Duration::from_secs(2), "{waited:?}");
}
