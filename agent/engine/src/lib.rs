//! Runs workflows on one node of a cluster: events in, actions out, with no I/O, clock or thread.
//!
//! Every node has an engine, and none directs another. `routes` says which ops are this node's and
//! who must hear of their ends, `frame` counts ends, `steps` runs the ops that become ready,
//! `calls` times and retries functions, and `ending` clears away runs that failed.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod calls;
mod ending;
mod frame;
mod liveness;
mod placement;
mod routes;
mod steps;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use levada_proto::peer::{Message, News};
use levada_proto::{Failure, FailureKind, NodeId, OpId, Plan, PlanId, RunId, Scope, Value};
use levada_workflow::{BodyId, Workflow};
use rustc_hash::FxHashMap;

use calls::OpenCall;
use frame::Run;
use liveness::Liveness;
use placement::Placed;
use routes::Routes;

/// Since any fixed moment.
pub type Time = Duration;

pub type Outcome = Result<Value, Box<Failure>>;

/// One attempt of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(u64);

#[derive(Debug)]
pub enum Event {
    /// An instance has taken the call, so its timeout begins.
    CallStarted(CallId),
    /// Through no fault of its own it must start again, so its timeout stops.
    CallRequeued(CallId),
    CallEnded(CallId, Outcome),
    Message(Message),
    NodeLost(NodeId),
    NodeBack(NodeId),
    /// Answers `Action::Prepare`.
    Prepared,
    /// `next_deadline` has passed.
    Timer,
}

#[derive(Debug)]
pub enum Action {
    Call(Call),
    /// The engine will ignore this call's outcome.
    CancelCall(CallId),
    Send(NodeId, Message),
    /// A value is on its way to a reader. `pushed` if that takes a message.
    Passed {
        plan: PlanId,
        from: OpId,
        to: OpId,
        value: Value,
        pushed: bool,
    },
    /// Call `prepare` on this where that holds nothing up. The engine asks for one at a time.
    Prepare(Value),
    /// Only at the run's home.
    RunEnded(RunId, Outcome),
}

#[derive(Debug)]
pub struct Call {
    pub id: CallId,
    pub plan: PlanId,
    /// An index into the workflow's functions.
    pub function: usize,
    pub place: Place,
    pub attempt: u32,
    pub timeout: Duration,
    pub arguments: Value,
}

/// One execution of an op.
#[derive(Clone, Debug)]
pub struct Place {
    pub run: RunId,
    pub op: OpId,
    pub scope: Scope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Call(CallId),
    Run(RunId),
    Beat,
}

pub struct Engine {
    /// The id of the next run that starts here.
    next_run: RunId,
    next_call: u64,
    plans: FxHashMap<PlanId, Placed>,
    runs: FxHashMap<RunId, Run>,
    calls: FxHashMap<CallId, OpenCall>,
    liveness: Liveness,
    timers: BTreeSet<(Time, Timer)>,
    ready: VecDeque<Place>,
    postponed: Vec<Place>,
    actions: VecDeque<Action>,
    jitter: fastrand::Rng,
    now: Time,
}

impl Engine {
    /// `boot` must be higher each time this node starts.
    pub fn new(node: NodeId, boot: u64) -> Self {
        Self {
            next_run: RunId { home: node, boot, serial: 1 },
            next_call: 0,
            plans: FxHashMap::default(),
            runs: FxHashMap::default(),
            calls: FxHashMap::default(),
            liveness: Liveness::default(),
            timers: BTreeSet::new(),
            ready: VecDeque::new(),
            postponed: Vec::new(),
            actions: VecDeque::new(),
            jitter: fastrand::Rng::with_seed(boot ^ u64::from(node.0)),
            now: Time::ZERO,
        }
    }

    pub fn add_plan(&mut self, id: PlanId, workflow: Arc<Workflow>, plan: &Plan) {
        self.plans.insert(id, Placed::new(id, workflow, plan));
    }

