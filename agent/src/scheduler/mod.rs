//! The task that owns the engine: it feeds it events, and carries out its actions.

mod handle;
mod plans;
mod spin;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub(crate) use handle::{Handle, Inbox, Input, Refusal};
use levada_engine::{Action, Engine, Event, Outcome, Time};
use levada_proto::{NodeId, PlanId, RunId, Value};
use plans::Plans;
use rustc_hash::FxHashMap;
use tokio::sync::{SetOnce, watch};

use crate::catalog::Catalog;
use crate::history::{End, History, Record};
use crate::instances::{Instances, shut_out};
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::store::Store;

const MAX_ACTIVE_RUNS: usize = 10_000;

/// How many ops run before sockets get their turn.
const OPS_A_TURN: u32 = 256;

const CATCH_UP_TURNS: u32 = 3;

const HOUSEKEEPING: Duration = Duration::from_secs(1);

/// The other parts of the agent that the scheduler drives.
pub(crate) struct Parts {
    pub own_handle: Handle,
    pub instances: Instances,
    pub peers: Peers,
    pub store: Arc<Store>,
    pub history: Arc<History>,
    pub metrics: Arc<Metrics>,
    pub catalog: watch::Sender<Arc<Catalog>>,
    /// Plans that take no new runs, but still have some with their home here.
    pub draining: watch::Sender<Vec<PlanId>>,
}

pub(crate) struct Scheduler {
    engine: Engine,
    parts: Parts,
    plans: Plans,
    runs: FxHashMap<RunId, HomeRun>,
    origin: Instant,
    stopping: bool,
}

struct HomeRun {
    record: Arc<Record>,
    plan: PlanId,
    began: Time,
}

impl Scheduler {
    pub fn new(node: NodeId, boot: u64, parts: Parts) -> Self {
        Self {
            engine: Engine::new(node, boot),
            parts,
            plans: Plans::new(node),
            runs: FxHashMap::default(),
            origin: Instant::now(),
            stopping: false,
        }
    }

    /// Returns after `Input::Stop`, once every instance is gone.
    pub async fn run(mut self, mut inbox: Inbox) {
        let mut alarm_at = HOUSEKEEPING;
        let mut alarm = pin!(tokio::time::sleep(alarm_at));
        let mut spin = spin::Spin::default();
        let (mut has_work, mut awake) = (false, false);
        while !(self.stopping && self.parts.instances.all_gone()) {
            let input = tokio::select! {
                biased;
                () = &mut alarm => None,
                input = inbox.recv() => Some(input.unwrap_or(Input::Stop)),
                () = tokio::task::yield_now(), if awake => Some(Input::Resume),
            };
            let rang = input.is_none();
            if rang {
                self.catch_up(&mut inbox).await;
            }
            let now = self.origin.elapsed();
            match input {
                Some(Input::Resume) if !has_work => spin.give_way(now),
                Some(input) => {
                    spin.note_event(now);
                    self.take(input, now);
                }
                None => self.tick(now),
            }
            has_work = self.settle();
            awake = has_work || spin.is_on(now);

            // An alarm that rings early does no harm, so it is moved only when it must be.
            let deadlines = [self.engine.next_deadline(), self.parts.instances.next_deadline()];
            let due = deadlines.into_iter().flatten().fold(now + HOUSEKEEPING, Time::min);
            if rang || due < alarm_at {
                alarm_at = due;
                alarm.as_mut().reset((self.origin + due).into());
            }
        }
    }

    /// If this thread was held up, answers that came in time may still be in their sockets. They
    /// must be read before their timeouts fire.
    async fn catch_up(&mut self, inbox: &mut Inbox) {
        let is_due = self.engine.next_deadline().is_some_and(|due| due <= self.origin.elapsed());
        for _ in 0..if is_due { CATCH_UP_TURNS } else { 0 } {
            tokio::task::yield_now().await;
            while let Ok(input) = inbox.try_recv() {
                self.take(input, self.origin.elapsed());
                self.settle();
            }
        }
    }

