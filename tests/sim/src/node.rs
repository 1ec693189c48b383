//! One boot of an agent, from its start to its crash: the real shards and home, with drivers that
//! work in virtual time.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use levada_dispatch::Capacity;
use levada_engine::{Event, Notice, Start, Wait};
use levada_home::queues::{Answer, Question};
use levada_home::{
    Home, Host, Incident, Micros, Notices, Options, Retention, Stance, Status, Target,
};
use levada_journal::{Journal, OpenError};
use levada_proto::offload::GuestEnd;
use levada_proto::peer::MessageKind;
use levada_proto::{Blob, Epoch, NodeId, RunId, ShardId, TermId};
use levada_shard::{Balancing, Effect, Input, Load, Outlet, Router, Shard};
use levada_workflow::Workflow;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use crate::database::Connection;
use crate::disk::Disk;
use crate::instances::Instances;
use crate::nonces::json;
use crate::places::Position;
use crate::versions::Version;
use crate::world::World;

/// The longest time between two timer inputs to the shard.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// A limit on recorded values that most of the model's lists and maps exceed.
const SMALL_VALUE_BYTES: u64 = 12;

/// The size of a journal segment. It is small, so that a few runs fill several, and some values
/// need files of their own.
const SEGMENT_BYTES: u32 = 1536;

pub(crate) const HISTORY_AGE: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Agent {
    pub world: Arc<World>,
    pub node: NodeId,
    pub origin: Instant,
    pub frozen_until: Mutex<Instant>,
    pub draining_until: Mutex<Instant>,
    pub instances: Mutex<Instances>,
    router: Mutex<Router<Version>>,
    /// How many shards take the runs whose home is here.
    own_shards: usize,
    ports: Mutex<Vec<Port>>,
    boot: u64,
    home: OnceLock<std::sync::Weak<Home<Machine>>>,
    pub crashed: SetOnce<()>,
}

/// A shard's input. A `Start` comes with the channel for its epoch's notices.
type Request = (Input<Version>, Option<Notices>);

struct Port {
    shard: Arc<Mutex<Shard<Version>>>,
    inbox: mpsc::UnboundedSender<Request>,
}

impl Outlet<Version> for Machine {
    fn open(&self, shard: Shard<Version>) {
        let (shard, (inbox, inputs)) = (Arc::new(Mutex::new(shard)), mpsc::unbounded_channel());
        self.0.spawn(self.0.clone().drive(shard.clone(), inputs));
        let mut ports = self.0.ports.lock();
        ports.push(Port { shard, inbox });
        if ports.len() > self.0.own_shards {
            self.0.world.count("shards opened for a peer");
        }
    }

    fn send(&self, to: ShardId, input: Input<Version>) {
        self.0.send_to(to, input);
    }
}

/// The simulated agent as its home's `Host`, and its router's `Outlet`.
pub(crate) struct Machine(Arc<Agent>);

impl Agent {
    pub fn begin(world: &Arc<World>, node: NodeId, boot: u64) -> Arc<Self> {
        let capacity =
            Capacity { slots: [1, 3, 64, 64][world.below(4)], memory_bytes: u64::MAX, cores: 32 };
        let router = Router::new(node, boot, capacity, world.offers[usize::from(node.0)].clone());
        let agent = Arc::new(Self {
            world: world.clone(),
            node,
            origin: Instant::now(),
            frozen_until: Instant::now().into(),
            draining_until: Instant::now().into(),
            instances: Mutex::default(),
            router: router.into(),
            own_shards: 1 + world.below(world.most_shards),
            ports: Mutex::default(),
            boot,
            home: OnceLock::new(),
            crashed: SetOnce::new(),
        });
        agent.router.lock().open(agent.own_shards, &Machine(agent.clone()));
        if world.offloads {
            agent.send(Input::Balancing(Balancing::Both));
        }
        agent.send(Input::Adopt(world.versions.catalog(false)));
        agent.spawn(agent.clone().open(boot));
        if world.is_pinned {
            let (agent, catalog) = (agent.clone(), world.versions.catalog(true));
            world.later(world.delay(13), move |_| agent.send(Input::Adopt(catalog)));
        }
        agent
    }

