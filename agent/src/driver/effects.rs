//! Carries out a shard's effects. None of them waits: what takes time goes to a task or a thread.

use std::sync::Arc;
use std::time::Instant;

use levada_dispatch::{Effect as Dispatch, InstanceId, Report};
use levada_engine::{Evaluation, Event, Notice, Time};
use levada_home::Notices;
use levada_instance::{InstanceContext, Polling, ShardLink, Supervisor};
use levada_proto::{Blob, OpId, PlanId, RunId, Value};
use levada_shard::Effect;
use levada_store::StoredValue;
use levada_system::blocking;
use prometheus::IntGauge;
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, watch};

use crate::observe::Recorder;
use crate::peers::Peers;
use crate::rates::Rates;
use crate::shard::{Input, ShardHandle, WarmReply};
use crate::version::Version;

/// The most evaluations that run at once. Each may take a core and hundreds of MiB. A run has one
/// at a time, so up to this many runs with costly expressions do not delay each other.
const EVALUATIONS_AT_ONCE: usize = 4;

/// The parts of the agent that effects go to.
pub(crate) struct Outlets {
    pub instances: Arc<InstanceContext>,
    pub peers: Peers,
    pub rates: Arc<Rates>,
    pub recorder: Arc<Recorder>,
    /// The plans that take no new runs, but still have some with their home here.
    pub draining: watch::Sender<Vec<PlanId>>,
}

pub(crate) struct Effects {
    outlets: Outlets,
    shard: ShardHandle,
    link: Arc<ShardLink>,
    /// Each instance's task, with the gauge that counts it.
    instances: FxHashMap<InstanceId, (Supervisor, IntGauge)>,
    /// For each run whose home is here, where the notices of its live epoch go.
    notices: FxHashMap<RunId, Notices>,
    warming: FxHashMap<PlanId, WarmReply>,
    evaluations: Arc<Semaphore>,
}

impl Effects {
    pub fn new(outlets: Outlets, shard: ShardHandle) -> Self {
        _ = outlets.recorder.secrets.set(outlets.instances.secrets.clone());
        let reports = shard.clone();
        let link = Arc::new(ShardLink {
            origin: outlets.recorder.origin,
            polling: Polling::default(),
            report: Box::new(move |id, report| reports.send(Input::Instance(id, report))),
        });
        let (instances, notices, warming) = Default::default();
        let evaluations = Arc::new(Semaphore::new(EVALUATIONS_AT_ONCE));
        Self { outlets, shard, link, instances, notices, warming, evaluations }
    }

    pub(super) fn origin(&self) -> Instant {
        self.link.origin
    }

    pub(super) fn set_polling(&self, is_on: bool) {
        self.link.polling.set(is_on);
    }

    pub(super) fn route_notices(&mut self, run: RunId, notices: Notices) {
        self.notices.insert(run, notices);
    }

    pub(super) fn await_warm(&mut self, plan: PlanId, reply: WarmReply) {
        self.warming.insert(plan, reply);
    }

    /// Sees an input before the shard does, to forget instances that are gone.
    pub(super) fn observe(&mut self, input: &Input) {
        if let Input::Instance(id, Report::Gone) = input {
            self.instances.remove(id).inspect(|(_, count)| count.dec());
        }
    }

    /// Sends the shard `HeardUpTo(time)` after all answers that were ready by `time`. The task that
    /// sends it waits in the same queues as those answers.
    pub(super) fn note_when_heard(&self, time: Time) {
        let shard = self.shard.clone();
        tokio::spawn(async move {
            tokio::task::yield_now().await;
            shard.send(Input::HeardUpTo(time));
        });
    }

    pub(super) fn carry_out(&mut self, effect: Effect<Version>) {
        match effect {
            Effect::Dispatch(effect) => self.dispatch(effect),
            Effect::Send(node, message) => self.outlets.peers.send(node, message),
            Effect::Evaluate(evaluation) => self.evaluate(*evaluation),
            Effect::Notice(run, notice) => self.notify(run, notice),
            Effect::Draining(plans) => {
                let replace = |known: &mut _| std::mem::replace(known, plans) != *known;
                self.outlets.draining.send_if_modified(replace);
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
                let (rates, shard) = (self.outlets.rates.clone(), self.shard.clone());
                let workflow = version.workflow.clone();
                tokio::spawn(async move {
                    rates.acquire(&workflow.name, &workflow.functions[function]).await;
                    shard.send(Input::RateToken(pool));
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
        let (shard, permits) = (self.shard.clone(), self.evaluations.clone());
        tokio::spawn(async move {
            let _permit = permits.acquire().await;
            if let Some(evaluated) = blocking(|| evaluation.run()).await {
                shard.tell_engine(Event::Evaluated(evaluated));
            }
        });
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
