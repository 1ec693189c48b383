//! A home with a scripted engine, for orders of events that random seeds seldom reach.

use std::time::Duration;

use bytes::Bytes;
use levada_engine::{Event, Notice, Recall, Start};
use levada_home::queues::{Answer, Question};
use levada_home::{
    Home, Host, Micros, Notices, Options, Request, Retention, Stance, Status, Target,
};
use levada_journal::Journal;
use levada_proto::peer::RequestId;
use levada_proto::{Blob, Durability, Epoch, NodeId, PlanId, ShardId, TermId, Value};
use levada_sim::disk::Disk;
use levada_sim::in_virtual_time;
use levada_workflow::Workflow;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::Instant;

const YAML: &str = "{name: app, functions: {a: {handler: m.a}}, steps: [{call: a}]}";
const NODE: NodeId = NodeId(0);

struct Script {
    epochs: UnboundedSender<Notices>,
    events: UnboundedSender<Event>,
}

impl Host for Script {
    type Files = Disk;
    type Database = levada_sim::database::Connection;
    type Version = Workflow;

    fn workflow(version: &Workflow) -> &Workflow {
        version
    }

    fn clock(&self) -> Micros {
        0
    }

    fn random(&self) -> u64 {
        7
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }

    async fn load(&self, _: &str) -> Result<Workflow, String> {
        unreachable!("no run is loaded")
    }

    async fn active(&self, _: &str) -> Result<Target<Workflow>, String> {
        unreachable!("no run has a child")
    }

    async fn store_bytes(&self, _: &Workflow, bytes: Bytes) -> Blob {
        Blob::Heap(bytes)
    }

    fn start(&self, _: &Workflow, _: Start, notices: Notices) {
        self.epochs.send(notices).unwrap();
    }

    fn tell(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    fn count(&self, _: &Workflow, _: Option<(Status, Duration)>) {}

    fn extend_lease(&self, _: TermId, _: Instant) {}

    fn stance(&self) -> Stance {
        Stance::Serving
    }

    fn coordinator(&self, _: &str) -> Option<(NodeId, u64)> {
        unreachable!("no run queues")
    }

    async fn ask_peer(&self, _: NodeId, _: Question) -> std::io::Result<Answer> {
        unreachable!("no run queues")
    }

    fn awaits_journals(&self) -> bool {
        unreachable!("no run queues")
    }

    fn may_start_queued(&self) -> bool {
        unreachable!("no run queues")
    }
}

fn request(serial: u64) -> RequestId {
    RequestId {
        epoch: Epoch { home: NODE, shard: ShardId::FIRST, boot: 1, serial },
        plan: PlanId(1),
        node: NODE,
        call: 0,
    }
}

/// What the second epoch finds of a step whose record was asked for as the first one broke.
async fn recalled_after_a_break(disk: Disk) -> Option<Value> {
    let options = levada_journal::Options { segment_bytes: 1024, salvage: false };
    let (opened, writer) = Journal::open(disk, options).await.unwrap();
    tokio::spawn(writer.run());
    let ((epochs, mut begun), (events, mut told)) = (unbounded_channel(), unbounded_channel());
    let retention = Retention { age: Duration::from_secs(3600), bytes: u64::MAX };
    let options = Options {
        node: NODE,
        boot: 1,
        max_runs: 1,
        max_value_bytes: u64::MAX,
        max_keys: 0,
        retention,
        former_leases: Duration::ZERO,
        move_patience: Duration::ZERO,
    };
    let home = Home::open(Script { epochs, events }, Some(opened), None, options).unwrap();
    let target = Target {
        workflow: "app".into(),
        version_id: "1".into(),
        version: Workflow::parse(YAML, "levada.yaml".as_ref()).unwrap(),
        durability: Durability::Step,
        timeout: None,
        has_handlers: false,
    };
    home.accept(Request::new(target, Value::Null)).unwrap();

    let first = begun.recv().await.unwrap();
    let record = Notice::Record { request: request(1), step: "a".into(), value: Value::Int(7) };
    first.send(record).unwrap();
    first.send(Notice::Broken(None)).unwrap();
    let second = begun.recv().await.unwrap();
    second.send(Notice::Recall { request: request(2), step: "a".into() }).unwrap();
    loop {
        match told.recv().await.unwrap() {
            Event::Recalled(_, Recall::Found(value)) => return Some(value),
            Event::Recalled(_, Recall::Missing(_)) => return None,
            _ => {}
        }
    }
}

/// Were it to land later, two epochs could replay different executions of the step.
#[test]
fn an_epoch_sees_a_record_that_was_under_way_when_the_last_one_broke() {
    levada_model::check_seeds(levada_model::seeds(0..50), |seed| {
        let recalled = in_virtual_time(recalled_after_a_break(Disk::new(seed)));
        assert_eq!(recalled.and_then(|value| value.as_number()), Some(7));
    });
}