    /// For when no home has a run on it any more.
    pub fn forget_plan(&mut self, id: PlanId) {
        self.plans.remove(&id);
        for run in self.runs_where(|_, run| run.routes.plan == id) {
            self.drop_run(run);
        }
    }

    /// Makes this node the home of a new run. None if the plan is not known.
    pub fn start_run(&mut self, plan: PlanId, input: Value, now: Time) -> Option<RunId> {
        self.now = now;
        let id = self.next_run;
        let routes = self.plans.get_mut(&plan)?.next_routes(id.home);
        self.next_run.serial += 1;
        let mut run = Run::new(routes.clone());
        run.deadline = routes.workflow.timeout.map(|timeout| now.saturating_add(timeout));
        self.timers.extend(run.deadline.map(|deadline| (deadline, Timer::Run(id))));
        self.runs.insert(id, run);
        match routes.nodes.iter().find(|node| self.liveness.is_lost(**node)) {
            Some(_) => self.fail_run(id, ending::node_lost()),
            None => {
                let op = routes.graph().body(BodyId::ROOT).ops[0];
                self.end_op(&routes, Place { run: id, op, scope: Scope::new() }, input);
            }
        }
        Some(id)
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        self.now = now;
        match event {
            Event::CallStarted(id) => self.call_started(id),
            Event::CallRequeued(id) => self.call_requeued(id),
            Event::CallEnded(id, outcome) => self.call_ended(id, outcome),
            Event::Message(message) => self.receive(message),
            Event::NodeLost(node) => self.node_lost(node),
            Event::NodeBack(node) => self.node_back(node),
            Event::Prepared => self.ready.extend(self.postponed.drain(..)),
            Event::Timer => self.fire_timers(),
        }
    }

    /// Runs one op that is ready, if there is one. The caller decides how long to go on.
    pub fn advance(&mut self) -> bool {
        self.ready.pop_front().map(|place| self.run_op(place)).is_some()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|timer| timer.0)
    }

    /// How many things the engine remembers about runs. Zero soon after the last has ended.
    pub fn live_entries(&self) -> usize {
        let frames = self.runs.values().map(|run| 1 + run.frame_count()).sum::<usize>();
        frames + self.calls.len() + self.timers.len() + self.liveness.tombstones()
    }

    fn node(&self) -> NodeId {
        self.next_run.home
    }

    fn receive(&mut self, Message { news, value }: Message) {
        match news {
            News::Ended { run, plan, turn, op, scope } => {
                if let Some(routes) = self.join_run(run, plan, turn) {
                    self.observe_end(&routes, Place { run, op, scope }, value);
                }
            }
            News::Failed { run, mut failure } => {
                failure.data = value;
                self.fail_run(run, failure);
            }
            News::Abort { run } => self.abandon_run(run),
            News::Live { beat, next, serials } => self.hear_beat(beat, next, serials),
        }
    }

    /// The run's routes, with state made for it if this is the first that is heard of it.
    /// None if it has ended.
    fn join_run(&mut self, id: RunId, plan: PlanId, turn: u32) -> Option<Arc<Routes>> {
        if let Some(run) = self.runs.get(&id) {
            return Some(run.routes.clone());
        }
        let node = self.node();
        if id.home == node || self.liveness.has_ended(id) {
            return None;
        }
        let Some(placed) = self.plans.get_mut(&plan) else {
            let message = "a node of its plan does not have this version of the workflow";
            let failure = Failure::new(FailureKind::Crashed, message);
            self.send(id.home, News::Failed { run: id, failure }.into());
            return None;
        };
        let routes = placed.routes(id.home, turn, node);
        self.runs.insert(id, Run::new(routes.clone()));
        Some(routes)
    }

    fn fire_timers(&mut self) {
        while let Some(&(deadline, timer)) = self.timers.first()
            && deadline <= self.now
        {
            self.timers.pop_first();
            match timer {
                Timer::Call(id) => self.call_timer(id),
                Timer::Run(id) => self.run_timed_out(id),
                Timer::Beat => self.send_beat(),
            }
        }
    }
}
