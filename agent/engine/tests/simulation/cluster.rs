use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Action, CallId, Engine, Event, Notice, Outcome, Start, Time, Wait};
use levada_model::CallKey;
use levada_proto::{Durability, Failure, FailureKind, Group, NodeId, OpId, Plan, PlanId, RunId};
use levada_sim::{call_key, json, value};
use levada_workflow::{Graph, Workflow};

const PLAN: PlanId = PlanId(1);

/// A call as its function sees it.
pub struct Seen {
    pub run: RunId,
    pub node: usize,
    pub op: OpId,
    pub step: String,
    pub scope: Vec<u32>,
    pub function: String,
    pub attempt: u32,
    pub arguments: serde_json::Value,
    pub started: Time,
    /// When it ended or was cancelled.
    pub ended: Time,
    /// When it answered, even if it was cancelled.
    pub stopped: Time,
    pub cancelled: bool,
}

/// How long a call takes, and what it gives.
pub type Behaviour = (Duration, Outcome);

pub struct Cluster {
    pub workflow: Arc<Workflow>,
    engines: Vec<Engine>,
    rng: fastrand::Rng,
    now: Time,
    pending: BTreeMap<(Time, u64), (usize, Event)>,
    running: HashMap<(usize, CallId), usize>,
    runs: u64,
    pub calls: Vec<Seen>,
    /// Each with the time that it took.
    pub children: Vec<(RunId, CallKey, Range<Time>)>,
    pub messages: usize,
    pub evaluations: usize,
    pub outcomes: HashMap<RunId, Outcome>,
    pub most_entries: usize,
}

impl Cluster {
    /// With a random plan.
    pub fn new(yaml: &str, nodes: u16, seed: u64) -> Self {
        Self::planned(yaml, nodes, seed, |graph| levada_sim::random_groups(graph, nodes, seed))
    }

    pub fn placed(yaml: &str, nodes: u16, seed: u64, place: impl Fn(&str) -> u16) -> Self {
        Self::planned(yaml, nodes, seed, |graph| {
            let steps = graph.calls().map(|(op, _)| op.label.clone());
            steps
                .map(|step| Group {
                    nodes: vec![NodeId(place(&step))],
                    steps: vec![step],
                    spread: None,
                })
                .collect()
        })
    }

    pub fn planned(
        yaml: &str,
        nodes: u16,
        seed: u64,
        groups: impl FnOnce(&Graph) -> Vec<Group>,
    ) -> Self {
        let workflow = Workflow::parse(yaml, "levada.yaml".as_ref());
        let workflow = Arc::new(workflow.unwrap_or_else(|error| panic!("seed {seed}: {error}")));
        let plan = Plan { groups: groups(&workflow.graph), ..Plan::default() };
        let mut engines: Vec<_> = (0..nodes).map(|node| Engine::new(NodeId(node), 1)).collect();
        for (engine, node) in engines.iter_mut().zip(0..) {
            engine.add_plan(PLAN, workflow.clone(), &plan);
            let peers = (0..nodes).filter(|peer| *peer != node);
            peers.for_each(|peer| engine.handle(Event::NodeBack(NodeId(peer)), Time::ZERO));
        }
        Self {
            workflow,
            engines,
            rng: fastrand::Rng::with_seed(seed),
            now: Time::ZERO,
            pending: BTreeMap::new(),
            running: HashMap::new(),
            runs: 0,
            calls: Vec::new(),
            children: Vec::new(),
            messages: 0,
            evaluations: 0,
            outcomes: HashMap::new(),
            most_entries: 0,
        }
    }

    pub fn start(&mut self, home: usize, input: &serde_json::Value) -> RunId {
        self.runs += 1;
        let run = RunId { home: NodeId(home as u16), boot: 1, serial: self.runs, nonce: 0 };
        let start = Start {
            run,
            input: value(input),
            avoid: Vec::new(),
            redrives: 0,
            id_redrives: 0,
            durability: Durability::None,
            term: None,
            max_value_bytes: u64::MAX,
            replays: false,
            scheduled_at: None,
            span: None,
            unwind: None,
        };
        self.engines[home].start_run(PLAN, start, self.now);
        run
    }

    pub fn schedule(&mut self, delay: Duration, node: usize, event: Event) {
        self.pending.insert((self.now + delay, self.rng.u64(..)), (node, event));
    }

    /// Runs until nothing is left to happen, and checks that nothing is remembered then.
    pub fn settle(&mut self, mut function: impl FnMut(&Seen) -> Behaviour) {
        loop {
            for node in 0..self.engines.len() {
                self.drive(node, &mut function);
            }
            let deadlines = self.engines.iter().map(Engine::next_deadline).zip(0..);
            let timer = deadlines.filter_map(|(deadline, node)| Some((deadline?, node))).min();
            let next_event = self.pending.first_key_value().map(|((at, _), _)| *at);
            let (at, node, event) = match timer {
                Some((at, node)) if next_event.is_none_or(|next| at < next) => {
                    (at, node, Event::Timer)
                }
                _ => match self.pending.pop_first() {
                    Some(((at, _), (node, event))) => (at, node, event),
                    None => break,
                },
            };
            self.now = at;
            self.engines[node].handle(event, at);
        }
        let left: Vec<usize> = self.engines.iter().map(Engine::live_entries).collect();
        assert!(left.iter().all(|entries| *entries == 0), "state is left on nodes: {left:?}");
    }

