//! Holds a real PostgreSQL to the model that the simulation uses, and its slots to the journal's.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use levada_database::{Client, Purpose, address_of, migrate};
use levada_home::database::{
    Claim, Commit, Condition, Content, Database, Fence, Found, Lookup, Loss, Renewal, SlotChange,
};
use levada_home::{Filter, Head, Queue, Status, WhenFull};
use levada_journal::{Change, Journal, Options, Slot};
use levada_postgres::Postgres;
use levada_proto::{Blob, NodeId, Pattern, RunId, TermId};
use levada_sim::disk::Disk;
use levada_sim::tables::Tables;
use serde_json::json;
use tokio::time::Instant;

const RUNS: u64 = 12;
const STEPS: usize = 150;
const DAY: Duration = Duration::from_secs(24 * 3600);

fn with_postgres(test: impl AsyncFnOnce(&Postgres)) {
    let Some(server) = levada_rig::Postgres::start() else { return };
    server.set("fsync", "off");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::new(&address_of(&server.url()).unwrap()).unwrap();
        migrate(&client).await.unwrap();
        migrate(&client).await.unwrap();
        test(&Postgres { client, history_age: DAY }).await
    });
}

fn id(serial: u64) -> RunId {
    RunId { home: NodeId(serial as u16 % 2), boot: 1, serial, nonce: u64::MAX - serial }
}

/// A run's workflow, key and parent follow from its serial, and some share a key or a child's name.
/// Returns one of two queues, under one of three rules.
fn queue(number: u64) -> Queue {
    let when_full = [WhenFull::Queue, WhenFull::Replace, WhenFull::Skip][number as usize / 2 % 3];
    Queue { name: format!("q{}", number % 2).into(), limit: 2, when_full }
}

fn head(serial: u64, redrives: u32, status: Option<&str>) -> Head {
    let key = |text: String| json!({"text": text, "digest": "0".repeat(64)});
    let parent = (serial % 3 == 2).then(
        || json!({"run": id(serial / 4), "key": key(format!("c{}", serial % 2)), "depth": 1}),
    );
    let entry = json!({
        "id": 2 * serial + u64::from(redrives), "queue": queue(serial),
        "started_at": serial.is_multiple_of(5).then_some(50),
    });
    let head = json!({
        "entry": (serial < RUNS && serial % 4 != 1).then_some(entry),
        "workflow": format!("w-{}", serial % 2), "version": "v", "durability": "run", "has_finally": false,
        "key": serial.is_multiple_of(3).then(|| key(format!("é'{}", serial % 4 / 2))), "parent": parent,
        "created_at": serial, "driven_at": serial, "round": redrives,
        "ended": status.map(|status| json!({"status": status, "at": 100})),
    });
    serde_json::from_value(head).unwrap()
}

fn slot(rng: &mut Rng) -> Slot {
    let (step, number) =
        (["", "a", "a/1", "é", "b"][rng.usize(..5)], [0, 1, 256, u64::MAX][rng.usize(..4)]);
    [
        Slot::End,
        Slot::Input,
        Slot::Step(step.into()),
        Slot::Signal(number),
        Slot::SignalPayload(number),
    ][rng.usize(..5)]
    .clone()
}

fn change(rng: &mut Rng) -> SlotChange {
    match rng.u32(..10) {
        0..6 => SlotChange::Put(
            slot(rng),
            Content::Inline(Bytes::from(vec![rng.u8(..); rng.usize(..3)])),
        ),
        6 | 7 => SlotChange::Move { from: slot(rng), to: slot(rng) },
        8 => SlotChange::Clear(slot(rng)),
        _ => SlotChange::ClearFrom(slot(rng)),
    }
}

fn commit(rng: &mut Rng) -> Commit {
    let (serial, redrives) = (rng.u64(..RUNS), rng.u32(..2));
    let status = [None, None, None, Some("succeeded"), Some("failed")][rng.usize(..5)];
    let (mut head, changes) =
        (Some(head(serial, redrives, status)), (0..rng.usize(..4)).map(|_| change(rng)).collect());
    let condition = match rng.u32(..10) {
        0..3 => Condition::New,
        3..6 => Condition::Held,
        6 | 7 => Condition::Ended(rng.u32(..2)),
        8 if !serial.is_multiple_of(3) && status.is_none() => {
            Condition::Import { is_whole: rng.bool() }
        }
        _ => Condition::Release,
    };
    match condition {
        Condition::Import { .. } => head = Some(self::head(serial, 0, None)),
        Condition::Release => head = None,
        _ => head = head.filter(|_| rng.u32(..3) > 0),
    }
    Commit { run: id(serial), condition, head, changes }
}

/// A batch of just this has a statement of its own.
fn record(rng: &mut Rng) -> Commit {
    let (run, changes) = (id(rng.u64(..RUNS)), vec![change(rng)]);
    Commit { run, condition: Condition::Held, head: None, changes }
}

