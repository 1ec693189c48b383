//! The task that owns the engine: it feeds it events, and carries out its actions.

mod handle;
mod plans;
mod spin;
mod waits;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use handle::{Handle, Inbox, Input};
use levada_engine::{Action, Engine, Event, Notice, Time};
use levada_home::Notices;
use levada_proto::{NodeId, PlanId, RunId};
use levada_steplog::Step;
use plans::Plans;
use rustc_hash::FxHashMap;
pub(crate) use spin::Polling;
use tokio::sync::watch;
use waits::{Waiting, Waits};

use crate::catalog::Catalog;
use crate::instances::Instances;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::recorder::Recorder;
use crate::store::Store;

/// How many ops run before sockets get their turn.
const OPS_A_TURN: u32 = 256;

const CATCH_UP_TURNS: u32 = 3;

const HOUSEKEEPING: Duration = Duration::from_secs(1);

/// The other parts of the agent that the scheduler drives.
pub(crate) struct Parts {
    pub own_handle: Handle,
    pub instances: Instances,
    pub polling: Polling,
    pub peers: Peers,
    pub store: Arc<Store>,
    pub metrics: Arc<Metrics>,
    pub recorder: Arc<Recorder>,
    pub catalog: watch::Sender<Arc<Catalog>>,
    /// Plans that take no new runs, but still have some with their home here.
    pub draining: watch::Sender<Vec<PlanId>>,
}

pub(crate) struct Scheduler {
    engine: Engine,
    parts: Parts,
    plans: Plans,
    runs: FxHashMap<RunId, HomeRun>,
    waits: Waits,
    origin: Instant,
    leaving: bool,
    stopping: bool,
}

/// The live epoch of a run whose home is here.
struct HomeRun {
    plan: PlanId,
    notices: Notices,
}

impl Scheduler {
    pub fn new(node: NodeId, boot: u64, parts: Parts) -> Self {
        Self {
            engine: Engine::new(node, boot),
            origin: parts.recorder.origin,
            parts,
            plans: Plans::new(node),
            runs: FxHashMap::default(),
            waits: Waits::default(),
            leaving: false,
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
            self.parts.polling.set(awake);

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
            Input::Start { .. } if self.stopping => {}
            Input::Start { version, start, notices } => {
                let catalog = self.parts.catalog.borrow();
                let plan = self.plans.begin_run(
                    &version,
                    &catalog,
                    &mut self.engine,
                    &mut self.parts.instances,
                );
                self.runs.insert(start.run, HomeRun { plan, notices });
                self.engine.start_run(plan, start, now);
            }
            Input::Engine(event) => {
                match &event {
                    Event::Awaited(request, outcome) => {
                        self.waits.end(*request, outcome, &self.parts.recorder, now)
                    }
                    Event::AwaitedBefore(request, _) => _ = self.waits.remove(*request),
                    _ => {}
                }
                self.engine.handle(event, now)
            }
            Input::Instance(id, report) => self.parts.instances.hear(id, report, now),
            Input::HeardUpTo(time) => self.parts.instances.heard_up_to(time, now),
            Input::Adopt { catalog, done } => {
                if !self.stopping {
                    self.plans.adopt(&catalog, &mut self.engine, &mut self.parts.instances, now);
                    self.publish(catalog);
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
                let asked = self.parts.instances.room_used();
                self.parts.metrics.asked_bytes.set(asked.memory_bytes as i64);
                _ = done.send(asked.slots);
            }
            Input::Look { run, steps } => {
                let waits = self.waits.under_way(run, &self.parts.recorder, now);
                let all = self.parts.instances.under_way(run, now).chain(waits);
                _ = steps.send(all.map(Step::into_owned).collect());
            }
            Input::Leave { is_released } => {
                self.close();
                self.engine.leave(now);
                _ = is_released.send(self.engine.is_released());
            }
            Input::Resume => {}
            Input::Stop => {
                self.close();
                self.stopping = true;
                self.parts.instances.retain_versions(|_| false, now);
            }
        }
    }

    fn tick(&mut self, now: Time) {
        self.engine.handle(Event::Timer, now);
        self.parts.instances.tick(now);
        self.parts.store.tidy(self.origin + now);
        // This waits in the same queues as an answer, so it comes after all that were ready.
        let scheduler = self.parts.own_handle.clone();
        tokio::spawn(async move {
            tokio::task::yield_now().await;
            scheduler.tell(Input::HeardUpTo(now));
        });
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
            Action::Call(call) => {
                if let Some(version) = self.plans.version(call.plan).filter(|_| !self.stopping) {
                    self.parts.instances.submit(version, call, now)
                }
            }
            Action::CancelCall(call) => self.parts.instances.cancel(call, now),
            Action::LeaseExtended => self.parts.instances.resume_lapsed(now),
            Action::Send(node, message) => self.parts.peers.send(node, message),
            Action::Passed { plan, from, to, value, pushed } => {
                self.plans.count_edge(plan, from, to, &value, pushed)
            }
            Action::Evaluate(evaluation) => {
                let scheduler = self.parts.own_handle.clone();
                tokio::task::spawn_blocking(move || {
                    if let Some(evaluated) = evaluation.run() {
                        scheduler.tell(Input::Engine(Event::Evaluated(evaluated)));
                    }
                });
            }
            Action::Notice(run, notice) => self.pass_notice(run, notice, now),
        }
    }

    fn pass_notice(&mut self, run: RunId, notice: Notice, now: Time) {
        let Some(HomeRun { plan, notices }) = self.runs.get(&run) else { return };
        match (&notice, self.plans.version(*plan)) {
            (Notice::Broken(_) | Notice::Unwind(_), Some(version)) => {
                version.meters.recoveries.inc()
            }
            (Notice::Await { request, wait, place, lineage, .. }, Some(version)) => {
                self.waits.begin(run, *request, Waiting::new(version, place, *lineage, wait, now))
            }
            _ => {}
        }
        let is_last = notice.is_last();
        _ = notices.send(notice);
        if is_last {
            self.end_epoch(run, now);
        }
    }

    fn end_epoch(&mut self, run: RunId, now: Time) {
        self.waits.end_epoch(run, &self.parts.recorder, now);
        if self.runs.remove(&run).is_some_and(|run| self.plans.run_ended(run.plan)) {
            self.report_draining();
        }
    }

    fn publish(&self, mut catalog: Catalog) {
        catalog.closed = self.leaving.then_some(Catalog::STOPPING).or(catalog.closed);
        self.parts.catalog.send_replace(Arc::new(catalog));
    }

    fn close(&mut self) {
        self.leaving = true;
        let catalog = Catalog::clone(&self.parts.catalog.borrow());
        self.publish(catalog);
    }

    fn report_draining(&self) {
        let draining = self.plans.draining();
        self.parts.draining.send_if_modified(|known| std::mem::replace(known, draining) != *known);
    }
}
