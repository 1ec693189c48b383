use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use levada_dispatch::{Capacity, Effect as Dispatch, InstanceId, PoolId, Report, Version};
use levada_engine::{Call, Evaluation, Event, Notice, Start, Time};
use levada_proto::cluster::{self, Deployment, Stage};
use levada_proto::{Durability, NodeId, Plan, PlanId, RunId, ShardId, Value};
use levada_workflow::Workflow;

use super::*;

const COSTLY: &str = "size(lists.range(200).map(a, size(lists.range(200).filter(b, b == a))))";

struct Loaded(u32, Arc<Workflow>);

impl Version for Loaded {
    fn number(&self) -> u32 {
        self.0
    }

    fn plan_at_home(&self) -> PlanId {
        PlanId(u64::MAX - u64::from(self.0))
    }

    fn workflow(&self) -> &Arc<Workflow> {
        &self.1
    }

    fn can_pipeline(&self, _: usize) -> bool {
        true
    }
}

#[derive(Default)]
struct Opened(RefCell<Vec<Shard<Loaded>>>);

impl Outlet<Loaded> for Opened {
    fn open(&self, shard: Shard<Loaded>) {
        self.0.borrow_mut().push(shard);
    }

    fn send(&self, _: ShardId, _: Input<Loaded>) {
        unreachable!("the tests give their inputs straight to a shard")
    }
}

/// A shard whose instances start at once, and answer when a test says so.
struct Node {
    shard: Shard<Loaded>,
    woken: Vec<ShardId>,
    now: Time,
    delivered: Vec<(InstanceId, Arc<Call>)>,
    withdrawn: Vec<InstanceId>,
    token_requests: Vec<PoolId>,
    evaluations: Vec<Evaluation>,
    /// Each run's serial, with its output or its last notice.
    ends: Vec<(u64, String)>,
    draining: Vec<PlanId>,
}

fn version(number: u32, rest: &str) -> Arc<Loaded> {
    let workflow = Workflow::parse(&format!("name: w\n{rest}"), "levada.yaml".as_ref());
    Arc::new(Loaded(number, Arc::new(workflow.unwrap())))
}

fn run(serial: u64) -> RunId {
    RunId { home: NodeId(0), boot: 1, serial, nonce: 0 }
}

impl Node {
    fn new() -> Self {
        let [node] = Self::shards(1);
        node
    }

    fn shards<const N: usize>(slots: u32) -> [Self; N] {
        let (capacity, opened) =
            (Capacity { slots, memory_bytes: u64::MAX, cores: 1 }, Opened::default());
        Router::new(NodeId(0), 1, capacity, Arc::default()).open(N, &opened);
        std::array::from_fn(|_| {
            let (woken, now, delivered, withdrawn, token_requests, evaluations, ends, draining) =
                Default::default();
            let shard = opened.0.borrow_mut().remove(0);
            Self {
                shard,
                woken,
                now,
                delivered,
                withdrawn,
                token_requests,
                evaluations,
                ends,
                draining,
            }
        })
    }

    fn adopt(&mut self, plans: &[(&Arc<Loaded>, Stage)]) {
        let deploy = |&(version, stage): &(&Arc<Loaded>, Stage)| {
            let deployment = Deployment {
                id: PlanId(version.0.into()),
                stage,
                workflow: "w".into(),
                version: cluster::Version {
                    id: String::new(),
                    folder: None,
                    images: [].into(),
                    deployed_at: UNIX_EPOCH,
                },
                plan: Plan::default().into(),
                revision: 1,
                reason: String::new(),
                made_at: UNIX_EPOCH,
                warm: None,
            };
            Deployed { deployment: Arc::new(deployment), version: version.clone() }
        };
        self.give(Input::Adopt(Arc::new(plans.iter().map(deploy).collect())));
    }

