//! One seed's cluster, and what befalls it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use levada_home::database::TERM_LEASE;
use levada_home::{Filter, Micros};
use levada_journal::{Journal, Name};
use levada_proto::{Durability, NodeId, Offer, RunId, TermId};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use crate::Counters;
use crate::client::Client;
use crate::database::Connection;
use crate::disk::{Disk, Health};
use crate::instances::Watch;
use crate::network::{Network, lower};
use crate::node::{Agent, HISTORY_AGE};
use crate::outside::Outside;
use crate::tables::Tables;
use crate::versions::{Versions, offers};

/// How long a node may be frozen before the others count it as lost.
const SILENCE: Duration = Duration::from_secs(3);
/// How long a fault's effects may last: longer than it takes to notice it, to restart, or to try a
/// write again.
const AFTERMATH: Duration = Duration::from_secs(15);
/// The virtual time that runs get to end, once the trouble is over.
const PATIENCE: Duration = Duration::from_secs(600);
/// The time that the cluster gets to settle: longer than any delay and the heartbeat after it.
const SETTLING: Duration = Duration::from_secs(30);

/// Where a seed's cluster keeps its runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    Journals,
    Database,
    /// In journals at first, and then in the database.
    MovingIn,
}

impl Storage {
    pub fn of(seed: u64) -> Self {
        match seed % 31 {
            6..17 => Self::Database,
            17..21 => Self::MovingIn,
            _ => Self::Journals,
        }
    }
}

pub(crate) struct World {
    pub storage: Storage,
    pub tables: Mutex<Tables>,
    /// The nodes that know of the database.
    pub sharing: Mutex<BTreeSet<NodeId>>,
    /// Until when each node cannot reach the database.
    cut_from_database: Mutex<BTreeMap<NodeId, Instant>>,
    pub nonces: Mutex<fastrand::Rng>,
    pub versions: Versions,
    pub nodes: u16,
    /// The odds of a failure: one call in this many fails.
    pub bad_luck: u32,
    /// Whether shards run out of time in the middle of their work, and pipeline their calls.
    pub is_slow: bool,
    /// Each boot of a node has up to this many shards of its own.
    pub most_shards: usize,
    /// Whether nodes offload calls to each other.
    pub offloads: bool,
    /// Whether functions have needs that only some nodes meet.
    pub is_pinned: bool,
    pub offers: Vec<Arc<Offer>>,
    pub network: Mutex<Network>,
    pub outside: Mutex<Outside>,
    pub watch: Mutex<Watch>,
    /// The runs with a key that have begun an epoch.
    pub started: Mutex<BTreeSet<(Arc<str>, RunId)>>,
    disks: Vec<Disk>,
    agents: Mutex<BTreeMap<NodeId, Arc<Agent>>>,
    boots: AtomicU64,
    rng: Mutex<fastrand::Rng>,
    is_troubled: AtomicBool,
    is_replay: bool,
    origin: Instant,
    clock_ahead: AtomicU64,
    counters: Mutex<Counters>,
    tasks: mpsc::UnboundedSender<JoinHandle<()>>,
}

