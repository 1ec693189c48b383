//! One seed's cluster, and what befalls it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use levada_home::{Filter, Micros, Target};
use levada_journal::{Journal, Name};
use levada_model::Case;
use levada_proto::{Durability, NodeId, Plan, RunId};
use levada_workflow::Workflow;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use crate::client::Client;
use crate::disk::{Disk, Health};
use crate::executions::Executions;
use crate::network::{Network, lower};
use crate::node::{CHILD, HISTORY_AGE, Life};
use crate::{Tally, random_groups};

/// In virtual time, once the trouble is over.
const PATIENCE: Duration = Duration::from_secs(600);
/// Longer than any delay and the beat after it.
const SETTLING: Duration = Duration::from_secs(30);

pub(crate) struct World {
    pub case: Case,
    pub workflow: Arc<Workflow>,
    pub plan: Plan,
    pub child: Arc<Workflow>,
    pub child_plan: Plan,
    pub nodes: u16,
    pub network: Mutex<Network>,
    pub executions: Mutex<Executions>,
    /// Each client's runs that have begun an epoch.
    pub started: Mutex<BTreeSet<(usize, RunId)>>,
    disks: Vec<Disk>,
    lives: Mutex<BTreeMap<NodeId, Arc<Life>>>,
    boots: AtomicU64,
    rng: Mutex<fastrand::Rng>,
    is_troubled: AtomicBool,
    origin: Instant,
    clock_ahead: AtomicU64,
    tally: Mutex<Tally>,
    tasks: mpsc::UnboundedSender<JoinHandle<()>>,
}

