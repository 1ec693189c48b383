//! Carries out a shard's effects. None of them waits: what takes time goes to a task or a thread.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use levada_dispatch::{Effect as Dispatch, InstanceId, Report};
use levada_engine::{Evaluation, Event, Notice, Time};
use levada_home::Notices;
use levada_instance::{InstanceContext, Polling, ShardLink, Supervisor, Wait};
use levada_proto::{Blob, OpId, PlanId, RunId, ShardId, Value};
use levada_shard::Effect;
use levada_store::StoredValue;
use levada_system::blocking;
use prometheus::{IntCounter, IntCounterVec, IntGauge};
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::task::yield_now;

use crate::observe::Recorder;
use crate::peers::Peers;
use crate::rates::Rates;
use crate::shards::{Input, Request, Shards, WarmReply};
use crate::version::Version;

/// The most evaluations that run at once. Each may take a core and hundreds of MiB. A run has one
/// at a time, so up to this many runs with costly expressions do not delay each other.
const EVALUATIONS_AT_ONCE: usize = 4;
/// How many turns of a thread's tasks bring an answer from its socket to the shard's inbox.
const TURNS_TO_HEAR: u32 = 3;

/// The parts of the agent that effects go to.
pub(crate) struct Outlets {
    pub instances: Arc<InstanceContext>,
    pub peers: Peers,
    pub rates: Arc<Rates>,
    pub recorder: Arc<Recorder>,
    /// For each shard, the plans that take no new runs, but still have some with their home here.
    pub draining: watch::Sender<BTreeMap<ShardId, Vec<PlanId>>>,
    pub evaluations: Evaluations,
    pub cores: u32,
    pub shard_runs: IntCounterVec,
}

/// The permits for the node's costly evaluations.
pub(crate) struct Evaluations(Semaphore);

impl Default for Evaluations {
    fn default() -> Self {
        Self(Semaphore::new(EVALUATIONS_AT_ONCE))
    }
}

pub(super) struct Effects {
    outlets: Arc<Outlets>,
    shards: Shards,
    own: ShardId,
    runs_begun: IntCounter,
    link: Arc<ShardLink>,
    /// Each instance's task, with the gauge that counts it.
    instances: FxHashMap<InstanceId, (Supervisor, IntGauge)>,
    /// For each run whose home is here, where the notices of its live epoch go.
    notices: FxHashMap<RunId, Notices>,
    warming: FxHashMap<PlanId, WarmReply>,
}

impl Effects {
    pub fn new(outlets: Arc<Outlets>, shards: Shards, own: ShardId) -> Self {
        let reports = shards.clone();
        let link = Arc::new(ShardLink {
            origin: outlets.recorder.origin,
            polling: Polling::default(),
            report: Box::new(move |id, report| reports.port(own).send(Input::Instance(id, report))),
        });
        let (instances, notices, warming) = Default::default();
        let runs_begun = outlets.shard_runs.with_label_values(&[own.0.to_string()]);
        Self { outlets, shards, own, runs_begun, link, instances, notices, warming }
    }

    pub(super) fn origin(&self) -> Instant {
        self.link.origin
    }

    pub(super) fn set_polling(&self, is_on: bool, has_one_call: bool) {
        self.link.polling.set(match is_on {
            // On one core, the instance could not run meanwhile.
            true if has_one_call && self.outlets.cores > 1 => Wait::PollingForOne,
            true => Wait::Polling,
            false => Wait::Sleeping,
        });
    }

    pub(super) fn route_notices(&mut self, run: RunId, notices: Notices) {
        self.runs_begun.inc();
        self.notices.insert(run, notices);
    }

    pub(super) fn await_warm(&mut self, plan: PlanId, reply: WarmReply) {
        self.warming.insert(plan, reply);
    }

    /// Sees an input before the shard does, to forget instances that are gone.
    pub(super) fn observe(&mut self, input: &Input) {
        if let Input::Instance(id, Report::Gone) = input {
            self.instances.remove(id).inspect(|(_, count)| count.dec());
            self.show_instances();
        }
    }

    fn show_instances(&self) {
        self.shards.port(self.own).instances.store(self.instances.len(), Ordering::Relaxed);
    }

    /// Waits until the dispatcher has every answer that an instance on any thread has sent by now.
    pub(super) fn catch_up(&self) -> impl Future<Output = ()> + use<> {
        let shards = self.shards.clone();
        async move {
            hear_sockets().await;
            shards.catch_up().await
        }
    }

    /// Sends the shard `HeardUpTo(time)` after all answers that were ready by `time`.
    pub(super) fn note_when_heard(&self, time: Time) {
        let shards = self.shards.clone();
        self.answer_later(async move {
            shards.catch_up().await;
            Some(Request::Input(Input::HeardUpTo(time)))
        });
    }

    /// Has the shard reply after this thread's answers that are ready now. The task that asks it to
    /// waits in the same queues as those answers.
    pub(super) fn reply_when_caught_up(&self, reply: oneshot::Sender<()>) {
        self.answer_later(async {
            hear_sockets().await;
            Some(Request::Query(Box::new(|_, _| _ = reply.send(()))))
        });
    }