pub(crate) async fn play(seed: u64, has_broken_fence: bool) -> Counters {
    let nodes = 1 + (seed % 5) as u16;
    let (offloads, is_pinned) = (seed % 41 < 13, seed % 41 < 5);
    let versions = Versions::new(seed, nodes, is_pinned);
    let mut outside = Outside::new(versions.durability());
    // Not with a `try` around the whole workflow, which would hold its output to the same small
    // limit.
    outside.leaves_values_out = versions.durability() == Durability::Run
        && versions.first.workflow.graph.outer_try().is_none()
        && seed % 11 < 4;
    let (tasks, spawned) = mpsc::unbounded_channel();
    let (storage, mut tables) = (Storage::of(seed), Tables::default());
    tables.has_broken_fence = has_broken_fence;
    let world = Arc::new(World {
        storage,
        tables: tables.into(),
        sharing: BTreeSet::from_iter(
            (0..nodes).map(NodeId).filter(|_| storage == Storage::Database),
        )
        .into(),
        cut_from_database: Mutex::default(),
        nonces: fastrand::Rng::with_seed(!seed).into(),
        versions,
        nodes,
        bad_luck: [100, 12, 5][(seed % 13 % 3) as usize],
        is_slow: seed % 17 < 6,
        most_shards: [1, 2, 4][(seed % 43 % 3) as usize],
        offloads,
        is_pinned,
        offers: offers(seed, nodes),
        network: Mutex::default(),
        outside: outside.into(),
        watch: Mutex::default(),
        started: Mutex::default(),
        disks: (0..nodes).map(|node| Disk::new(seed << 8 | u64::from(node))).collect(),
        agents: Mutex::default(),
        boots: 0.into(),
        rng: fastrand::Rng::with_seed(seed).into(),
        is_troubled: true.into(),
        is_replay: std::env::var_os("SEED").is_some(),
        origin: Instant::now(),
        clock_ahead: 0.into(),
        counters: Mutex::default(),
        tasks,
    });
    tokio::select! {
        biased;
        panic = first_panic(spawned) => std::panic::resume_unwind(panic.into_panic()),
        () = world.story() => {}
    }
    std::mem::take(&mut world.counters.lock())
}

async fn first_panic(mut spawned: mpsc::UnboundedReceiver<JoinHandle<()>>) -> JoinError {
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(Ok(ended)) = tasks.join_next() => {
                if let Err(panic) = ended {
                    return panic;
                }
            }
            Some(task) = spawned.recv() => drop(tasks.spawn(task)),
        }
    }
}

impl World {
    async fn story(self: &Arc<Self>) {
        let (versions, durability) = (&self.versions, self.versions.durability());
        self.tell_story(format_args!("{durability:?}: {}", versions.first.workflow.source));
        self.tell_story(format_args!(
            "{} is edited: {}",
            versions.edited_step, versions.edited.workflow.source
        ));
        self.all_nodes().for_each(|node| self.start(node));
        self.spawn(self.clone().keep_connecting());
        for node in self.all_nodes().filter(|_| self.storage == Storage::MovingIn) {
            self.later(self.delay(14), move |world| world.move_in(node));
        }
        let count = self.rng.lock().usize(1..=6);
        let clients: JoinSet<_> =
            (0..count).map(|number| Client::new(self, number).get_result()).collect();
        // Some seeds are calm for long enough that `run` durability must have kept all.
        if self.chance(4) {
            sleep(self.delay(15)).await;
        }
        let blows = self.rng.lock().u32(..14);
        for _ in 0..blows {
            sleep(self.delay(11)).await;
            self.inject_fault();
        }
        sleep(self.delay(13)).await;
        self.is_troubled.store(false, Ordering::Relaxed);
        let clients = timeout(PATIENCE, clients.join_all()).await;
        let clients = clients.unwrap_or_else(|_| panic!("a run never ended: {:?}", self.loads()));

        let homes = || self.all_nodes().map(|node| self.agent(node)?.home());
        let is_quiet = || {
            homes().all(|home| home.is_some_and(|home| home.under_way() == 0))
                && self.tables.lock().have_all_ended()
        };
        // A run that is moving in is at no home for a moment, so the quiet must last.
        let stays_quiet = async || {
            is_quiet() && {
                sleep(SETTLING).await;
                is_quiet()
            }
        };
        let all_ended = async {
            while !stays_quiet().await {
                // Cancel runs that wait, since those that were never acknowledged get no signals.
                let waits = self.versions.first.case().yaml.contains("\"wait\"");
                for home in homes().flatten().filter(|_| waits) {
                    home.list(&Filter::default(), usize::MAX)
                        .await
                        .iter()
                        .for_each(|run| _ = run.cancel(false));
                }
                sleep(Duration::from_secs(1)).await;
            }
        };
        timeout(PATIENCE, all_ended).await.expect("a run that nobody waits for never ended");
        for agent in self.all_nodes().filter_map(|node| self.agent(node)) {
            let load = agent.load();
            assert_eq!((load.engine_entries, load.calls), (0, 0), "a shard has state left");
        }
        self.watch.lock().queues.check_order();
        if self.versions.durability() == Durability::Step {
            self.outside.lock().check_all_readers();
            self.watch.lock().check_cleanups();
        }
        if self.versions.durability() != Durability::None {
            self.all_nodes().for_each(|node| self.crash(node, true));
            let again: JoinSet<_> = clients.into_iter().map(Client::get_result).collect();
            timeout(PATIENCE, again.join_all()).await.expect("a result cannot be read");
        }
        self.clock_ahead.store(HISTORY_AGE.as_micros() as Micros, Ordering::Relaxed);
        sleep(SETTLING).await;
        self.check_disks_are_bare().await;
    }

