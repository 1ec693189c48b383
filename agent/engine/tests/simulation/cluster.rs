use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use levada_engine::{Action, CallId, Engine, Event, Outcome, Time};
use levada_proto::{Group, NodeId, OpId, Plan, PlanId, RunId, Value};
use levada_workflow::{Graph, OpKind, Workflow};

const PLAN: PlanId = PlanId(1);

/// A call as its function sees it.
pub struct Seen {
    pub run: RunId,
    pub node: usize,
    pub step: String,
    pub scope: Vec<u32>,
    pub function: String,
    pub attempt: u32,
    pub arguments: serde_json::Value,
    pub started: Time,
    /// When it ended or was cancelled.
    pub ended: Time,
    pub cancelled: bool,
}

/// How long a call takes, and what it gives.
pub type Behaviour = (Duration, Outcome);

pub struct Cluster {
    workflow: Arc<Workflow>,
    pub engines: Vec<Engine>,
    rng: fastrand::Rng,
    pub now: Time,
    pending: BTreeMap<(Time, u64), (usize, Event)>,
    running: HashMap<(usize, CallId), usize>,
    pub calls: Vec<Seen>,
    pub messages: usize,
    pub parses: usize,
    pub outcomes: HashMap<RunId, Outcome>,
    pub most_entries: usize,
}

impl Cluster {
    /// With a random plan: some calls have several nodes, and some `foreach` blocks are spread.
    pub fn new(yaml: &str, nodes: u16, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(!seed);
        Self::planned(yaml, nodes, seed, |graph| {
            let spread_blocks: Vec<bool> = graph.ops().map(|_| rng.u32(..3) == 0).collect();
            let mut groups: BTreeMap<OpId, Group> = BTreeMap::new();
            for (call, op) in graph.ops().filter(|(_, op)| matches!(op.kind, OpKind::Call(_))) {
                let blocks =
                    (0..).map_while(|depth| Some((graph.foreach_at(call, depth as usize)?, depth)));
                let spread = blocks.into_iter().find(|(block, _)| spread_blocks[block.index()]);
                let count =
                    if spread.is_some() || rng.bool() { rng.usize(1..=nodes.into()) } else { 1 };
                let nodes = rng.choose_multiple((0..nodes).map(NodeId), count);
                let group =
                    Group { steps: Vec::new(), nodes, spread: spread.map(|spread| spread.1) };
                let group = groups.entry(spread.map_or(call, |spread| spread.0)).or_insert(group);
                group.steps.push(op.label.clone());
            }
            groups.into_values().collect()
        })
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
        engines.iter_mut().for_each(|engine| engine.add_plan(PLAN, workflow.clone(), &plan));
        Self {
            workflow,
            engines,
            rng: fastrand::Rng::with_seed(seed),
            now: Time::ZERO,
            pending: BTreeMap::new(),
            running: HashMap::new(),
            calls: Vec::new(),
            messages: 0,
            parses: 0,
            outcomes: HashMap::new(),
            most_entries: 0,
        }
    }

    pub fn start(&mut self, home: usize, input: &serde_json::Value) -> RunId {
        self.engines[home].start_run(PLAN, value(input), self.now).unwrap()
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

    fn drive(&mut self, node: usize, function: &mut impl FnMut(&Seen) -> Behaviour) {
        while self.engines[node].advance() {}
        if self.rng.u32(..200) == 0 {
            self.most_entries = self.most_entries.max(self.engines[node].live_entries());
        }
        while let Some(action) = self.engines[node].poll_action() {
            match action {
                Action::Call(call) => {
                    let mut seen = Seen {
                        run: call.place.run,
                        node,
                        step: self.workflow.graph.op(call.place.op).label.clone(),
                        scope: call.place.scope.to_vec(),
                        function: self.workflow.functions[call.function].name.clone(),
                        attempt: call.attempt,
                        arguments: json(&call.arguments),
                        started: self.now,
                        ended: self.now,
                        cancelled: false,
                    };
                    let (takes, outcome) = function(&seen);
                    seen.ended += takes;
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
                    self.messages += 1;
                    // From a microsecond to seconds, so that messages overtake whole runs.
                    let delay = Duration::from_micros(1 << self.rng.u32(..23));
                    self.schedule(delay, to.0.into(), Event::Message(message));
                }
                Action::Passed { .. } => {}
                Action::Prepare(slow) => {
                    self.parses += 1;
                    slow.prepare();
                    self.schedule(Duration::from_secs(1), node, Event::Prepared);
                }
                Action::RunEnded(run, outcome) => {
                    assert!(self.outcomes.insert(run, outcome).is_none(), "a run ended twice");
                }
            }
        }
    }
}

/// Unparsed, as values come from instances.
pub fn value(json: &serde_json::Value) -> Value {
    Value::from_parts(Value::from_json(json.to_string().as_bytes()).unwrap().to_parts()).unwrap()
}

pub fn json(value: &Value) -> serde_json::Value {
    serde_json::from_str(&value.to_json().unwrap().text).unwrap()
}

pub fn after_ms(milliseconds: u64, json: serde_json::Value) -> Behaviour {
    (Duration::from_millis(milliseconds), Ok(value(&json)))
}
