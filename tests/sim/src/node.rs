//! One life of an agent, from its start to its crash.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use levada_engine::{Action, Engine, Event, Notice, Start, Wait};
use levada_home::{Home, Host, Micros, Notices, Options, Retention, Status, Target};
use levada_journal::{Journal, OpenError};
use levada_proto::{Blob, Epoch, NodeId, PlanId, RunId};
use levada_workflow::Workflow;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use crate::disk::Disk;
use crate::instances::Queue;
use crate::nonces::json;
use crate::places::Position;
use crate::versions::Version;
use crate::world::World;

/// Most of the model's lists and maps are larger.
const SMALL_VALUE_BYTES: u64 = 12;

/// Small, so that a few runs fill several, and some values need files of their own.
const SEGMENT_BYTES: u32 = 1536;

pub(crate) const HISTORY_AGE: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Life {
    pub world: Arc<World>,
    node: NodeId,
    pub origin: Instant,
    pub frozen_until: Mutex<Instant>,
    pub queue: Mutex<Queue>,
    pub engine: Mutex<Engine>,
    pub home: OnceLock<std::sync::Weak<Home<Machine>>>,
    pub crashed: SetOnce<()>,
    inbox: mpsc::UnboundedSender<Input>,
}

enum Input {
    Start(PlanId, Start, Notices),
    Event(Event),
}

pub(crate) struct Machine(Arc<Life>);

impl Life {
    pub fn begin(world: &Arc<World>, node: NodeId, boot: u64) -> Arc<Self> {
        let (mut engine, (inbox, inputs)) = (Engine::new(node, boot), mpsc::unbounded_channel());
        for version in world.versions.all() {
            engine.add_plan(version.plan_id, version.workflow.clone(), &version.plan);
        }
        let life = Arc::new(Self {
            world: world.clone(),
            node,
            origin: Instant::now(),
            frozen_until: Instant::now().into(),
            queue: Mutex::default(),
            engine: engine.into(),
            home: OnceLock::new(),
            crashed: SetOnce::new(),
            inbox,
        });
        life.spawn(life.clone().schedule(inputs, boot));
        life.spawn(life.clone().open(boot));
        life
    }

    pub fn tell(&self, event: Event) {
        _ = self.inbox.send(Input::Event(event));
    }

    pub fn is_frozen(&self) -> bool {
        Instant::now() < *self.frozen_until.lock()
    }

    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let life = self.clone();
        self.world.spawn(async move {
            tokio::select! {
                biased;
                () = life.crashed.wait() => {}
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
        };
        let home = Home::open(Machine(self.clone()), Some(opened), options).unwrap();
        _ = self.home.set(Arc::downgrade(&home));
    }

    async fn schedule(self: Arc<Self>, mut inputs: mpsc::UnboundedReceiver<Input>, boot: u64) {
        let mut runs: BTreeMap<RunId, Own> = BTreeMap::new();
        let mut next_epoch = Epoch { home: self.node, boot, serial: 0 };
        loop {
            let deadline = self.engine.lock().next_deadline();
            let input = tokio::select! {
                biased;
                () = sleep_until(self.origin + deadline.unwrap_or_default()), if deadline.is_some() => Input::Event(Event::Timer),
                Some(input) = inputs.recv() => input,
            };
            while self.is_frozen() {
                let thaws_at = *self.frozen_until.lock();
                sleep_until(thaws_at).await;
            }
            let (engine, now) = (&mut *self.engine.lock(), self.origin.elapsed());
            match input {
                Input::Start(plan, start, notices) => {
                    self.world.tell_story(format_args!(
                        "{} begins {next_epoch:?}, redrive {}",
                        start.run, start.round
                    ));
                    runs.insert(start.run, Own { plan, epoch: next_epoch, notices });
                    self.world.watch.lock().latest.insert(start.run, next_epoch);
                    next_epoch.serial += 1;
                    engine.start_run(plan, start, now);
                }
                Input::Event(event) => engine.handle(event, now),
            }
            while engine.advance() {}
            while let Some(action) = engine.poll_action() {
                match action {
                    Action::Call(call) => self.submit(call),
                    Action::CancelCall(id) => self.cancel(id),
                    Action::LeaseExtended => self.resume_lapsed(),
                    Action::Send(to, message) => self.world.send(self.node, to, message),
                    Action::Notice(run, notice) => {
                        self.observe(run, &runs[&run], &notice);
                        _ = runs[&run].notices.send(notice);
                    }
                    Action::Passed { .. } => {}
                    Action::Evaluate(_) => unreachable!("the model's values are small"),
                }
            }
        }
    }

    fn observe(&self, run: RunId, own: &Own, notice: &Notice) {
        let (world, watch) = (&self.world, &mut *self.world.watch.lock());
        world.tell_story(format_args!("{run} {}", outline(notice)));
        watch.ending.extend(matches!(notice, Notice::Ended(_)).then_some(run));
        watch.closed.extend(notice.is_last().then_some(own.epoch));
        if let Notice::Await { step, wait: Wait::Child { .. }, place, lineage, .. } = notice {
            let version = world.versions.all()[own.plan.0 as usize];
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
            Notice::Await { is_withdrawn: true, .. } => "waits replayed under an alarm",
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
    plan: PlanId,
    epoch: Epoch,
    notices: Notices,
}

impl Host for Machine {
    type Files = Disk;
    type Version = Arc<Version>;

    fn workflow(version: &Arc<Version>) -> &Workflow {
        &version.workflow
    }

    fn clock(&self) -> Micros {
        self.0.world.clock()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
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

    async fn stow(&self, _: &Arc<Version>, bytes: Bytes) -> Blob {
        Blob::Heap(bytes)
    }

    fn start(&self, version: &Arc<Version>, mut start: Start, notices: Notices) {
        let world = &self.0.world;
        let home = self.0.home.get().and_then(|home| home.upgrade()).expect("it is calling");
        let head = home.find(start.run).expect("it is under way").head;
        world.started.lock().extend(head.key.map(|key| (key.text.clone(), start.run)));
        if let Some(parent) = head.parent {
            let (step, _) = parent.key.text.split_once('~').expect("it names the step");
            world.watch.lock().parents.insert(start.run, (parent.run, step.to_owned()));
        } else if world.outside.lock().leaves_values_out {
            start.max_value_bytes = SMALL_VALUE_BYTES;
        }
        _ = self.0.inbox.send(Input::Start(version.plan_id, start, notices));
    }

    fn tell(&self, event: Event) {
        self.0.tell(event);
    }

    fn count(&self, _: &Arc<Version>, _: Option<(Status, Duration)>) {}
}
