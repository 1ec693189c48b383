use std::time::Duration;

use super::*;
use crate::key::Key;
use crate::record::Ended;

const AGE: Micros = 1_000_000_000;

fn history(bytes: u64) -> History {
    History::new(NodeId(0), Retention { age: Duration::from_micros(AGE), bytes })
}

fn id(serial: u64) -> RunId {
    RunId { home: NodeId(0), boot: 0, serial, nonce: 0 }
}

fn head(workflow: &str, version: &str, durability: &str) -> Head {
    let head = serde_json::json!({
        "workflow": workflow, "version": version, "durability": durability,
        "has_finally": false, "created_at": 0, "driven_at": 0, "round": 0,
    });
    serde_json::from_value(head).unwrap()
}

fn with_key(key: &str, head: Head) -> Head {
    Head { key: Some(Arc::new(Key::without_input(key.into()))), ..head }
}

/// Adds a run that ended at the microsecond of its serial.
fn end(history: &mut History, serial: u64, head: Head, status: Status) {
    let head = Head { ended: Some(Ended { status, at: serial }), ..head };
    history.add_ended(Run { id: id(serial), head, state: State::OnDisk }, 1);
}

#[test]
fn a_version_is_needed_until_its_last_run_has_succeeded_or_is_forgotten() {
    let mut history = history(u64::MAX);
    let needed =
        |history: &History| Vec::from_iter(history.by_version().durable_versions()).join(" ");
    history.begin(id(1), head("app", "a", "run"), None);
    history.begin(id(2), head("app", "b", "step"), None);
    history.begin(id(3), head("app", "c", "none"), None);
    assert_eq!(needed(&history), "a b");
    assert!(history.by_version().has_volatile());

    end(&mut history, 1, head("app", "a", "run"), Status::Succeeded);
    end(&mut history, 2, head("app", "b", "step"), Status::Failed);
    end(&mut history, 3, head("app", "c", "none"), Status::Failed);
    assert_eq!(needed(&history), "b");
    assert!(!history.by_version().has_volatile());

    // A redrive moves it to another version.
    history.begin(id(2), head("app", "d", "step"), None);
    assert_eq!(needed(&history), "d");
    end(&mut history, 2, with_key("k", head("app", "d", "step")), Status::Cancelled);
    history.evict(history.evictable(None)[1]);
    assert!(history.with_key(&"app".into(), &"k".into()).is_some());
    assert!(history.by_version().versions().is_empty());
}

#[test]
fn kept_runs_are_counted_by_version_with_the_newest_as_examples() {
    let mut history = history(u64::MAX);
    (1..=5).for_each(|serial| end(&mut history, serial, head("app", "a", "run"), Status::Failed));
    history.begin(id(6), head("app", "a", "none"), None);
    history.begin(id(7), head("app", "b", "run"), None);
    let all = history.by_version().count(|_| true);
    assert_eq!(all.redrivable.to_string(), "runs 0-0-5, 0-0-4, 0-0-3 and 2 more");
    assert_eq!(all.unfinished.to_string(), "runs 0-0-6, 0-0-7");
    let of_b = history.by_version().count(|version| version == "b");
    assert_eq!(of_b.unfinished.to_string(), "run 0-0-7");
    assert!(of_b.redrivable.is_empty());
}

#[test]
fn the_last_firing_is_found_among_the_keys_of_its_own_schedule() {
    let mut history = history(u64::MAX);
    let runs = [
        ("app", "s:1", Some(1)),
        ("app", "s:2", Some(2)),
        ("app", "s:x", None),
        ("app", "t:3", Some(3)),
        ("other", "s:4", Some(4)),
    ];
    for ((workflow, key, scheduled_at), serial) in runs.into_iter().zip(1..) {
        let head = Head { scheduled_at, ..with_key(key, head(workflow, "a", "run")) };
        end(&mut history, serial, head, Status::Succeeded);
    }
    history.evictable(None).into_iter().take(2).for_each(|rank| history.evict(rank));
    assert_eq!(history.last_scheduled("app", "s:"), Some(2));
    assert_eq!(history.last_scheduled("app", "r:"), None);
}

