//! Runs workflows on one node of a cluster: events in, actions out, with no I/O, clock or thread.
//!
//! Every node has an engine, and none directs another. `routes` says which ops are this node's and
//! who must hear of their ends, `frame` counts ends, `steps` runs the ops that become ready,
//! `blocks` opens bodies, `calls` times and retries functions, `waits` leaves the home to wait, and
//! `records` and `behind` have it keep values. `alarms` stops the steps around a failure, `tries` handles
//! it, `ending` and `closing` clear away a run that failed, `losses` finds those that a lost node or link
//! has broken, and `leases` keeps such a node from beginning calls.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod alarms;
mod behind;
mod blocks;
mod calls;
mod closing;
mod decide;
mod ending;
mod evaluation;
mod frame;
mod leases;
mod links;
mod liveness;
mod losses;
mod placement;
mod ready;
mod records;
mod routes;
mod steps;
mod tries;
mod waits;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use levada_proto::peer::{Halt, Message, MessageKind, RequestId, RunContext};
use levada_proto::{
    Durability, Epoch, Failure, FailureKind, Mark, NodeId, OpId, Plan, PlanId, RunId, Scope, Span,
    Value,
};
use levada_workflow::{BodyId, Workflow};
use rustc_hash::FxHashMap;

use behind::Behind;
pub use blocks::DEFAULT_WINDOW;
use calls::OpenCall;
use closing::Closings;
pub use decide::run_value;
pub use evaluation::{Evaluated, Evaluation};
use frame::Run;
use leases::Leases;
pub use leases::{LEASE, Lease};
use links::Links;
use liveness::Liveness;
use placement::Placed;
pub use records::{Recall, step_key};
use routes::Routes;
pub use tries::{Part, Progress};
pub use waits::Wait;

/// Since any fixed moment.
pub type Time = Duration;

pub type Outcome = Result<Value, Box<Failure>>;

/// How an op ends.
type End = Result<Value, Halt>;

/// A run ends when its home keeps this many of its values and deadlines.
pub const MAX_RECORDS: u32 = 1_000_000;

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
    Message(NodeId, Message),
    /// Messages to and from it may have been lost. Every node counts as lost at first.
    NodeLost(NodeId),
    NodeBack(NodeId),
    /// Ends the epoch of a run whose home is here, with `Notice::Stopped` unless it is ending already.
    Stop(RunId),
    /// Asks for a `Notice::Finished` for each finished call of its epoch, from now on as they come.
    Collect(RunId),
    /// Ends one with this failure, after its `finally` blocks.
    Unwind(RunId, Box<Failure>),
    /// Answers `Notice::Await`.
    Awaited(RequestId, Outcome),
    /// The same, for a step that had ended before this epoch.
    AwaitedBefore(RequestId, Value),
    /// Answers `Notice::Record`, perhaps with why the value cannot be kept.
    Recorded(RequestId, Option<Box<Failure>>),
    /// Answers `Notice::Recall`.
    Recalled(RequestId, Recall),
    /// Answers `Action::Evaluate`.
    Evaluated(Box<Evaluated>),
    /// `next_deadline` has passed.
    Timer,
}

#[derive(Debug)]
pub enum Action {
    Call(Call),
    /// `CallEnded` must follow once it has stopped, with any outcome.
    CancelCall(CallId),
    /// Calls that were waiting for their lease may now begin.
    LeaseExtended,
    Send(NodeId, Message),
    /// A value is on its way to a reader. `pushed` if that takes a message.
    Passed {
        plan: PlanId,
        from: OpId,
        to: OpId,
        value: Value,
        pushed: bool,
    },
    /// Run this on another thread, and answer with `Event::Evaluated`.
    Evaluate(Box<Evaluation>),
    /// Only at the run's home.
    Notice(RunId, Notice),
}

/// Begins an epoch of a run.
#[derive(Debug)]
pub struct Start {
    pub run: RunId,
    pub input: Value,
    /// Nodes to do without, besides those that are known to be out of reach.
    pub avoid: Vec<NodeId>,
    pub round: u32,
    pub id_round: u32,
    pub durability: Durability,
    pub max_value_bytes: u64,
    pub replays: bool,
    pub scheduled_at: Option<u64>,
    pub span: Option<Span>,
    /// As if `Event::Unwind` came first.
    pub unwind: Option<Box<Failure>>,
}