fn shown(found: impl IntoIterator<Item = Found>) -> Vec<String> {
    found.into_iter().map(|Found { id, head, home }| format!("{id} {home:?} {head:?}")).collect()
}

async fn compare_reads(real: &Postgres, model: &Tables, rng: &mut Rng) {
    let (run, first, limit) = (id(rng.u64(..RUNS)), slot(rng), rng.usize(1..8));
    let slots = real.slots(run, &first, limit).await.unwrap();
    assert_eq!(slots, model.slots(run, &first, limit));
    for slot in slots.iter().chain([&first]) {
        assert_eq!(real.read(run, slot).await.unwrap(), model.read(run, slot));
    }
    let key = format!("é'{}", rng.u32(..2));
    let lookups = [
        Lookup::Id(run),
        Lookup::Key { workflow: "w-0", key: &key },
        Lookup::Child { parent: id(rng.u64(..3)), name: "c1" },
    ];
    for lookup in lookups {
        assert_eq!(shown(real.find(lookup).await.unwrap()), shown(model.find(lookup)));
    }
    let mut sometimes = || rng.u32(..4) == 0;
    let filter = Filter {
        workflow: sometimes().then(|| "w-0".into()),
        within: sometimes().then(|| Pattern::new("*-1").unwrap()),
        status: sometimes().then_some([Status::Running, Status::Queued][limit % 2]),
        key: sometimes().then_some(key),
        parent: sometimes().then(|| id(run.serial % 3)),
        before: sometimes().then_some((run.serial, run)),
    };
    assert_eq!(shown(real.list(&filter, limit).await.unwrap()), shown(model.list(&filter, limit)));
    let queues = Vec::from_iter((0..6).map(queue));
    let expected = Vec::from_iter(queues.iter().map(|queue| model.turns(queue)));
    assert_eq!(real.turns(&queues).await.unwrap(), expected);
}

async fn set_lease(real: &Postgres, model: &mut Tables, term: TermId, has_run_out: bool) {
    let sql =
        "update levada.leases set expires_at = now() + make_interval(days => $2) where term = $1";
    real.client
        .query(Purpose::Commit, sql, &[&term.0, &if has_run_out { -1 } else { 1 }])
        .await
        .unwrap();
    model.set_expiry(
        term,
        if has_run_out { Instant::now() - Duration::from_millis(1) } else { Instant::now() + DAY },
    );
}

async fn play(real: &Postgres, seed: u64, seen: &mut BTreeMap<String, u32>) {
    for table in ["runs", "slots", "leases", "moved_in", "terms where id > 0"] {
        real.client
            .query(Purpose::Commit, format!("delete from levada.{table}").leak(), &[])
            .await
            .unwrap();
    }
    let (rng, model, mut batches) =
        (&mut Rng::with_seed(seed), &mut Tables::default(), BTreeMap::new());
    for step in 0..STEPS {
        let term = TermId(1 + (step / 30) as i64 + rng.i64(0..2));
        let node = NodeId(term.0 as u16 % 2);
        if !batches.contains_key(&term) {
            real.begin_term(term, node).await.unwrap();
            model.begin_term(term, node);
        }
        set_lease(real, model, term, false).await;
        let last = batches.entry(term).or_insert(0);
        // Some batches come after one that the database never had.
        let fence = Fence { term, batch: *last + 1 + u64::from(rng.u32(..20) == 0) };
        let outcome = match rng.u32(..10) {
            0 => {
                set_lease(real, model, TermId(term.0 - rng.i64(0..3)), true).await;
                let other = TermId(term.0 + rng.i64(0..2));
                let renewal = Renewal { takes_over: true, ends_others: rng.u32(..4) > 0 };
                assert_eq!(real.renew(other, renewal).await.unwrap(), model.renew(other, renewal));
                set_lease(real, model, other, false).await;
                continue;
            }
            1 | 2 => {
                let claim = if rng.bool() { Claim::Any(100) } else { Claim::Journal };
                let ids = |runs: Vec<(RunId, Head)>| {
                    BTreeMap::from_iter(runs.into_iter().map(|(id, head)| (id, head.redrives)))
                };
                let expected = model.claim(fence, claim).map(ids);
                for _ in 0..2 {
                    assert_eq!(real.claim(fence, claim).await.unwrap().map(ids), expected);
                }
                assert_eq!(real.has_moved_in(node).await.unwrap(), model.has_moved_in(node));
                expected.map(|runs| if runs.is_empty() { "nothing claimed" } else { "claimed" })
            }
            _ => {
                let commits: Vec<_> = match rng.u32(..4) {
                    0 => vec![record(rng)],
                    _ => (0..rng.usize(1..5)).map(|_| commit(rng)).collect(),
                };
                let expected = model.commit(fence, &commits);
                // The second is what a home sends when the answer to the first was lost.
                for _ in 0..2 {
                    assert_eq!(real.commit(fence, &commits).await.unwrap(), expected);
                }
                expected.map(|refused| if refused.is_empty() { "committed" } else { "refused" })
            }
        };
        *last += u64::from(outcome.is_ok());
        *seen.entry(format!("{outcome:?}")).or_default() += 1;
        compare_reads(real, model, rng).await;
    }
}