    /// Tells what each node has under way.
    fn loads(&self) -> Vec<String> {
        let agents = self.all_nodes().filter_map(|node| self.agent(node));
        let describe = |agent: Arc<Agent>| {
            let (load, instances) = (agent.load(), agent.instances.lock().len());
            let runs = agent.home().map_or(0, |home| home.under_way());
            format!("{:?}: {runs} runs, {} calls, {instances} instances", agent.node, load.calls)
        };
        agents.map(describe).collect()
    }

    async fn check_disks_are_bare(&self) {
        for agent in std::mem::take(&mut *self.agents.lock()).into_values() {
            _ = agent.crashed.set(());
        }
        for disk in &self.disks {
            let names: Vec<Name> = disk.contents().into_keys().collect();
            let is_segment = |name: &Name| matches!(name, Name::Segment(_));
            assert!(names.len() <= 3 && names.iter().all(is_segment), "files are left: {names:?}");
            if names.first() > Some(&Name::Segment(1)) {
                self.count("journals compacted");
            }
            let options = levada_journal::Options { segment_bytes: 4096, salvage: false };
            assert_eq!(Journal::open(disk.clone(), options).await.unwrap().0.journal.runs(), []);
        }
    }

    /// Injects one random fault.
    fn inject_fault(self: &Arc<Self>) {
        let (node, other, lasts) = (self.any_node(), self.any_node(), self.delay(14));
        let kind = self.rng.lock().u32(..if self.storage == Storage::Journals { 12 } else { 20 });
        self.note_trouble(lasts);
        self.tell_story(format_args!("blow {kind} to {node:?} and {other:?}, for {lasts:?}"));
        match kind {
            10..12 => self.freeze(node, lasts),
            12.. => self.inject_shared_fault(kind - 12, node, lasts),
            0..4 => self.crash(node, kind < 3),
            4..8 if node != other => {
                self.count("links cut");
                self.network.lock().cut.insert(lower((node, other)));
                self.break_link((node, other));
                // Some stay cut to the end, and runs that any node can run must end all the same.
                if kind < 7 || self.is_pinned || self.versions.queue().is_some() {
                    self.later(lasts, move |world| {
                        _ = world.network.lock().cut.remove(&lower((node, other)))
                    });
                }
            }
            _ => {
                self.count("disks full or failing");
                self.disk(node).set_health(if self.chance(2) {
                    Health::Full
                } else {
                    Health::Failing
                });
                self.later(lasts, move |world| world.disk(node).set_health(Health::Sound));
            }
        }
    }

    /// Injects one of eight faults that only a cluster with a database outlives.
    fn inject_shared_fault(self: &Arc<Self>, kind: u32, node: NodeId, lasts: Duration) {
        // Long enough for a lease to run out.
        let long = lasts + TERM_LEASE;
        self.note_trouble(long);
        let cut =
            |node, lasts| _ = self.cut_from_database.lock().insert(node, Instant::now() + lasts);
        match kind {
            0 | 1 if self.tables.lock().has_moved_in(node) => {
                self.count("disks lost");
                self.crash(node, false);
                self.disk(node).replace();
            }
            2 => self.freeze(node, long),
            3 | 4 => cut(node, long),
            5 => {
                self.count("outages of the database");
                self.all_nodes().for_each(|node| cut(node, lasts));
            }
            _ => self
                .agent(node)
                .iter()
                .for_each(|it| *it.draining_until.lock() = Instant::now() + lasts),
        }
    }