    pub fn send(self: &Arc<Self>, input: Input<Version>) {
        self.router.lock().route(input, &Machine(self.clone()));
    }

    pub fn send_to(&self, shard: ShardId, input: Input<Version>) {
        _ = self.ports.lock()[shard.index()].inbox.send((input, None));
    }

    pub fn load(&self) -> Load {
        Load::of_node(self.ports.lock().iter().map(|port| port.shard.lock().load()))
    }

    pub fn tell(self: &Arc<Self>, event: Event) {
        self.send(Input::Engine(event));
    }

    pub fn is_frozen(&self) -> bool {
        Instant::now() < *self.frozen_until.lock()
    }

    pub async fn thaw(&self) {
        while self.is_frozen() {
            let thaws_at = *self.frozen_until.lock();
            sleep_until(thaws_at).await;
        }
    }

    pub fn home(&self) -> Option<Arc<Home<Machine>>> {
        self.home.get()?.upgrade()
    }

    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let agent = self.clone();
        self.world.spawn(async move {
            tokio::select! {
                biased;
                () = agent.crashed.wait() => {}
                () = task => {}
            }
        });
    }

    async fn open(self: Arc<Self>, boot: u64) {
        let options = levada_journal::Options { segment_bytes: SEGMENT_BYTES, salvage: false };
        let (opened, writer) = loop {
            match Journal::open(self.world.disk(self.node).clone(), options).await {
                Ok(opened) => break opened,
                Err(OpenError::Io(_)) => sleep(Duration::from_millis(100)).await,
                Err(damage) => panic!("a crash alone has left the journal damaged: {damage}"),
            }
        };
        self.spawn(writer.run());
        let retention = Retention { age: HISTORY_AGE, bytes: u64::MAX };
        let options = Options {
            node: self.node,
            boot,
            max_runs: 20,
            max_value_bytes: u64::MAX,
            max_keys: usize::MAX,
            retention,
            former_leases: levada_engine::LEASE,
            move_patience: Duration::from_secs(1),
        };
        let database =
            self.world.sharing.lock().contains(&self.node).then(|| Connection(self.clone()));
        let home = Home::open(Machine(self.clone()), Some(opened), database, options).unwrap();
        _ = self.home.set(Arc::downgrade(&home));
    }

    /// Drives the shard. In some seeds it gets time for only one move at once, so that inputs come
    /// in the middle of its work.
    async fn drive(
        self: Arc<Self>,
        shard: Arc<Mutex<Shard<Version>>>,
        mut inputs: mpsc::UnboundedReceiver<Request>,
    ) {
        let id = shard.lock().id();
        let mut runs: BTreeMap<RunId, Own> = BTreeMap::new();
        let mut next_epoch = Epoch { home: self.node, shard: id, boot: self.boot, serial: 0 };
        let mut is_behind = false;
        loop {
            let deadline = shard.lock().next_deadline().map(|due| self.origin + due);
            let deadline = deadline.into_iter().fold(Instant::now() + LONGEST_SLEEP, Instant::min);
            let input = tokio::select! {
                biased;
                () = sleep_until(deadline) => Some((Input::Timer, None)),
                Some(input) = inputs.recv() => Some(input),
                () = sleep(Duration::from_millis(self.world.chance(8).into())), if is_behind => None,
            };
            self.thaw().await;
            let (shard, now) = (&mut *shard.lock(), self.origin.elapsed());
            if let Some((input, notices)) = input {
                if let (Input::Start(version, start), Some(notices)) = (&input, notices) {
                    self.world.tell_story(format_args!("{} begins {next_epoch:?}", start.run));
                    runs.insert(
                        start.run,
                        Own {
                            version: version.clone(),
                            epoch: next_epoch,
                            term: start.term,
                            notices,
                        },
                    );
                    // A home that was replaced may begin an epoch, but none of its calls.
                    if !self.world.has_ended(start.term) {
                        self.world.watch.lock().latest.insert(start.run, next_epoch);
                    }
                    next_epoch.serial += 1;
                }
                if matches!(input, Input::Timer) {
                    self.send_to(id, Input::HeardUpTo(now));
                }
                shard.handle(input, now);
            }
            let deadline =
                if self.world.is_slow && self.world.chance(2) { now } else { Duration::MAX };
            is_behind = shard.work(|| now, deadline, |effect| self.carry_out(id, effect, &runs));
            if is_behind {
                self.world.count("slices used up");
            }
        }
    }

    fn carry_out(
        self: &Arc<Self>,
        shard: ShardId,
        effect: Effect<Version>,
        runs: &BTreeMap<RunId, Own>,
    ) {
        match effect {
            Effect::Dispatch(effect) => self.dispatch(shard, effect),
            Effect::Wake(other) => {
                self.world.count("shards woken by another");
                let agent = self.clone();
                self.world.later(self.world.delay(3), move |_| agent.send_to(other, Input::Mail));
            }
            Effect::Send(to, message) => {
                if let MessageKind::GuestEnded { end, .. } = &message.kind {
                    self.world.count(match end {
                        GuestEnd::Succeeded | GuestEnd::Failed(_) => "guest calls ended",
                        GuestEnd::GivenBack => "guest calls given back",
                        GuestEnd::Refused => "guest calls refused",
                        GuestEnd::Dropped => "guest calls dropped",
                    });
                }
                self.world.send(self.node, to, message)
            }
            Effect::Evaluate(evaluation) => {
                self.world.count("costly expressions");
                let agent = self.clone();
                self.world.later(self.world.delay(9), move |_| {
                    let done = evaluation.run().map(|done| Input::Engine(Event::Evaluated(done)));
                    done.into_iter().for_each(|input| agent.send_to(shard, input))
                });
            }
            Effect::Notice(run, notice) => {
                self.observe(run, &runs[&run], &notice);
                _ = runs[&run].notices.send(notice);
            }
            Effect::Draining(_)
            | Effect::Recovering(_)
            | Effect::Passed { .. }
            | Effect::WaitEnded(..) => {}
        }
    }

    fn observe(&self, run: RunId, own: &Own, notice: &Notice) {
        let (world, watch) = (&self.world, &mut *self.world.watch.lock());
        world.tell_story(format_args!("{run} {}", outline(notice)));
        watch.ending.extend(matches!(notice, Notice::Ended(_)).then_some(run));
        watch.closed.extend(notice.is_last().then_some(own.epoch));
        if let Notice::Await { step, wait: Wait::Child { .. }, place, lineage, .. } = notice
            && !world.has_ended(own.term)
        {
            let version = &own.version;
            let position = Position::of(&version.workflow.graph, place.op, &place.scope);
            watch
                .awaited
                .insert((run, step.clone()), (position, version.clone(), lineage.redrives));
        }
        world.count(match notice {
            Notice::Recall { .. } => "steps replayed",
            Notice::Finished { value: Some(_), .. } => "records written behind",
            Notice::Finished { value: None, .. } => "values left out",
            Notice::Broken(Some(_)) => "epochs stuck",
            Notice::Broken(None) => "epochs broken",
            Notice::Await { is_withdrawn: true, .. } => "waits replayed in a cancelled scope",
            Notice::Withdraw(_) => "waits withdrawn",
            _ => return,
        })
    }
}