#[test]
fn pages_give_each_key_of_a_workflow_once() {
    let (mut history, count) = (history(u64::MAX), 2 * PAGE as u64 + 1);
    for serial in 0..3 * count {
        let head = head(["a", "b", "c"][serial as usize % 3], "v", "run");
        end(&mut history, serial, with_key(&format!("{serial:05}"), head), Status::Succeeded);
    }
    let (workflow, mut found, mut next, mut pages) = ("b".into(), Vec::new(), Some(Unbounded), 0);
    while let Some(from) = next {
        next = read_page(history.with_keys(&workflow, from), |_| true, &mut found, usize::MAX);
        pages += 1;
    }
    assert!(found.iter().map(|run| run.id.serial).eq((1..3 * count).step_by(3)));
    assert_eq!(pages, 3);
}

#[test]
fn runs_are_forgotten_a_page_at_a_time() {
    let count = 4 * PAGE as u64;
    let mut history = history((count - PAGE as u64 - 1) * DISK_FLOOR_BYTES);
    (0..count)
        .for_each(|serial| end(&mut history, serial, head("app", "a", "run"), Status::Succeeded));
    assert_eq!([(); 2].map(|()| history.make_room(AGE)), [true, false]);
    assert_eq!(history.forgotten.len(), PAGE + 1);
    assert_eq!([(); 3].map(|()| history.expire(2 * AGE)), [true, true, false]);
    assert_eq!([(); 5].map(|()| history.take_forgotten().len()), [PAGE, PAGE, PAGE, PAGE, 0]);
    assert_eq!(history.newest_first(Unbounded).count(), 0);
}

#[test]
fn a_full_disk_drops_the_oldest_successes_first_and_spares_a_redriven_run() {
    let (mut history, count) = (history(u64::MAX), 3 * PAGE as u64);
    for serial in 0..count {
        let status = if serial % 2 == 0 { Status::Failed } else { Status::Succeeded };
        end(&mut history, serial, head(["a", "b", "c"][serial as usize % 3], "v", "run"), status);
    }
    let mut ranks = Vec::new();
    while let page = history.evictable(ranks.last().copied())
        && !page.is_empty()
    {
        ranks.extend(page);
    }
    let expected = (1..count).step_by(2).chain((0..count).step_by(2));
    assert!(ranks.iter().map(|rank| rank.id.serial).eq(expected));

    history.begin(id(0), head("a", "v", "run"), None);
    ranks.into_iter().for_each(|rank| history.evict(rank));
    assert_eq!(Vec::from_iter(history.newest_first(Unbounded).map(|(id, _)| *id)), [id(0)]);
}

#[test]
fn kept_code_counts_until_its_last_run_has_gone() {
    const MIB: u64 = 1 << 20;
    let mut history = history(10 * MIB);
    let versions = ["a", "b", "c", "d", "e", "f"];
    for serial in 0..18 {
        end(
            &mut history,
            serial,
            head("app", versions[serial as usize / 3], "run"),
            Status::Failed,
        );
    }
    let mut kept_with = |sizes: &[(&str, u64)]| {
        history.count_code(sizes.iter().map(|(id, mib)| (Arc::from(*id), mib * MIB)).collect());
        while history.make_room(AGE / 2) {}
        Vec::from_iter(history.by_version().durable_versions()).join("")
    };
    assert_eq!(kept_with(&[("a", 2), ("b", 2)]), "abcdef");
    assert_eq!(kept_with(&[("c", 2), ("d", 2), ("e", 2), ("f", 2)]), "abcdef");
    assert_eq!(kept_with(&versions.map(|id| (id, 2))), "cdef");
    assert_eq!(kept_with(&versions.map(|id| (id, 50))), "f", "the last failure stays");
}