/// What the engine tells a run's home.
#[derive(Debug)]
pub enum Notice {
    Ended(Outcome),
    /// This epoch is over, and another must begin, without that node if one is to blame.
    Broken(Option<NodeId>),
    /// This epoch is over, and another must begin with this as its `unwind`.
    Unwind(Box<Failure>),
    /// Answers `Event::Stop`.
    Stopped,
    /// A call has finished, and nobody waits for its record. None if its value is left out.
    Finished {
        step: String,
        value: Option<Value>,
    },
    /// No reader gets the value until it is on disk. `step` is unique within the run.
    Record {
        request: RequestId,
        step: String,
        value: Value,
    },
    Recall {
        request: RequestId,
        step: String,
    },
    Await {
        request: RequestId,
        step: String,
        wait: Wait,
        place: Place,
        lineage: Lineage,
        /// From the first: only what it has got already is wanted.
        is_withdrawn: bool,
    },
    /// That wait should end as soon as it can. It is still answered.
    Withdraw(RequestId),
}

impl Notice {
    /// Whether it is the last of its epoch. No node then begins another call of that.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Broken(_) | Self::Unwind(_) | Self::Stopped)
    }
}

#[derive(Debug)]
pub struct Call {
    pub id: CallId,
    pub run: RunId,
    /// The redrive that its `call_id` names.
    pub id_round: u32,
    /// The `call_id` that it keeps from before that redrive, without the run's id.
    pub former_id: Option<Arc<str>>,
    pub plan: PlanId,
    /// An index into the workflow's functions.
    pub function: usize,
    pub place: Place,
    pub attempt: u32,
    pub timeout: Duration,
    pub arguments: Value,
    /// None if its run's home is this node.
    pub lease: Option<Lease>,
    pub lineage: Lineage,
}

impl Call {
    /// What its function may give other systems as an idempotency key. `step` is its op's label.
    pub fn call_id(&self, step: &str) -> impl Display {
        fmt::from_fn(move |f| {
            if let Some(former) = &self.former_id {
                return write!(f, "{}.{former}", self.run);
            }
            write!(f, "{}.{step}", self.run)?;
            self.place.scope.iter().try_for_each(|entry| write!(f, ".{entry}"))?;
            if self.id_round > 0 { write!(f, "~{}", self.id_round) } else { Ok(()) }
        })
    }

    /// No function may begin it unless this holds. If not, it waits for `Action::LeaseExtended`.
    pub fn may_begin(&self, now: Time) -> bool {
        self.lease.as_ref().is_none_or(|lease| now < lease.until())
    }
}

/// What led to a call or a wait, for its record.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    /// The step whose end let it begin.
    pub after: Mark,
    /// Its run's, if that is traced.
    pub span: Option<Span>,
    /// How often its run had been redriven.
    pub redrives: u32,
}

/// One execution of an op.
#[derive(Clone, Debug)]
pub struct Place {
    pub epoch: Epoch,
    pub op: OpId,
    pub scope: Scope,
}

impl Place {
    pub fn mark(&self) -> Mark {
        Mark::of(self.op, &self.scope)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Call(CallId),
    Beat,
    Leave,
    Renew(NodeId),
    Close(Epoch),
    Successes,
}

pub struct Engine {
    /// The next that begins here.
    next_epoch: Epoch,
    next_call: u64,
    plans: FxHashMap<PlanId, Placed>,
    runs: FxHashMap<Epoch, Run>,
    /// The live epoch of each run whose home is here.
    own: FxHashMap<RunId, Epoch>,
    calls: FxHashMap<CallId, OpenCall>,
    /// The sum of the runs' own counts.
    open_items: u32,
    behind: Behind,
    closings: Closings,
    leases: Leases,
    links: Links,
    liveness: Liveness,
    /// Nodes that are connected, but get no new work until then.
    shunned: BTreeMap<NodeId, Time>,
    /// Set once this node is leaving.
    released_by: Option<BTreeSet<NodeId>>,
    timers: BTreeSet<(Time, Timer)>,
    /// The runs with ops that are ready, in the order of their turns.
    rotation: VecDeque<Epoch>,
    /// The call or wait whose end led to what the engine is doing now. It decides nothing.
    cause: Mark,
    actions: VecDeque<Action>,
    jitter: fastrand::Rng,
    now: Time,
}

impl Engine {
    /// `boot` must be higher each time this node starts.
    pub fn new(node: NodeId, boot: u64) -> Self {
        Self {
            next_epoch: Epoch { home: node, boot, serial: 0 },
            next_call: 0,
            plans: FxHashMap::default(),
            runs: FxHashMap::default(),
            own: FxHashMap::default(),
            calls: FxHashMap::default(),
            open_items: 0,
            behind: Behind::default(),
            closings: Closings::default(),
            leases: Leases::default(),
            links: Links::new(boot),
            liveness: Liveness::default(),
            shunned: BTreeMap::new(),
            released_by: None,
            timers: BTreeSet::new(),
            rotation: VecDeque::new(),
            cause: Mark::default(),
            actions: VecDeque::new(),
            jitter: fastrand::Rng::with_seed(boot ^ u64::from(node.0)),
            now: Time::ZERO,
        }
    }