    /// Starts a run, and leaves the work to the caller.
    fn start(&mut self, version: &Arc<Loaded>, serial: u64) {
        let start = Start {
            run: run(serial),
            input: Value::Null,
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
        self.shard.handle(Input::Start(version.clone(), start), self.now);
    }

    fn give(&mut self, input: Input<Loaded>) {
        self.shard.handle(input, self.now);
        self.settle();
    }

    fn settle(&mut self) {
        assert!(!self.work(Duration::MAX));
    }

    /// Works for that long, by a clock on which each move takes a microsecond.
    fn work(&mut self, budget: Duration) -> bool {
        let (now, mut reports) = (Cell::new(self.now), Vec::new());
        let clock = || now.replace(now.get() + Duration::from_micros(1));
        let is_behind =
            self.shard.work(clock, self.now.saturating_add(budget), |effect| match effect {
                Effect::Dispatch(Dispatch::StartInstance { id, .. }) => {
                    reports.push((id, Report::Started { took: Duration::from_secs(1) }))
                }
                Effect::Dispatch(Dispatch::StopInstance(id)) => reports.push((id, Report::Gone)),
                Effect::Dispatch(Dispatch::Deliver(id, call)) => self.delivered.push((id, call)),
                Effect::Dispatch(Dispatch::Withdraw(id)) => self.withdrawn.push(id),
                Effect::Dispatch(Dispatch::RequestRateToken { pool, .. }) => {
                    self.token_requests.push(pool)
                }
                Effect::Wake(shard) => self.woken.push(shard),
                Effect::Evaluate(evaluation) => self.evaluations.push(*evaluation),
                Effect::Draining(plans) => self.draining = plans,
                Effect::Notice(run, Notice::Ended(Ok(output))) => {
                    self.ends.push((run.serial, output.to_json().unwrap().text))
                }
                Effect::Notice(run, Notice::Ended(Err(failure))) => {
                    self.ends.push((run.serial, failure.message))
                }
                Effect::Notice(run, Notice::Stopped) => {
                    self.ends.push((run.serial, "stopped".into()))
                }
                _ => {}
            });
        self.now = now.get();
        reports.into_iter().for_each(|(id, report)| self.give(Input::Instance(id, report)));
        is_behind
    }

    /// Has the oldest call return 7.
    fn answer(&mut self) {
        let (id, call) = self.delivered.remove(0);
        let (outcome, took) = (Ok(Value::Int(7)), Some(Duration::from_micros(5)));
        self.give(Input::Instance(
            id,
            Report::Answered { call: call.id, outcome, peak_bytes: None, took },
        ));
    }

    fn evaluate(&mut self) {
        let evaluated = self.evaluations.remove(0).run().unwrap();
        self.give(Input::Engine(Event::Evaluated(evaluated)));
    }

    fn assert_empty(&self) {
        let Load { calls, engine_entries, .. } = self.shard.load();
        assert_eq!((calls, engine_entries), (0, 0));
    }
}

/// Wakes each of two shards for as long as the other asks for that. Returns how often it did.
fn pass_mail(first: &mut Node, second: &mut Node) -> usize {
    let mut count = 0;
    while let Some(shard) = first.woken.pop().or_else(|| second.woken.pop()) {
        if shard == ShardId::FIRST { &mut *first } else { &mut *second }.give(Input::Mail);
        count += 1;
    }
    count
}

#[test]
fn a_long_run_gives_up_the_thread_at_its_deadline_and_a_short_one_passes_it() {
    let long = version(
        1,
        "steps: [{foreach: '${ lists.range(1000) }', as: x, steps: [{value: '${ x }'}]}]",
    );
    let mut node = Node::new();
    node.start(&long, 1);
    assert!(node.work(Duration::from_micros(10)));
    assert!(node.now <= Duration::from_micros(12));
    while node.shard.load().engine_entries < 1000 {
        assert!(node.work(Duration::ZERO));
    }
    node.start(&version(2, "steps: [{value: 5}]"), 2);
    assert!(node.work(Duration::from_micros(1500)));
    assert_eq!(node.ends, [(2, "5".into())]);
    node.settle();
    assert_eq!(node.ends.len(), 2);
    node.assert_empty();
}

#[test]
fn costly_expressions_leave_the_thread_one_at_a_time() {
    let steps = format!(
        "steps: [{{foreach: [1, 2, 3], as: x, steps: [{{value: '${{ x + {COSTLY} }}'}}]}}]"
    );
    let mut node = Node::new();
    node.start(&version(1, &steps), 1);
    node.settle();
    for _ in 0..3 {
        assert_eq!((node.evaluations.len(), node.ends.len()), (1, 0));
        node.evaluate();
    }
    assert_eq!(node.ends, [(1, "[201,202,203]".into())]);
    node.assert_empty();
}

#[test]
fn a_huge_fail_message_is_made_on_another_thread_and_cut() {
    let steps = "steps:\n- {id: row, value: '${ lists.range(100) }'}\n- fail: '${ row.map(a, row.map(b, row)) }'";
    let mut node = Node::new();
    node.start(&version(1, steps), 1);
    node.settle();
    node.evaluate();
    assert_eq!(node.ends[0].1.len(), 64 << 10);
}

#[test]
fn the_evaluation_of_a_stopped_run_is_skipped_or_ignored() {
    let (costly, mut node) =
        (version(1, &format!("steps: [{{value: '${{ {COSTLY} }}'}}]")), Node::new());
    node.start(&costly, 1);
    node.start(&costly, 2);
    node.settle();
    let early = node.evaluations.remove(0).run().unwrap();
    [1, 2].into_iter().for_each(|serial| node.give(Input::Engine(Event::Stop(run(serial)))));
    node.give(Input::Engine(Event::Evaluated(early)));
    assert!(node.evaluations.remove(0).run().is_none());
    assert_eq!(node.ends, [(1, "stopped".into()), (2, "stopped".into())]);
    node.assert_empty();
}

#[test]
fn a_cancelled_call_is_withdrawn_from_its_instance_and_the_others_go_on() {
    let (calls, mut node) =
        (version(1, "functions: {f: {handler: m.f}}\nsteps: [{call: f}]"), Node::new());
    node.start(&calls, 1);
    node.settle();
    node.answer();
    (2..=4).for_each(|serial| node.start(&calls, serial));
    node.settle();
    node.give(Input::Engine(Event::Stop(run(3))));
    let (id, given_back) = (node.withdrawn[0], node.delivered.split_off(1));
    node.give(Input::Instance(
        id,
        Report::GivenBack(given_back.iter().map(|it| it.1.id).collect()),
    ));
    assert_eq!(Vec::from_iter(node.delivered.iter().map(|it| it.1.run.serial)), [2, 4]);
    node.answer();
    node.answer();
    assert_eq!(Vec::from_iter(node.ends.iter().map(|end| &*end.1)), ["7", "stopped", "7", "7"]);
    node.assert_empty();
}

#[test]
fn an_answer_that_is_in_when_its_timeout_fires_counts() {
    let mut node = Node::new();
    node.start(&version(1, "functions: {f: {handler: m.f}}\nsteps: [{call: f, timeout: 1s}]"), 1);
    node.settle();
    node.now += Duration::from_secs(2);
    let (id, call) = node.delivered.remove(0);
    let answer = Report::Answered {
        call: call.id,
        outcome: Ok(Value::Int(7)),
        peak_bytes: None,
        took: None,
    };
    node.shard.handle(Input::Instance(id, answer), node.now);
    node.give(Input::Timer);
    assert_eq!(node.ends, [(1, "7".into())]);
}

#[test]
fn a_call_with_a_rate_waits_for_its_token_and_takes_no_instance_long_before() {
    let yaml = "functions: {f: {handler: m.f, rate: 6/m}}\nsteps: [{call: f}]";
    let (limited, mut node) = (version(1, yaml), Node::new());
    (1..=3).for_each(|serial| node.start(&limited, serial));
    node.settle();
    // The token that was requested for the first call goes to the second.
    node.give(Input::Engine(Event::Stop(run(1))));
    assert_eq!((node.token_requests.len(), node.delivered.len()), (1, 0));
    node.give(Input::RateToken(node.token_requests[0]));
    assert_eq!(node.delivered[0].1.run, run(2));
    node.answer();
    for (seconds, requests) in [(8, 1), (1, 2)] {
        node.now += Duration::from_secs(seconds);
        node.give(Input::Timer);
        assert_eq!(node.token_requests.len(), requests);
    }
    node.give(Input::RateToken(node.token_requests[0]));
    node.answer();
    node.assert_empty();
}

#[test]
fn a_retired_plan_drains_with_its_last_run_and_a_stop_ends_every_instance() {
    let [old, new] =
        [1, 2].map(|number| version(number, "functions: {f: {handler: m.f}}\nsteps: [{call: f}]"));
    let mut node = Node::new();
    node.adopt(&[(&old, Stage::Active)]);
    node.start(&old, 1);
    node.adopt(&[(&old, Stage::Retired), (&new, Stage::Active)]);
    assert_eq!(node.draining, [PlanId(1)]);
    node.answer();
    assert_eq!((node.draining.len(), node.shard.load().instances.slots), (0, 1));
    node.give(Input::Stop);
    node.start(&new, 2);
    node.settle();
    assert!(node.shard.has_stopped() && node.delivered.is_empty());
}

const ONE_CALL: &str = "functions: {f: {handler: m.f}}\nsteps: [{call: f}]";

#[test]
fn two_shards_share_the_only_slot_and_their_calls_keep_their_order() {
    let (calls, [mut first, mut second]) = (version(1, ONE_CALL), Node::shards(1));
    for serial in 1..=4 {
        let node = if serial == 3 { &mut first } else { &mut second };
        node.start(&calls, serial);
        node.settle();
    }
    for serial in 1..=4 {
        pass_mail(&mut first, &mut second);
        assert_eq!(first.delivered[0].1.run, run(serial));
        first.answer();
    }
    pass_mail(&mut first, &mut second);
    assert_eq!((first.ends.len(), second.ends.len()), (1, 3));
    assert_eq!(second.shard.load().instances.slots, 1);
    second.assert_empty();
}

#[test]
fn a_shard_with_many_quick_calls_gets_an_instance_and_then_wakes_no_other() {
    let (calls, [mut first, mut second]) = (version(1, ONE_CALL), Node::shards(8));
    let wakes = Vec::from_iter((1..=2100).map(|serial| {
        second.start(&calls, serial);
        second.settle();
        let wakes = pass_mail(&mut first, &mut second);
        if first.delivered.is_empty() { &mut second } else { &mut first }.answer();
        wakes + pass_mail(&mut first, &mut second)
    }));
    assert_eq!((wakes[1000], wakes[2099], second.ends.len()), (2, 0, 2100));
    assert_eq!(first.shard.load().instances.slots, 2);
}

/// Returns two shards. The call of the second's run 1 has gone to an instance of the first.
fn with_a_crossed_call() -> [Node; 2] {
    let [mut first, mut second] = Node::shards(1);
    second.start(&version(1, ONE_CALL), 1);
    second.settle();
    pass_mail(&mut first, &mut second);
    [first, second]
}

#[test]
fn a_call_that_is_cancelled_on_its_way_to_another_shards_instance_may_not_begin() {
    let [first, mut second] = with_a_crossed_call();
    let (_, call) = &first.delivered[0];
    assert!(call.may_begin(first.now));
    second.give(Input::Engine(Event::Stop(run(1))));
    assert!(!call.may_begin(first.now));
}

#[test]
fn a_call_that_has_ended_on_another_shard_is_listed_until_its_own_has_heard() {
    let [mut first, mut second] = with_a_crossed_call();
    first.answer();
    let listed = |node: &Node| node.shard.calls_of(run(1), node.now).len();
    assert_eq!((listed(&first), listed(&second)), (0, 1));
    pass_mail(&mut first, &mut second);
    assert_eq!(listed(&second), 0);
}

#[test]
fn a_version_keeps_its_instances_until_the_last_shard_lets_go() {
    let (old, [mut first, mut second]) = (version(1, ONE_CALL), Node::shards(1));
    first.adopt(&[(&old, Stage::Active)]);
    second.adopt(&[(&old, Stage::Active)]);
    first.adopt(&[]);
    second.start(&old, 1);
    second.adopt(&[]);
    pass_mail(&mut first, &mut second);
    first.answer();
    pass_mail(&mut first, &mut second);
    assert_eq!((second.ends.len(), first.shard.load().instances.slots), (1, 1));
    second.adopt(&[]);
    pass_mail(&mut first, &mut second);
    assert_eq!(first.shard.load().instances.slots, 0);
}

#[test]
fn a_call_is_not_charged_for_a_pause_of_its_instances_thread() {
    let yaml = "functions: {f: {handler: m.f}}\nsteps: [{call: f, timeout: 1s}]";
    let (calls, [mut first, mut second]) = (version(1, yaml), Node::shards(1));
    first.start(&calls, 1);
    first.settle();
    first.answer();
    second.start(&calls, 2);
    second.settle();
    first.now += Duration::from_secs(2);
    second.now = first.now;
    first.give(Input::Mail);
    second.give(Input::Timer);
    first.answer();
    pass_mail(&mut first, &mut second);
    assert_eq!(second.ends, [(2, "7".into())]);
}