    fn take(&mut self, input: Input, now: Time) {
        match input {
            Input::Start { workflow, input, reply } => {
                _ = reply.send(self.start_run(&workflow, input, now))
            }
            Input::Engine(event) => self.engine.handle(event, now),
            Input::Instance(id, report) => self.parts.instances.hear(id, report, now),
            Input::Adopt { catalog, done } => {
                if !self.stopping {
                    self.plans.adopt(&catalog, &mut self.engine, &mut self.parts.instances, now);
                    self.parts.catalog.send_replace(Arc::new(catalog));
                    self.report_draining();
                }
                _ = done.send(());
            }
            Input::Warm { deployed, reply } => {
                let wanted = self.plans.wanted_warm(&deployed, &self.parts.instances, now);
                self.parts.instances.warm(&deployed.version, wanted, reply, now);
            }
            Input::Measure { done } => {
                self.parts.metrics.active_calls.set(self.parts.instances.calls() as i64);
                self.parts.metrics.engine_entries.set(self.engine.live_entries() as i64);
                _ = done.send(());
            }
            Input::Resume => {}
            Input::Stop => {
                self.stopping = true;
                self.parts.instances.retain_versions(|_| false, now);
            }
        }
    }

    fn tick(&mut self, now: Time) {
        self.engine.handle(Event::Timer, now);
        self.parts.instances.tick(now);
        self.parts.store.tidy(self.origin + now);
    }

    /// Works until nothing is ready, or returns true if it is others' turn first.
    fn settle(&mut self) -> bool {
        let (mut ops, mut now) = (0, self.origin.elapsed());
        loop {
            if let Some(action) = self.engine.poll_action() {
                self.act(action, now);
            } else if let Some(event) = self.parts.instances.poll_event(now) {
                self.engine.handle(event, now);
            } else if ops == OPS_A_TURN || !self.engine.advance() {
                return ops == OPS_A_TURN;
            } else {
                ops += 1;
                now = self.origin.elapsed();
            }
        }
    }

    fn act(&mut self, action: Action, now: Time) {
        match action {
            Action::Call(call) => match self.plans.version(call.plan).filter(|_| !self.stopping) {
                Some(version) => self.parts.instances.submit(version, call, now),
                None => {
                    self.engine.handle(Event::CallEnded(call.id, Err(shut_out())), now);
                }
            },
            Action::CancelCall(call) => self.parts.instances.cancel(call, now),
            Action::Send(node, message) => self.parts.peers.send(node, message),
            Action::Passed { plan, from, to, value, pushed } => {
                self.plans.count_edge(plan, from, to, &value, pushed)
            }
            Action::Prepare(slow) => {
                let scheduler = self.parts.own_handle.clone();
                tokio::task::spawn_blocking(move || {
                    slow.prepare();
                    scheduler.tell(Input::Engine(Event::Prepared));
                });
            }
            Action::RunEnded(id, outcome) => self.end_run(id, outcome, now),
        }
    }

    fn start_run(
        &mut self,
        workflow: &str,
        input: Value,
        now: Time,
    ) -> Result<Arc<Record>, Refusal> {
        let catalog = self.parts.catalog.borrow();
        if let Some(why) = self.stopping.then_some(handle::STOPPING).or(catalog.closed) {
            return Err(Refusal::Closed(why));
        }
        if self.runs.len() >= MAX_ACTIVE_RUNS {
            return Err(Refusal::Full);
        }
        let deployed = catalog.active.get(workflow).ok_or(Refusal::Unknown)?;
        let id =
            self.engine.start_run(deployed.deployment.id, input, now).ok_or(Refusal::Unknown)?;
        let record = Arc::new(Record {
            id,
            workflow: workflow.to_owned(),
            version: deployed.version.id.clone(),
            created_at: SystemTime::now(),
            end: SetOnce::new(),
        });
        deployed.version.meters.active_runs.inc();
        self.plans.run_began(deployed.deployment.id);
        self.parts.history.add(record.clone());
        self.runs.insert(
            id,
            HomeRun { record: record.clone(), plan: deployed.deployment.id, began: now },
        );
        Ok(record)
    }

    fn end_run(&mut self, id: RunId, outcome: Outcome, now: Time) {
        let Some(HomeRun { record, plan, began }) = self.runs.remove(&id) else { return };
        let Some((version, drained)) = self.plans.run_ended(plan) else { return };
        if drained {
            self.report_draining();
        }
        let weight = outcome.as_ref().unwrap_or_else(|failure| &failure.data).weight();
        let history = self.parts.history.clone();
        let finish = move || {
            let (end, meters) = (End::new(outcome), &version.meters);
            meters.active_runs.dec();
            meters.run_duration.observe((now - began).as_secs_f64());
            if end.failure.is_some() { &meters.failed } else { &meters.succeeded }.inc();
            history.end(&record, end);
        };
        if weight.total_bytes() <= levada_proto::limits::LARGE_BYTES && !weight.stored {
            finish();
        } else {
            tokio::task::spawn_blocking(finish);
        }
    }

    fn report_draining(&self) {
        let draining = self.plans.draining();
        self.parts.draining.send_if_modified(|known| std::mem::replace(known, draining) != *known);
    }
}
