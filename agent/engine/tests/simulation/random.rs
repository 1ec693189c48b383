use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use levada_model::{CallKey, Case};
use levada_proto::{FailureKind, RunId};
use levada_sim::{json, value};

use crate::cluster::{Cluster, Seen};

const SEEDS: u64 = 3000;

#[test]
fn random_workflows_agree_with_the_interpreter() {
    let seeds = levada_sim::seeds(0..SEEDS);
    let mut met = BTreeSet::new();
    for seed in seeds.clone() {
        let case = levada_model::case(seed);
        if std::panic::catch_unwind(|| check(seed, &case)).is_err() {
            panic!("repeat this with SEED={seed}:\n{}", case.yaml);
        }
        met.extend(case.met);
    }
    assert!(seeds.count() == 1 || met.len() == 6, "the workflows met only {met:?}");
}

fn check(seed: u64, case: &Case) {
    let nodes = 1 + seed % 5;
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut cluster = Cluster::new(&case.yaml, nodes as u16, seed);
    let runs = [(); 2].map(|()| cluster.start(rng.usize(..nodes as usize), &case.input));
    cluster.settle(|call| {
        let (salt, data) = (call.arguments["salt"].as_u64().unwrap(), &call.arguments["data"]);
        let result = levada_model::call(&call.function, salt, data);
        (Duration::from_micros(1 << rng.u32(..20)), Ok(value(&result)))
    });
    for run in runs {
        match (&cluster.outcomes[&run], &case.output) {
            (Ok(output), Some(expected)) => {
                // As text, so that the order of keys counts.
                assert_eq!(json(output).to_string(), expected.to_string());
                check_calls(&cluster.calls, run, case);
            }
            (Err(failure), None) => assert_eq!(failure.kind, FailureKind::Failed),
            (outcome, expected) => panic!("expected {expected:?}, but got {outcome:?}"),
        }
    }
}

/// Each call ran once, and after those that it must follow.
fn check_calls(calls: &[Seen], run: RunId, case: &Case) {
    let mut made: BTreeMap<CallKey, &Seen> = BTreeMap::new();
    for call in calls.iter().filter(|call| call.run == run) {
        let twice = made.insert((call.step.clone(), call.scope.clone()), call).is_some();
        assert!(!twice, "{} ran twice", call.step);
    }
    assert!(made.keys().eq(case.calls.keys()), "other calls were made");
    for (call, earlier) in &case.calls {
        for before in earlier {
            assert!(made[before].ended <= made[call].started, "{call:?} overtook {before:?}");
        }
    }
}