fn outline(notice: &Notice) -> String {
    match notice {
        Notice::Record { step, value, .. } => format!("records {step}: {}", json(value)),
        Notice::Finished { step, value } => {
            format!("has finished {step}, and keeps its value: {}", value.is_some())
        }
        Notice::Recall { step, .. } => format!("recalls {step}"),
        Notice::Await { step, wait, .. } => format!("awaits {step}: {wait:?}"),
        other => format!("{other:?}"),
    }
}

/// The live epoch of a run whose home is here.
struct Own {
    version: Arc<Version>,
    epoch: Epoch,
    term: Option<TermId>,
    notices: Notices,
}

impl Host for Machine {
    type Files = Disk;
    type Database = Connection;
    type Version = Arc<Version>;

    fn workflow(version: &Arc<Version>) -> &Workflow {
        &version.workflow
    }

    fn clock(&self) -> Micros {
        self.0.world.clock()
    }

    fn random(&self) -> u64 {
        self.0.world.nonces.lock().u64(..)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
    }

    /// A real thread would end at a different point of the story each time.
    async fn evaluate<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        sleep(Duration::from_millis(1)).await;
        work()
    }

    async fn load(&self, version: &str) -> Result<Arc<Version>, String> {
        self.0.world.count("runs loaded from a journal");
        sleep(self.0.world.delay(10)).await;
        Ok(self.0.world.versions.with_id(version).clone())
    }

    async fn active(&self, workflow: &str) -> Result<Target<Arc<Version>>, String> {
        sleep(self.0.world.delay(8)).await;
        let versions = &self.0.world.versions;
        Ok(if workflow == "child" { &versions.child } else { &versions.edited }.target())
    }

    async fn store_bytes(&self, _: &Arc<Version>, bytes: Bytes) -> Blob {
        Blob::Heap(bytes)
    }

    fn start(&self, version: &Arc<Version>, mut start: Start, notices: Notices) {
        let world = &self.0.world;
        let home = self.0.home().expect("it is calling");
        let head = home.find(start.run).expect("it is under way").head;
        world.started.lock().extend(head.key.map(|key| (key.text.clone(), start.run)));
        if let Some(parent) = head.parent {
            let (step, _) = parent.key.text.split_once('~').expect("it names the step");
            world.watch.lock().parents.insert(start.run, (parent.run, step.to_owned()));
        } else if world.outside.lock().leaves_values_out {
            start.max_value_bytes = SMALL_VALUE_BYTES;
        }
        // No shard fills in virtual time, so each epoch takes any.
        let shard = world.below(self.0.own_shards);
        _ = self.0.ports.lock()[shard]
            .inbox
            .send((Input::Start(version.clone(), start), Some(notices)));
    }

    fn tell(&self, event: Event) {
        self.0.tell(event);
    }

    fn count(&self, _: &Arc<Version>, _: Option<(Status, Duration)>) {}

    fn count_departure(&self, _: &Arc<Version>) {
        self.0.world.count("runs that left their home");
    }

    fn count_incident(&self, incident: Incident) {
        self.0.world.count(match incident {
            Incident::Takeover(_) => "takeovers",
            Incident::TermLost(_) => "homes replaced",
        })
    }

    fn extend_lease(&self, term: TermId, until: Instant) {
        self.0.tell(Event::Leased(term, until - self.0.origin));
    }

    fn coordinator(&self, _: &str) -> Option<(NodeId, u64)> {
        Some((NodeId(self.0.world.nodes - 1), 1))
    }

    async fn ask_peer(&self, node: NodeId, question: Question) -> io::Result<Answer> {
        self.0.ask_about_queues(node, question).await
    }

    fn may_start_queued(&self) -> bool {
        true
    }

    fn awaits_journals(&self) -> bool {
        // A node hears of the last move late, and of the database only as it begins its own.
        let (world, tables) = (&self.0.world, self.0.world.tables.lock());
        world.sharing.lock().contains(&self.0.node)
            && !(0..world.nodes).all(|node| tables.has_moved_in(NodeId(node)))
    }

    fn stance(&self) -> Stance {
        if Instant::now() < *self.0.draining_until.lock() {
            Stance::Leaving
        } else {
            Stance::Serving
        }
    }
}