    pub fn add_plan(&mut self, id: PlanId, workflow: Arc<Workflow>, plan: &Plan) {
        self.plans.insert(id, Placed::new(workflow, plan));
    }

    /// For when no home should have a run on it any more.
    pub fn forget_plan(&mut self, id: PlanId) {
        self.plans.remove(&id);
        for epoch in self.runs_where(|run| run.context.plan == id) {
            self.get_stuck(epoch, self.node());
        }
    }

    /// At the run's home, which has added the plan, and has no live epoch of this run.
    pub fn start_run(&mut self, plan: PlanId, start: Start, now: Time) {
        (self.now, self.cause) = (now, Mark::default());
        let Start { run, input, avoid, unwind, .. } = start;
        let epoch = self.next_epoch;
        self.next_epoch.serial += 1;
        let is_out = |node: &NodeId| {
            let is_shunned = self.shunned.get(node).is_some_and(|until| now < *until);
            *node != epoch.home && (!self.links.is_up(*node) || is_shunned || avoid.contains(node))
        };
        let placed = self.plans.get_mut(&plan).expect("the caller has added it");
        let without = placed.nodes.iter().copied().filter(is_out).collect();
        let context = RunContext {
            run,
            epoch,
            plan,
            turn: placed.next_turn(),
            without,
            round: start.round,
            id_round: start.id_round,
            durability: start.durability,
            max_value_bytes: start.max_value_bytes,
            replays: start.replays,
            scheduled_at: start.scheduled_at,
            span: start.span,
        };
        let routes = placed.routes(&context, epoch.home);
        self.runs.insert(epoch, Run::new(context, routes.clone()));
        self.own.insert(run, epoch);
        unwind.into_iter().for_each(|failure| self.unwind(run, failure));
        let op = routes.graph().body(BodyId::ROOT).start();
        self.end_op(&routes, Place { epoch, op, scope: Scope::new() }, Ok(input));
    }

    pub fn handle(&mut self, event: Event, now: Time) {
        (self.now, self.cause) = (now, Mark::default());
        match event {
            Event::CallStarted(id) => self.call_started(id),
            Event::CallRequeued(id) => self.call_requeued(id),
            Event::CallEnded(id, outcome) => self.call_ended(id, outcome),
            Event::Message(from, Message { sequence, kind, value }) => {
                if self.links.is_first_copy(from, sequence) {
                    self.receive(from, kind, value);
                }
            }
            Event::NodeLost(node) => self.node_lost(node),
            Event::NodeBack(node) => self.node_back(node),
            Event::Stop(run) => {
                if let Some(&epoch) = self.own.get(&run) {
                    self.abort(epoch, Notice::Stopped);
                }
            }
            Event::Collect(run) => self.collect(run),
            Event::Unwind(run, failure) => self.unwind(run, failure),
            Event::Awaited(request, outcome) => self.wait_ended(request, outcome),
            Event::AwaitedBefore(request, value) => self.wait_ended(request, Ok(value)),
            Event::Recorded(request, refusal) => {
                self.answer(request, MessageKind::Recorded { request, refusal }, None)
            }
            Event::Recalled(request, recall) => {
                let (value, former_id) = match recall {
                    Recall::Found(value) => (Some(value), None),
                    Recall::Missing(former_id) => (None, former_id),
                };
                let kind = MessageKind::Recalled { request, found: value.is_some(), former_id };
                self.answer(request, kind, value)
            }
            Event::Evaluated(evaluated) => self.take_evaluation(*evaluated),
            Event::Timer => self.fire_timers(),
        }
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
        let others = self.own.len() + self.open_items as usize + self.liveness.tombstones();
        let timers = self.timers.len() - self.leases.count();
        frames + self.calls.len() + self.behind.count() + self.closings.count() + timers + others
    }

    fn node(&self) -> NodeId {
        self.next_epoch.home
    }

    /// MessageKind for this node itself is taken at once, and that for a lost node is dropped.
    fn send(&mut self, to: NodeId, kind: MessageKind, value: Value) {
        if to == self.node() {
            self.receive(to, kind, value);
        } else if let Some(sequence) = self.links.sequence(to) {
            self.actions.push_back(Action::Send(to, Message { sequence, kind, value }));
        }
    }

    fn tell(&mut self, to: NodeId, kind: MessageKind) {
        self.send(to, kind, Value::Null);
    }

