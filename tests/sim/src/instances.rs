//! The instances of one node. Each begins a call if its lease holds, and has its effect on the
//! outside world. They go on while their agent is frozen.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use levada_dispatch::{DeviceId, Effect, InstanceId, PIPELINE_PATIENCE, Report};
use levada_engine::{Call, Outcome};
use levada_proto::{Epoch, Failure, FailureKind, RunId, ShardId};
use levada_shard::Input;
use levada_workflow::Function;

use crate::node::Agent;
use crate::nonces::{json, value};
use crate::outside::Attempt;
use crate::places::{Position, can_be_made_good, cleanups_around, fails_the_run};
use crate::queues::QueueWatch;
use crate::versions::Version;

const QUICKEST_START: Duration = Duration::from_millis(80);

/// A run, and a step with its scope.
type Step = (RunId, String, Vec<u32>);

/// The instances that have been neither stopped nor lost.
pub(crate) type Instances = BTreeMap<InstanceId, Instance>;

pub(crate) struct Instance {
    version: Arc<Version>,
    devices: Vec<DeviceId>,
    /// The shard to which it reports.
    shard: ShardId,
    is_busy: bool,
    /// The calls that it has not begun.
    pipeline: VecDeque<Arc<Call>>,
}

/// What is known of runs across the cluster.
#[derive(Default)]
pub(crate) struct Watch {
    /// The epochs whose last notice has reached their home.
    pub closed: BTreeSet<Epoch>,
    /// The runs that have had an outcome, or have been cancelled.
    pub ending: BTreeSet<RunId>,
    /// For each run, the last epoch that began.
    pub latest: BTreeMap<RunId, Epoch>,
    /// The steps that await a child, by parent and step: each one's position, and the parent's
    /// version and redrive.
    pub awaited: BTreeMap<(RunId, String), (Position, Arc<Version>, u32)>,
    /// The parent and the step of each child run.
    pub parents: BTreeMap<RunId, (RunId, String)>,
    /// The runs, each with a redrive, in which a call has failed by chance.
    pub unlucky: BTreeSet<(RunId, u32)>,
    pub queues: QueueWatch,
    /// The first calls of the `finally` blocks that are due.
    cleanups: BTreeSet<Step>,
    made: BTreeSet<Step>,
}

impl Watch {
    pub fn check_cleanups(&self) {
        assert_eq!(self.cleanups.difference(&self.made).next(), None, "a `finally` never ran");
    }
}

impl Agent {
    pub fn dispatch(self: &Arc<Self>, shard: ShardId, effect: Effect<Version>) {
        let (world, agent) = (&self.world, self.clone());
        match effect {
            Effect::StartInstance { id, version, function, devices } => {
                self.check_needs(&version.workflow.functions[function], &devices);
                let instance =
                    Instance { version, devices, shard, is_busy: false, pipeline: VecDeque::new() };
                self.instances.lock().insert(id, instance);
                let took = QUICKEST_START + world.delay(if world.chance(10) { 12 } else { 4 });
                world.later(took, move |_| agent.report(id, Report::Started { took }));
            }
            Effect::StopInstance(id) => {
                self.instances.lock().remove(&id);
                world.later(world.delay(4), move |_| {
                    agent.send_to(shard, Input::Instance(id, Report::Gone))
                });
            }
            Effect::Deliver(id, call) => {
                let mut instances = self.instances.lock();
                let Some(instance) = instances.get_mut(&id) else { return };
                assert_eq!(instance.shard, shard, "only its own shard reaches an instance");
                instance.pipeline.push_back(call);
                let is_busy = instance.is_busy;
                drop(instances);
                if is_busy {
                    world.count("calls pipelined");
                    world.later(PIPELINE_PATIENCE, move |_| agent.give_back(id));
                } else {
                    self.begin_next(id);
                }
            }
            Effect::Withdraw(id) => {
                world.count("pipelined calls cancelled");
                self.give_back(id);
            }
            Effect::CallEnded(_, Err(failure)) if failure.kind == FailureKind::Cancelled => {
                world.count("calls cancelled")
            }
            Effect::RequestRateToken { .. } | Effect::HoldRate { .. } | Effect::Warmed(..) => {
                unreachable!("nothing asks for it")
            }
            // Its functions go on to their end, as one that is deaf to a cancel does.
            Effect::Cancel(..) => {}
            Effect::Sample(_) | Effect::CallPaused { .. } | Effect::CallOffloaded { .. } => {}
            Effect::CallTaken { .. } | Effect::CallRepeated { .. } | Effect::CallEnded(..) => {}
        }
    }

