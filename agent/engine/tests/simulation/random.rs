use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use levada_engine::Event;
use levada_model::{CallKey, Case};
use levada_proto::{Failure, FailureKind};
use levada_sim::{call_key, cleanups_around, json, value};
use levada_workflow::Graph;

use crate::cluster::{Cluster, Seen};

const SEEDS: u64 = 2000;

#[test]
fn random_workflows_agree_with_the_interpreter() {
    let seeds = levada_model::seeds(0..SEEDS);
    let met = levada_model::check_seeds(seeds, |seed| {
        let case = levada_model::case(seed);
        if std::panic::catch_unwind(|| check(seed, &case)).is_err() {
            panic!("the workflow was:\n{}", case.yaml);
        }
        case.met
    });
    let met: BTreeSet<_> = met.into_iter().flatten().collect();
    assert!(
        levada_model::has_few_seeds() || met.len() == levada_model::AWKWARD_THINGS,
        "the workflows met only {met:?}"
    );
}

fn check(seed: u64, case: &Case) {
    let nodes = 1 + seed % 5;
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut cluster = Cluster::new(&case.yaml, nodes as u16, seed);
    let runs = [(); 3].map(|()| cluster.start(rng.usize(..nodes as usize), &case.input));
    let cancel = Event::Unwind(runs[2], Failure::new(FailureKind::Cancelled, "enough"));
    cluster.schedule(Duration::from_micros(1 << rng.u32(10..26)), runs[2].home.0.into(), cancel);
    cluster.settle(|call| {
        let (salt, data) = (call.arguments["salt"].as_u64().unwrap(), &call.arguments["data"]);
        let result = levada_model::call(&call.function, salt, data);
        (Duration::from_micros(1 << rng.u32(..20)), Ok(value(&result)))
    });
    let graph = &cluster.workflow.graph;
    for run in runs {
        let calls: Vec<&Seen> = cluster.calls.iter().filter(|call| call.run == run).collect();
        check_cleanups(graph, &calls);
        match (&cluster.outcomes[&run], &case.output) {
            (Ok(output), Some(expected)) => {
                // As text, so that the order of keys counts.
                assert_eq!(json(output).to_string(), expected.to_string());
                let children = cluster.children.iter().filter(|child| child.0 == run);
                let calls = calls
                    .iter()
                    .map(|call| (call_key(graph, call.op, &call.scope), call.started..call.ended));
                check_calls(
                    calls.chain(children.map(|child| (child.1.clone(), child.2.clone()))),
                    case,
                );
            }
            (Err(failure), _) if run == runs[2] && failure.message == "enough" => {}
            (Err(failure), None) => {
                assert!(
                    [FailureKind::Failed, FailureKind::Timeout].contains(&failure.kind),
                    "{failure:?}"
                )
            }
            (outcome, expected) => panic!("expected {expected:?}, but got {outcome:?}"),
        }
    }
}

/// Each call and child ran once, and after those that it must follow.
fn check_calls(calls: impl Iterator<Item = (CallKey, Range<Duration>)>, case: &Case) {
    let mut made = BTreeMap::new();
    for (key, time) in calls {
        assert!(made.insert(key.clone(), time).is_none(), "{key:?} ran twice");
    }
    assert!(case.calls.keys().all(|call| made.contains_key(call)), "a call was not made");
    assert!(case.catches || made.len() == case.calls.len(), "other calls were made");
    for (call, earlier) in &case.calls {
        for before in earlier {
            assert!(made[before].end <= made[call].start, "{call:?} overtook {before:?}");
        }
    }
}

/// Whatever became of the run, each call in a `try` had stopped before its `finally`, which ran to its end.
fn check_cleanups(graph: &Graph, calls: &[&Seen]) {
    for call in calls {
        for (step, scope) in cleanups_around(graph, call.op, &call.scope) {
            let cleanup = calls.iter().find(|other| other.step == step && other.scope == scope);
            let cleanup = cleanup.unwrap_or_else(|| panic!("{step} did not follow {}", call.step));
            assert!(call.stopped <= cleanup.started, "{step} overtook {}", call.step);
            assert!(!cleanup.cancelled, "{step} was cancelled");
        }
    }
}