    fn receive(&mut self, from: NodeId, kind: MessageKind, value: Value) {
        match kind {
            MessageKind::Ended { context, op, scope, halt, cause } => {
                self.cause = cause;
                let epoch = context.epoch;
                let end = match halt {
                    None => Ok(value),
                    Some(Halt::Failed(failure)) => Err(Halt::Failed(with_data(failure, value))),
                    Some(stopped) => Err(stopped),
                };
                if let Some(routes) = self.join_run(context) {
                    self.observe_end(&routes, Place { epoch, op, scope }, end);
                }
            }
            MessageKind::Raised { epoch, finish, scope, failure } => {
                self.hear_of_failure(Place { epoch, op: finish, scope }, with_data(failure, value))
            }
            MessageKind::Alarm { context, finish, scope, reason } => {
                let epoch = context.epoch;
                if let Some(routes) = self.join_run(context) {
                    self.hear_alarm(&routes, Place { epoch, op: finish, scope }, reason);
                }
            }
            MessageKind::Failed { epoch, mut failure } => {
                failure.data = value;
                self.fail_epoch(epoch, failure);
            }
            MessageKind::Stuck { epoch, node } => self.get_stuck(epoch, node),
            MessageKind::Cut { other, upto } => self.hear_of_cut([from, other], upto),
            MessageKind::Abort { epoch, is_awaited } => self.hear_abort(epoch, is_awaited),
            MessageKind::Aborted { epoch, records } => self.hear_aborted(from, epoch, records),
            MessageKind::Collect { epoch } => self.hear_collect(epoch),
            MessageKind::Finished { epoch, op, scope, kept, .. } => {
                self.hear_finished(from, Place { epoch, op, scope }, kept, value)
            }
            MessageKind::Succeeded { epochs } => {
                epochs.into_iter().for_each(|epoch| self.behind.forget(epoch))
            }
            MessageKind::Renew { asked_at } => self.grant_lease(from, asked_at),
            MessageKind::Renewed { asked_at, first } => self.extend_lease(asked_at, first),
            MessageKind::Live { beat, next, serials } => self.hear_beat(beat, next, serials),
            MessageKind::Record { request, op, scope } => {
                self.ask_home(request, op, &scope, |step| Notice::Record { request, step, value })
            }
            MessageKind::Recall { request, op, scope } => {
                self.ask_home(request, op, &scope, |step| Notice::Recall { request, step })
            }
            MessageKind::Recorded { request, refusal } => {
                self.hear_home(request, refusal.map_or(Ok(Recall::Missing(None)), Err))
            }
            MessageKind::Recalled { request, found, former_id } => {
                let recall = if found { Recall::Found(value) } else { Recall::Missing(former_id) };
                self.hear_home(request, Ok(recall))
            }
            MessageKind::Leaving => self.let_go(from),
            MessageKind::Released => {
                self.released_by.iter_mut().for_each(|nodes| _ = nodes.insert(from))
            }
        }
    }

    /// The epoch's routes, with state made for it if this is the first that is heard of it.
    /// None if it is over.
    fn join_run(&mut self, context: RunContext) -> Option<Arc<Routes>> {
        let (epoch, node) = (context.epoch, self.node());
        if let Some(run) = self.runs.get(&epoch) {
            return Some(run.routes.clone());
        }
        if epoch.home == node || !self.liveness.admits(epoch, self.links.is_up(epoch.home)) {
            return None;
        }
        let Some(placed) = self.plans.get_mut(&context.plan) else {
            self.get_stuck(epoch, node);
            return None;
        };
        let routes = placed.routes(&context, node);
        self.runs.insert(epoch, Run::new(context, routes.clone()));
        Some(routes)
    }

    fn fire_timers(&mut self) {
        while let Some(&(deadline, timer)) = self.timers.first()
            && deadline <= self.now
        {
            self.timers.pop_first();
            match timer {
                Timer::Call(id) => self.call_timer(id),
                Timer::Beat => self.send_beat(),
                Timer::Leave => self.ask_to_leave(),
                Timer::Renew(home) => self.renew_lease(home),
                Timer::Close(epoch) => self.close_if_done(epoch),
                Timer::Successes => self.send_successes(),
            }
        }
    }
}

/// Why a home cannot keep this value. An agent that ran out of memory over it would do so again at
/// each recovery.
pub fn too_large(what: &str, value: &Value, limit: u64) -> Option<Box<Failure>> {
    let bytes = Some(value.weight().total_bytes()).filter(|bytes| *bytes > limit)?;
    let (has, most) = (bytes >> 20, limit >> 20);
    let message =
        format!("{what} has {has} MiB, and its home can keep at most {most} MiB of one value");
    Some(Failure::new(FailureKind::OutOfMemory, message))
}

/// A failure's data travels as its message's value.
fn with_data(failure: Arc<Failure>, data: Value) -> Arc<Failure> {
    Arc::new(Failure { data, ..Arc::unwrap_or_clone(failure) })
}