    fn move_in(&self, node: NodeId) {
        self.count("journals moved in");
        self.note_trouble(Duration::ZERO);
        self.tell_story(format_args!("{node:?} moves in"));
        self.sharing.lock().insert(node);
        if let Some((agent, home)) =
            self.agent(node).and_then(|agent| Some((agent.clone(), agent.home()?)))
        {
            home.share(Connection(agent));
        }
    }

    pub fn is_cut_from_database(&self, node: NodeId) -> bool {
        self.cut_from_database.lock().get(&node).is_some_and(|until| Instant::now() < *until)
    }

    pub fn has_ended(&self, term: Option<TermId>) -> bool {
        term.is_some_and(|term| !self.tables.lock().is_live(term))
    }

    /// Freezes a node's agent for a while. Its instances go on.
    fn freeze(self: &Arc<Self>, node: NodeId, lasts: Duration) {
        let Some(agent) = self.agent(node).filter(|agent| !agent.is_frozen()) else { return };
        self.count("freezes");
        *agent.frozen_until.lock() = Instant::now() + lasts;
        if lasts > SILENCE {
            self.later(SILENCE, move |world| world.break_links_of(node));
        }
    }

    pub fn note_trouble(&self, lasts: Duration) {
        self.outside.lock().troubles.push(self.now()..self.now() + lasts + AFTERMATH);
    }

    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    fn crash(self: &Arc<Self>, node: NodeId, loses_power: bool) {
        let Some(agent) = self.agents.lock().remove(&node) else { return };
        self.count("crashes");
        _ = agent.crashed.set(());
        self.unplug(node);
        if loses_power {
            self.disk(node).lose_power();
        }
        self.later(self.delay(12), move |world| world.start(node));
    }

    fn start(self: &Arc<Self>, node: NodeId) {
        let agent = Agent::begin(self, node, self.boots.fetch_add(1, Ordering::Relaxed));
        self.agents.lock().insert(node, agent);
    }

    fn all_nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes).map(NodeId)
    }

    pub fn any_node(&self) -> NodeId {
        NodeId(self.rng.lock().u16(..self.nodes))
    }

    pub fn agent(&self, node: NodeId) -> Option<Arc<Agent>> {
        self.agents.lock().get(&node).cloned()
    }

    pub fn disk(&self, node: NodeId) -> &Disk {
        &self.disks[usize::from(node.0)]
    }

    pub fn clock(&self) -> Micros {
        self.origin.elapsed().as_micros() as Micros + self.clock_ahead.load(Ordering::Relaxed)
    }

    /// Returns a random delay below 2 to this power milliseconds, which is as often short as long.
    pub fn delay(&self, power: u32) -> Duration {
        let rng = &mut *self.rng.lock();
        let bound = 1 << rng.u32(..=power);
        Duration::from_millis(rng.u64(..bound))
    }

    pub fn below(&self, bound: usize) -> usize {
        self.rng.lock().usize(..bound)
    }

    pub fn chance(&self, one_in: u32) -> bool {
        self.rng.lock().u32(..one_in) == 0
    }

    /// Returns true by chance, and counts that. It never does once the trouble is over.
    pub fn misfortune(&self, what: &'static str, one_in: u32) -> bool {
        let strikes = self.is_troubled.load(Ordering::Relaxed) && self.chance(one_in);
        if strikes {
            self.count(what);
        }
        strikes
    }

    /// Prints an event, but only when a single seed is replayed.
    pub fn tell_story(&self, what: std::fmt::Arguments) {
        if self.is_replay {
            eprintln!("{:9.3} {what}", self.now().as_secs_f64());
        }
    }

    pub fn count(&self, what: &'static str) {
        *self.counters.lock().entry(what).or_default() += 1;
    }

    /// Spawns a task, in which a panic fails the seed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        _ = self.tasks.send(tokio::spawn(task));
    }

    pub fn later(self: &Arc<Self>, delay: Duration, act: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let world = self.clone();
        self.spawn(async move {
            sleep(delay).await;
            act(&world);
        });
    }
}