    /// Spawns a task, and sends the shard the request that comes of it.
    fn answer_later(&self, task: impl Future<Output = Option<Request>> + Send + 'static) {
        let (shards, own) = (self.shards.clone(), self.own);
        tokio::spawn(async move { task.await.map(|request| shards.port(own).request(request)) });
    }

    pub(super) fn carry_out(&mut self, effect: Effect<Version>) {
        match effect {
            Effect::Dispatch(effect) => self.dispatch(effect),
            Effect::Wake(shard) => self.shards.port(shard).send(Input::Mail),
            Effect::Send(node, message) => self.outlets.peers.send(node, message),
            Effect::Evaluate(evaluation) => self.evaluate(*evaluation),
            Effect::Notice(run, notice) => self.notify(run, notice),
            Effect::Draining(plans) => {
                self.outlets.draining.send_if_modified(|all| {
                    let known = all.entry(self.own).or_default();
                    std::mem::replace(known, plans) != *known
                });
            }
            Effect::Recovering(version) => version.metrics.recoveries.inc(),
            Effect::Passed { version, from, to, value, pushed } => {
                count_edge(version, [from, to], &value, pushed)
            }
            Effect::WaitEnded(wait, outcome) => self.outlets.recorder.wait_ended(&wait, &outcome),
        }
    }

    /// Carries out an effect of the dispatcher.
    fn dispatch(&mut self, effect: Dispatch<Version>) {
        match effect {
            Dispatch::StartInstance { id, version, function, devices } => {
                let (context, link) = (self.outlets.instances.clone(), self.link.clone());
                let task =
                    Supervisor::start(context, link, id, version.loaded.clone(), function, devices);
                self.instances.insert(id, (task, version.metrics.instance_started(function)));
                self.show_instances();
            }
            Dispatch::StopInstance(id) => self.with_instance(id, Supervisor::stop),
            Dispatch::Deliver(id, call) => self.with_instance(id, |task| task.deliver(call)),
            Dispatch::Withdraw(id) => self.with_instance(id, |task| task.withdraw()),
            Dispatch::Cancel(id, call) => self.with_instance(id, |task| task.cancel(call)),
            Dispatch::Sample(id) => self.with_instance(id, |task| task.sample()),
            Dispatch::HoldRate { version, function, time } => {
                let (rates, workflow) = (self.outlets.rates.clone(), version.workflow.clone());
                tokio::spawn(async move {
                    rates.hold(&workflow.name, &workflow.functions[function], time).await
                });
            }
            Dispatch::RequestRateToken { pool, version, function } => {
                let (rates, workflow) = (self.outlets.rates.clone(), version.workflow.clone());
                self.answer_later(async move {
                    rates.acquire(&workflow.name, &workflow.functions[function]).await;
                    Some(Request::Input(Input::RateToken(pool)))
                });
            }
            Dispatch::Warmed(plan, outcome) => {
                _ = self.warming.remove(&plan).map(|reply| reply.send(outcome))
            }
            Dispatch::CallTaken { version, op, queued_for } => {
                version.metrics.step(op).queue.observe(queued_for.as_secs_f64())
            }
            Dispatch::CallRepeated { version, function } => version.metrics.call_repeated(function),
            Dispatch::CallPaused { version, function } => version.metrics.call_paused(function),
            Dispatch::CallOffloaded { version, function } => {
                version.metrics.call_offloaded(function)
            }
            Dispatch::CallEnded(record, outcome) => {
                if let Some(took) = record.answered_after {
                    record
                        .version
                        .metrics
                        .step(record.call.place.op)
                        .duration
                        .observe(took.as_secs_f64());
                }
                self.outlets.recorder.call_ended(&record, &outcome);
            }
        }
    }

    fn with_instance(&mut self, id: InstanceId, act: impl FnOnce(&mut Supervisor)) {
        if let Some((task, _)) = self.instances.get_mut(&id) {
            act(task);
        }
    }

    /// Passes a notice from the engine to the run's task.
    fn notify(&mut self, run: RunId, notice: Notice) {
        if notice.is_last() {
            self.notices.remove(&run).inspect(|notices| _ = notices.send(notice));
        } else if let Some(notices) = self.notices.get(&run) {
            _ = notices.send(notice);
        }
    }

    fn evaluate(&self, evaluation: Evaluation) {
        let outlets = self.outlets.clone();
        self.answer_later(async move {
            let _permit = outlets.evaluations.0.acquire().await;
            let evaluated = blocking(|| evaluation.run()).await?;
            Some(Request::Input(Input::Engine(Event::Evaluated(evaluated))))
        });
    }
}

/// Lets this thread's other tasks read what is in their sockets.
async fn hear_sockets() {
    for _ in 0..TURNS_TO_HEAR {
        yield_now().await;
    }
}

fn count_edge(version: Arc<Version>, edge: [OpId; 2], value: &Value, pushed: bool) {
    let bytes = value.weight().total_bytes();
    match value.any_stored().filter(|_| !pushed).and_then(Blob::stored_as::<StoredValue>) {
        // The value's tier is known only when it has been read, as it may yet be spilled.
        Some(stored) => {
            stored.on_release(move |tier| version.metrics.count_edge(edge, tier.name(), bytes))
        }
        None => version.metrics.count_edge(edge, if pushed { "peer" } else { "inline" }, bytes),
    }
}
