//! The instances of one node. A call waits a little for one, begins if its lease holds, and has its
//! effect on the outside world. They go on while their agent is frozen.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_engine::{Call, CallId, Event};
use levada_proto::{Epoch, Failure, FailureKind, RunId};

use crate::node::Life;
use crate::nonces::{json, value};
use crate::outside::Attempt;
use crate::places::{Position, can_be_made_good, cleanups_around, fails_the_run};
use crate::versions::Version;

/// A run, and a step with its scope.
type Step = (RunId, String, Vec<u32>);

#[derive(Default)]
pub(crate) struct Queue {
    /// The calls that have not begun.
    calls: BTreeMap<CallId, Call>,
    /// Those of them that wait for their lease.
    lapsed: Vec<CallId>,
}

/// What is known of runs across the cluster.
#[derive(Default)]
pub(crate) struct Watch {
    /// The epochs of which their homes have had the last notice.
    pub closed: BTreeSet<Epoch>,
    /// The runs that have had an outcome, or have been cancelled.
    pub ending: BTreeSet<RunId>,
    /// For each run, the last epoch that began.
    pub latest: BTreeMap<RunId, Epoch>,
    /// By parent and step, with the parent's version and redrive.
    pub awaited: BTreeMap<(RunId, String), (Position, Arc<Version>, u32)>,
    /// The parent and the step of each child run.
    pub parents: BTreeMap<RunId, (RunId, String)>,
    /// The runs, each with a redrive, in which a call has failed by chance.
    pub unlucky: BTreeSet<(RunId, u32)>,
    /// The first calls of the `finally` blocks that are due.
    cleanups: BTreeSet<Step>,
    made: BTreeSet<Step>,
}

impl Watch {
    pub fn check_cleanups(&self) {
        assert_eq!(self.cleanups.difference(&self.made).next(), None, "a `finally` never ran");
    }
}

impl Life {
    pub fn submit(self: &Arc<Self>, call: Call) {
        let id = call.id;
        self.queue.lock().calls.insert(id, call);
        self.begin_soon(id);
    }

    /// One that has begun answers in the end all the same.
    pub fn cancel(&self, id: CallId) {
        if self.queue.lock().calls.remove(&id).is_some() {
            self.tell(Event::CallEnded(id, Err(Failure::new(FailureKind::Cancelled, ""))));
        }
    }

    pub fn resume_lapsed(self: &Arc<Self>) {
        let lapsed = std::mem::take(&mut self.queue.lock().lapsed);
        lapsed.into_iter().for_each(|id| self.begin_soon(id));
    }

    fn begin_soon(self: &Arc<Self>, id: CallId) {
        let (life, wait) =
            (self.clone(), self.world.delay(if self.world.chance(20) { 12 } else { 4 }));
        self.spawn(async move {
            tokio::time::sleep(wait).await;
            let mut queue = life.queue.lock();
            match queue.calls.get(&id).map(|call| call.may_begin(life.origin.elapsed())) {
                Some(true) => life.begin_call(queue.calls.remove(&id).expect("it is there")),
                Some(false) => {
                    life.world.count("calls held for a lease");
                    queue.lapsed.push(id);
                }
                None => {}
            }
        });
    }

    fn begin_call(self: &Arc<Self>, call: Call) {
        let (world, watch) = (&self.world, &mut *self.world.watch.lock());
        let version = world.versions.all()[call.plan.0 as usize];
        let (graph, Call { id, run, place, .. }) = (&version.workflow.graph, &call);
        let label = &graph.op(place.op).label;
        let is_live = !watch.closed.contains(&place.epoch) && watch.latest[run] == place.epoch;
        assert!(is_live, "`{label}` began in a run that had gone on without it");

        let (run, (position, version, round), call_id) = match watch.parents.get(run) {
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
        let own_graph = &version.workflow.graph;
        let (op, _) =
            own_graph.ops().find(|(_, op)| op.label == position.key.0).expect("it is there");
        // A `catch` that does not raise again would turn bad luck into another result.
        let fails =
            fails_the_run(own_graph, op) && world.misfortune("calls failed", world.bad_luck);
        let attempt = Attempt {
            run,
            round,
            position,
            id: call_id,
            function: world.versions.all()[call.plan.0 as usize].workflow.functions[call.function]
                .name
                .clone(),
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
        watch.unlucky.extend(fails.then_some((run, round)));
        let outcome =
            if fails { Err(Failure::new(FailureKind::Exception, "no luck")) } else { Ok(result) };
        let (life, id) = (self.clone(), *id);
        self.tell(Event::CallStarted(id));
        world.later(world.delay(10), move |_| life.tell(Event::CallEnded(id, outcome)));
    }
}
