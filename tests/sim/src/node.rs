//! One life of an agent, from its start to its crash.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use levada_engine::{Action, Call, Engine, Event, Notice, Start};
use levada_home::{Home, Host, Micros, Notices, Options, Retention, Status, Target};
use levada_journal::{Journal, OpenError};
use levada_proto::{Blob, Epoch, Failure, FailureKind, NodeId, PlanId, RunId};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use crate::disk::Disk;
use crate::executions::{Step, cleanups_around, step_of};
use crate::world::World;

const PLAN: PlanId = PlanId(1);
const CHILD_PLAN: PlanId = PlanId(2);

/// As a version.
pub(crate) const CHILD: usize = usize::MAX;

/// Small, so that a few runs fill several, and some values need files of their own.
const SEGMENT_BYTES: u32 = 1536;

pub(crate) const HISTORY_AGE: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Life {
    world: Arc<World>,
    node: NodeId,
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
        engine.add_plan(PLAN, world.workflow.clone(), &world.plan);
        engine.add_plan(CHILD_PLAN, world.child.clone(), &world.child_plan);
        let (world, home, crashed) = (world.clone(), OnceLock::new(), SetOnce::new());
        let life = Arc::new(Self { world, node, engine: engine.into(), home, crashed, inbox });
        life.spawn(life.clone().schedule(inputs));
        life.spawn(life.clone().open(boot));
        life
    }

    pub fn tell(&self, event: Event) {
        _ = self.inbox.send(Input::Event(event));
    }

    fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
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
        let options =
            Options { node: self.node, boot, max_runs: 20, max_value_bytes: u64::MAX, retention };
        let home = Home::open(Machine(self.clone()), Some(opened), options).unwrap();
        _ = self.home.set(Arc::downgrade(&home));
    }

    async fn schedule(self: Arc<Self>, mut inputs: mpsc::UnboundedReceiver<Input>) {
        let origin = Instant::now();
        let mut runs: BTreeMap<RunId, Notices> = BTreeMap::new();
        let mut recording: BTreeMap<(Epoch, NodeId, u64), Step> = BTreeMap::new();
        loop {
            let deadline = self.engine.lock().next_deadline();
            let input = tokio::select! {
                biased;
                () = sleep_until(origin + deadline.unwrap_or_default()), if deadline.is_some() => Input::Event(Event::Timer),
                Some(input) = inputs.recv() => input,
            };
            let (engine, now) = (&mut *self.engine.lock(), origin.elapsed());
            match input {
                Input::Start(plan, start, notices) => {
                    runs.insert(start.run, notices);
                    engine.start_run(plan, start, now);
                }
                Input::Event(event) => {
                    if let Event::Recorded(receipt, _) = &event
                        && let Some(step) =
                            recording.remove(&(receipt.epoch, receipt.node, receipt.call))
                    {
                        self.world.executions.lock().note_recorded(step, receipt.epoch);
                    }
                    engine.handle(event, now);
                }
            }
            while engine.advance() {}
            while let Some(action) = engine.poll_action() {
                match action {
                    Action::Call(call) => self.call(call),
                    Action::Send(to, message) => self.world.send(self.node, to, message),
                    Action::Notice(run, notice) => {
                        match &notice {
                            Notice::Record { receipt, step, .. } => {
                                recording.insert(
                                    (receipt.epoch, receipt.node, receipt.call),
                                    (run, step.clone()),
                                );
                            }
                            Notice::Recall { .. } => self.world.count("steps replayed"),
                            Notice::Broken(Some(_)) => self.world.count("epochs stuck"),
                            Notice::Broken(None) => self.world.count("epochs broken"),
                            Notice::Await { is_withdrawn: true, .. } => {
                                self.world.count("waits replayed under an alarm")
                            }
                            Notice::Withdraw(_) => self.world.count("waits withdrawn"),
                            Notice::Await { .. } | Notice::Ended(_) => {}
                        }
                        _ = runs[&run].send(notice);
                    }
                    // Even a cancelled call answers in the end.
                    Action::CancelCall(_) | Action::Passed { .. } => {}
                    Action::Prepare(_) => unreachable!("the model's values are small"),
                }
            }
        }
    }

    fn call(self: &Arc<Self>, Call { id, run, plan, function, place, arguments, .. }: Call) {
        let (world, life) = (&self.world, self.clone());
        let workflow = if plan == PLAN { &world.workflow } else { &world.child };
        let step = step_of(run, &workflow.graph.op(place.op).label, &place.scope);
        let function = &workflow.functions[function].name;
        let value = world.executions.lock().execute(step, place.epoch, function, &arguments);
        let cleanups = cleanups_around(&workflow.graph, place.op, &place.scope).into_iter();
        world
            .executions
            .lock()
            .cleanups
            .extend(cleanups.map(|(step, scope)| step_of(run, &step, scope)));
        // A `catch` would turn bad luck into another result.
        let fails = !world.case.yaml.contains("catch") && world.misfortune("calls failed", 100);
        let outcome =
            if fails { Err(Failure::new(FailureKind::Exception, "no luck")) } else { Ok(value) };
        self.tell(Event::CallStarted(id));
        world.later(world.delay(10), move |_| life.tell(Event::CallEnded(id, outcome)));
    }
}

impl Host for Machine {
    type Files = Disk;
    /// The client's number, or `CHILD`.
    type Version = usize;

    fn clock(&self) -> Micros {
        self.0.world.clock()
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
    }

    async fn load(&self, version: &str) -> Result<usize, String> {
        self.0.world.count("runs loaded from a journal");
        sleep(self.0.world.delay(10)).await;
        Ok(version.parse().unwrap())
    }

    async fn active(&self, _: &str) -> Result<Target<usize>, String> {
        sleep(self.0.world.delay(8)).await;
        Ok(self.0.world.target(CHILD))
    }

    async fn stow(&self, _: &usize, bytes: Bytes) -> Blob {
        Blob::Heap(bytes)
    }

    fn start(&self, client: &usize, start: Start, notices: Notices) {
        self.0.world.started.lock().insert((*client, start.run));
        let plan = if *client == CHILD { CHILD_PLAN } else { PLAN };
        _ = self.0.inbox.send(Input::Start(plan, start, notices));
    }

    fn tell(&self, event: Event) {
        self.0.tell(event);
    }

    fn count(&self, _: &usize, _: Option<(Status, Duration)>) {}
}