    /// Starts one run on node 0, and settles.
    pub fn run(
        &mut self,
        input: serde_json::Value,
        function: impl FnMut(&Seen) -> Behaviour,
    ) -> Outcome {
        let run = self.start(0, &input);
        self.settle(function);
        self.outcomes.remove(&run).expect("the run never ended")
    }

    /// As the model's homes would.
    fn wait_out(&mut self, wait: Wait) -> Behaviour {
        let soon = 1 << self.rng.u32(..10);
        match wait {
            Wait::Sleep(length) => (length, Ok(Default::default())),
            Wait::Signal { timeout: None, .. } => after_ms(soon, levada_model::PAYLOAD.into()),
            Wait::Signal { timeout: Some(timeout), .. } => {
                (timeout, Err(Failure::new(FailureKind::Timeout, "it never came")))
            }
            Wait::Child { input, .. } => {
                let input = json(&input);
                after_ms(
                    soon,
                    levada_model::call("digest", input["salt"].as_u64().unwrap(), &input["data"]),
                )
            }
        }
    }

    fn drive(&mut self, node: usize, function: &mut impl FnMut(&Seen) -> Behaviour) {
        while self.engines[node].advance() {}
        if self.rng.u32(..200) == 0 {
            self.most_entries = self.most_entries.max(self.engines[node].live_entries());
        }
        while let Some(action) = self.engines[node].poll_action() {
            match action {
                Action::Call(call) => {
                    let mut seen = Seen {
                        run: call.run,
                        node,
                        op: call.place.op,
                        step: self.workflow.graph.op(call.place.op).label.clone(),
                        scope: call.place.scope.to_vec(),
                        function: self.workflow.functions[call.function].name.clone(),
                        attempt: call.attempt,
                        arguments: json(&call.arguments),
                        started: self.now,
                        ended: self.now,
                        stopped: self.now,
                        cancelled: false,
                    };
                    let (takes, outcome) = function(&seen);
                    (seen.ended, seen.stopped) = (self.now + takes, self.now + takes);
                    self.running.insert((node, call.id), self.calls.len());
                    self.calls.push(seen);
                    self.engines[node].handle(Event::CallStarted(call.id), self.now);
                    // Even a cancelled call answers in the end.
                    self.schedule(takes, node, Event::CallEnded(call.id, outcome));
                }
                Action::CancelCall(id) => {
                    let seen = &mut self.calls[self.running[&(node, id)]];
                    (seen.ended, seen.cancelled) = (self.now, true);
                }
                Action::Send(to, message) => {
                    assert_ne!(usize::from(to.0), node, "a node sent itself a message");
                    self.messages += usize::from(!message.kind.is_upkeep());
                    // From a microsecond to seconds, so that messages overtake whole runs.
                    let delay = Duration::from_micros(1 << self.rng.u32(..23));
                    self.schedule(delay, to.0.into(), Event::Message(NodeId(node as u16), message));
                }
                Action::Passed { .. } | Action::LeaseExtended | Action::Balance(..) => {}
                Action::Evaluate(evaluation) => {
                    self.evaluations += 1;
                    if let Some(evaluated) = evaluation.run() {
                        self.schedule(Duration::from_secs(1), node, Event::Evaluated(evaluated));
                    }
                }
                Action::Notice(run, Notice::Ended(outcome)) => {
                    assert!(self.outcomes.insert(run, outcome).is_none(), "a run ended twice");
                }
                Action::Notice(run, Notice::Await { request, wait, place, .. }) => {
                    let is_child = matches!(wait, Wait::Child { .. });
                    let (takes, outcome) = self.wait_out(wait);
                    let key = call_key(&self.workflow.graph, place.op, &place.scope);
                    self.children.extend(is_child.then(|| (run, key, self.now..self.now + takes)));
                    self.schedule(takes, node, Event::Awaited(request, outcome));
                }
                Action::Notice(_, Notice::Withdraw(request)) => {
                    let withdrawn = Err(Failure::new(FailureKind::Cancelled, "withdrawn"));
                    self.schedule(Duration::ZERO, node, Event::Awaited(request, withdrawn));
                }
                Action::Notice(_, other) => panic!("nothing fails here, yet it says {other:?}"),
            }
        }
    }
}

pub fn after_ms(milliseconds: u64, json: serde_json::Value) -> Behaviour {
    (Duration::from_millis(milliseconds), Ok(value(&json)))
}