    /// Checks that a new instance is on a node that its function asks for, with devices of its own.
    fn check_needs(&self, Function { name, needs, .. }: &Function, devices: &[DeviceId]) {
        let offer = &self.world.offers[usize::from(self.node.0)];
        let has_labels = needs.labels.iter().all(|(name, value)| offer.labels[name] == *value);
        assert!(has_labels, "`{name}` began on a node without its labels");
        assert_eq!(devices.len() as u32, needs.devices.values().sum::<u32>());
        for device in devices {
            let is_taken = self.instances.lock().values().any(|it| it.devices.contains(device));
            assert!(
                device.number < offer.device_count(&device.kind) && !is_taken,
                "{device:?} is not free"
            );
        }
    }

    fn report(&self, id: InstanceId, report: Report) {
        if let Some(instance) = self.instances.lock().get(&id) {
            self.send_to(instance.shard, Input::Instance(id, report));
        }
    }

    fn give_back(&self, id: InstanceId) {
        let calls = self.instances.lock().get_mut(&id).map(|it| std::mem::take(&mut it.pipeline));
        self.report(id, Report::GivenBack(calls.iter().flatten().map(|call| call.id).collect()));
    }

    /// Has an instance that is between calls go on to the next that it may begin.
    fn begin_next(self: &Arc<Self>, id: InstanceId) {
        let next = self.instances.lock().get_mut(&id).and_then(|instance| {
            instance.is_busy = !instance.pipeline.is_empty();
            Some((instance.pipeline.pop_front()?, instance.version.clone()))
        });
        let Some((call, version)) = next.filter(|_| self.crashed.get().is_none()) else { return };
        let (world, agent) = (&self.world, self.clone());
        if !call.may_begin(self.origin.elapsed()) {
            let is_cancelled = call.cancelled.is_set();
            world.count(if is_cancelled {
                "calls cancelled on their way"
            } else {
                "calls held for a lease"
            });
            self.report(id, Report::Declined(call.id));
            self.begin_next(id);
        } else if world.misfortune("instances lost", 300) {
            self.report(id, Report::Lost(None));
            self.instances.lock().remove(&id);
        } else {
            let outcome = self.execute(&call, &version);
            // An instance may understate its time, so that slow calls are pipelined too.
            let took = world.is_slow.then_some(Duration::ZERO);
            world.later(world.delay(10), move |_| {
                agent.report(
                    id,
                    Report::Answered { call: call.id, outcome, peak_bytes: None, took },
                );
                agent.begin_next(id);
            });
        }
    }

    fn execute(&self, call: &Call, own_version: &Arc<Version>) -> Outcome {
        let (world, watch, version) = (&self.world, &mut *self.world.watch.lock(), own_version);
        let (graph, Call { run, place, .. }) = (&version.workflow.graph, call);
        let label = &graph.op(place.op).label;
        let is_live = !watch.closed.contains(&place.epoch) && watch.latest[run] == place.epoch;
        assert!(is_live, "`{label}` began in a run that had gone on without it");

        let (run, (position, version, redrives), call_id) = match watch.parents.get(run) {
            Some(step) => (step.0, watch.awaited[step].clone(), None),
            None => {
                watch.made.insert((*run, label.clone(), place.scope.to_vec()));
                let due = cleanups_around(graph, place.op, &place.scope).into_iter();
                watch.cleanups.extend(due.map(|(step, scope)| (*run, step, scope.to_vec())));
                let position = Position::of(graph, place.op, &place.scope);
                let known = (position, version.clone(), call.lineage.redrives);
                (*run, known, Some(call.call_id(label).to_string()))
            }
        };
        if version.workflow.concurrency.is_some() {
            watch.queues.note_call(&version.workflow.name, (run, redrives));
        }
        let own_graph = &version.workflow.graph;
        let (op, _) =
            own_graph.ops().find(|(_, op)| op.label == position.key.0).expect("it is there");
        // A `catch` that does not raise again would turn bad luck into another result.
        let fails =
            fails_the_run(own_graph, op) && world.misfortune("calls failed", world.bad_luck);
        let attempt = Attempt {
            run,
            redrives,
            position,
            id: call_id,
            function: own_version.workflow.functions[call.function].name.clone(),
            arguments: json(&call.arguments),
            at: world.now(),
            is_owed: fails && can_be_made_good(own_graph, op),
        };
        world.tell_story(format_args!(
            "{} is called with {}, fails: {fails}",
            call.call_id(label),
            attempt.arguments
        ));
        let result = value(&world.outside.lock().execute(attempt, version.case()));
        watch.unlucky.extend(fails.then_some((run, redrives)));
        if fails { Err(Failure::new(FailureKind::Exception, "no luck")) } else { Ok(result) }
    }
}