pub(crate) async fn play(seed: u64) -> Tally {
    let (case, nodes) = (levada_model::case(seed), 1 + (seed % 5) as u16);
    let deploy = |yaml, choice: u64| {
        let durability = ["none", "run", "run", "step", "step", "step"][(choice % 6) as usize];
        let mut workflow = Workflow::parse(yaml, "levada.yaml".as_ref()).unwrap();
        workflow.durability = serde_json::from_value(durability.into()).unwrap();
        let plan = Plan { groups: random_groups(&workflow.graph, nodes, seed), ..Plan::default() };
        (Arc::new(workflow), plan)
    };
    let (workflow, plan) = deploy(&case.yaml, seed / 5);
    let (child, child_plan) = deploy(levada_model::CHILD, seed / 30);
    let (tasks, spawned) = mpsc::unbounded_channel();
    let world = Arc::new(World {
        case,
        workflow,
        plan,
        child,
        child_plan,
        nodes,
        network: Mutex::default(),
        executions: Mutex::default(),
        started: Mutex::default(),
        disks: (0..nodes).map(|node| Disk::new(seed << 8 | u64::from(node))).collect(),
        lives: Mutex::default(),
        boots: 0.into(),
        rng: fastrand::Rng::with_seed(seed).into(),
        is_troubled: true.into(),
        origin: Instant::now(),
        clock_ahead: 0.into(),
        tally: Mutex::default(),
        tasks,
    });
    tokio::select! {
        biased;
        panic = first_panic(spawned) => std::panic::resume_unwind(panic.into_panic()),
        () = world.story() => {}
    }
    std::mem::take(&mut world.tally.lock())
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
        self.all_nodes().for_each(|node| self.start(node));
        self.spawn(self.clone().keep_connecting());
        let count = self.rng.lock().usize(1..=6);
        let clients: JoinSet<_> =
            (0..count).map(|number| Client::new(self, number).get_result()).collect();
        let blows = self.rng.lock().u32(..14);
        for _ in 0..blows {
            sleep(self.delay(11)).await;
            self.strike();
        }
        sleep(self.delay(13)).await;
        self.is_troubled.store(false, Ordering::Relaxed);
        let clients = timeout(PATIENCE, clients.join_all()).await.expect("a run never ended");

        let homes = || self.all_nodes().map(|node| self.life(node)?.home.get()?.upgrade());
        let all_ended = async {
            while !homes().all(|home| home.is_some_and(|home| home.under_way() == 0)) {
                // Those that were never acknowledged get no signals.
                for home in homes().flatten().filter(|_| !self.case.signals.is_empty()) {
                    home.list(&Filter::default(), usize::MAX)
                        .iter()
                        .for_each(|run| run.cancel(false));
                }
                sleep(Duration::from_secs(1)).await;
            }
        };
        timeout(PATIENCE, all_ended).await.expect("a run that nobody waits for never ended");
        sleep(SETTLING).await;
        for life in self.all_nodes().filter_map(|node| self.life(node)) {
            assert_eq!(life.engine.lock().live_entries(), 0, "an engine has state left");
        }
        if self.workflow.durability == Durability::Step {
            self.executions.lock().check_all_readers();
            self.executions.lock().check_cleanups();
        }
        if self.workflow.durability != Durability::None {
            self.all_nodes().for_each(|node| self.crash(node, true));
            let again: JoinSet<_> = clients.into_iter().map(Client::get_result).collect();
            timeout(PATIENCE, again.join_all()).await.expect("a result cannot be read");
        }
        self.clock_ahead.store(HISTORY_AGE.as_micros() as Micros, Ordering::Relaxed);
        sleep(SETTLING).await;
        self.check_disks_are_bare().await;
    }

    async fn check_disks_are_bare(&self) {
        for life in std::mem::take(&mut *self.lives.lock()).into_values() {
            _ = life.crashed.set(());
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

    fn strike(self: &Arc<Self>) {
        let (node, other, lasts) = (self.any_node(), self.any_node(), self.delay(14));
        let kind = self.rng.lock().u32(..10);
        match kind {
            0..4 => self.crash(node, kind < 3),
            4..8 if node != other => {
                self.count("links cut");
                self.network.lock().cut.insert(lower((node, other)));
                self.break_link((node, other));
                // Some stay cut to the end, and runs must end all the same.
                if kind < 7 {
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

    fn crash(self: &Arc<Self>, node: NodeId, loses_power: bool) {
        let Some(life) = self.lives.lock().remove(&node) else { return };
        self.count("crashes");
        _ = life.crashed.set(());
        self.unplug(node);
        if loses_power {
            self.disk(node).lose_power();
        }
        self.later(self.delay(12), move |world| world.start(node));
    }

    fn start(self: &Arc<Self>, node: NodeId) {
        let life = Life::begin(self, node, self.boots.fetch_add(1, Ordering::Relaxed));
        self.lives.lock().insert(node, life);
    }

    fn all_nodes(&self) -> impl Iterator<Item = NodeId> + use<> {
        (0..self.nodes).map(NodeId)
    }

    pub fn target(&self, version: usize) -> Target<usize> {
        let workflow = if version == CHILD { &self.child } else { &self.workflow };
        Target {
            workflow: workflow.name.as_str().into(),
            version_id: version.to_string().into(),
            version,
            durability: workflow.durability,
            timeout: None,
            has_finally: workflow.graph.outer_try().is_some(),
        }
    }

    pub fn any_node(&self) -> NodeId {
        NodeId(self.rng.lock().u16(..self.nodes))
    }

    pub fn life(&self, node: NodeId) -> Option<Arc<Life>> {
        self.lives.lock().get(&node).cloned()
    }

    pub fn disk(&self, node: NodeId) -> &Disk {
        &self.disks[usize::from(node.0)]
    }

    pub fn clock(&self) -> Micros {
        self.origin.elapsed().as_micros() as Micros + self.clock_ahead.load(Ordering::Relaxed)
    }

    /// Below 2 to this power milliseconds, and as often short as long.
    pub fn delay(&self, power: u32) -> Duration {
        let rng = &mut *self.rng.lock();
        let bound = 1 << rng.u32(..=power);
        Duration::from_millis(rng.u64(..bound))
    }

    pub fn chance(&self, one_in: u32) -> bool {
        self.rng.lock().u32(..one_in) == 0
    }

    /// Never once the trouble is over.
    pub fn misfortune(&self, what: &'static str, one_in: u32) -> bool {
        let strikes = self.is_troubled.load(Ordering::Relaxed) && self.chance(one_in);
        if strikes {
            self.count(what);
        }
        strikes
    }

    pub fn count(&self, what: &'static str) {
        *self.tally.lock().entry(what).or_default() += 1;
    }

    /// A panic in it fails the seed.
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