#[test]
fn postgres_answers_as_the_model_does_and_applies_each_batch_once() {
    with_postgres(async |real| {
        let mut seen = BTreeMap::new();
        for seed in levada_model::seeds(0..30) {
            println!("SEED={seed}");
            play(real, seed, &mut seen).await;
        }
        assert!(levada_model::has_few_seeds() || seen.len() == 6, "it met only {seen:?}");
    });
}

#[test]
fn postgres_and_the_journal_keep_the_same_slots() {
    with_postgres(async |real| {
        let options = Options { segment_bytes: 1 << 16, salvage: false };
        let (opened, writer) = Journal::open(Disk::new(0), options).await.unwrap();
        tokio::spawn(writer.run());
        let (journal, term, rng) = (opened.journal, TermId(1), &mut Rng::with_seed(1));
        real.begin_term(term, NodeId(0)).await.unwrap();
        for batch in 1..=60 {
            let changes: Vec<_> = (0..8).map(|_| change(rng)).collect();
            let same = changes.iter().cloned().map(|change| match change {
                SlotChange::Put(slot, Content::Inline(bytes)) => {
                    Change::Put(slot, vec![Blob::Heap(bytes)])
                }
                SlotChange::Put(..) => unreachable!("none is large"),
                SlotChange::Move { from, to } => Change::Move { from, to },
                SlotChange::Clear(slot) => Change::Clear(slot),
                SlotChange::ClearFrom(slot) => Change::ClearFrom(slot),
            });
            journal.commit(id(1), same.collect()).await.unwrap();
            let commit = Commit {
                run: id(1),
                condition: Condition::New,
                head: Some(head(1, 0, None)),
                changes,
            };
            assert_eq!(
                real.commit(Fence { term, batch }, &[commit]).await.unwrap(),
                Ok(Vec::new())
            );
            let slots = journal.slots(id(1), Slot::End).await;
            assert_eq!(real.slots(id(1), &Slot::End, 100).await.unwrap(), slots);
            for slot in slots {
                assert_eq!(
                    real.read(id(1), &slot).await.unwrap(),
                    journal.read(id(1), slot).await.unwrap()
                );
            }
        }
    });
}

#[test]
fn a_lost_homes_runs_are_spread_over_the_others_and_it_can_write_no_more() {
    with_postgres(async |real| {
        let terms = [1, 2, 3].map(TermId);
        for term in terms {
            real.begin_term(term, NodeId(term.0 as u16)).await.unwrap();
        }
        let new = |serial| Commit {
            run: id(serial),
            condition: Condition::New,
            head: Some(head(serial, 0, None)),
            changes: Vec::new(),
        };
        let commits: Vec<_> = (RUNS..RUNS + 300).map(|number| new(3 * number + 1)).collect();
        real.commit(Fence { term: terms[0], batch: 1 }, &commits).await.unwrap().unwrap();
        set_lease(real, &mut Tables::default(), terms[0], true).await;
        for term in &terms[1..] {
            set_lease(real, &mut Tables::default(), *term, false).await;
            assert!(
                real.renew(*term, Renewal { takes_over: true, ends_others: true })
                    .await
                    .unwrap()
                    .has_orphans
            );
        }
        assert_eq!(
            real.commit(Fence { term: terms[0], batch: 2 }, &commits).await.unwrap(),
            Err(Loss::Replaced)
        );
        let mut shares = Vec::new();
        for term in &terms[1..] {
            shares.push(
                real.claim(Fence { term: *term, batch: 1 }, Claim::Share(500))
                    .await
                    .unwrap()
                    .unwrap()
                    .len(),
            );
        }
        assert!(shares[0] + shares[1] == 300 && (100..200).contains(&shares[0]), "{shares:?}");
    });
}

#[test]
fn a_value_that_lacks_a_chunk_shows_that_the_database_has_gone_back_in_time() {
    with_postgres(async |real| {
        let term = TermId(1);
        real.begin_term(term, NodeId(1)).await.unwrap();
        real.upload(term, 7, 1, b"second").await.unwrap();
        let changes =
            vec![SlotChange::Put(Slot::Input, Content::Uploaded { value: 7, length: 11 })];
        let commit = [Commit {
            run: id(1),
            condition: Condition::New,
            head: Some(head(1, 0, None)),
            changes,
        }];
        let fence = Fence { term, batch: 1 };
        assert_eq!(real.commit(fence, &commit).await.unwrap(), Err(Loss::Rewound));
        real.upload(term, 7, 0, b"first").await.unwrap();
        assert_eq!(real.commit(fence, &commit).await.unwrap(), Ok(Vec::new()));
    });
}
