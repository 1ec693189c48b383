use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{CHAIN, CHAIN_PYTHON};
use crate::harness::{Cluster, Finish, assert_says, eventually, has_program, under_load};

const HEAVY: u64 = 8 << 20;

fn measure_chain(cluster: &Cluster, yaml: &str) -> Value {
    cluster.deploy("chain", yaml, CHAIN_PYTHON);
    let first = cluster.wait_for_plan("chain", |_| true);
    assert_eq!((&first["strategy"], Cluster::nodes_of(&first).len()), (&json!("hash"), 3));
    (0..20)
        .for_each(|_| assert_eq!(cluster.agent(1).output("chain", &json!([HEAVY, HEAVY])), HEAVY));
    cluster.wait_for_plan("chain", |plan| plan["revision"] == 2)
}

fn bytes_between_nodes(cluster: &Cluster) -> f64 {
    cluster.api().total("edge_bytes_total", &["path=\"peer\""])
}

#[test]
fn a_heavy_chain_starts_hashed_and_ends_on_one_node() {
    let cluster = Cluster::start(3, "", "");
    let plan = measure_chain(&cluster, CHAIN);
    assert_eq!(
        plan["groups"],
        json!([{"steps": ["a", "b", "c"], "nodes": ["n1"], "spread": false}])
    );
    let before = bytes_between_nodes(&cluster);
    assert!(before >= 40.0 * HEAVY as f64);
    (0..5)
        .for_each(|_| assert_eq!(cluster.agent(1).output("chain", &json!([HEAVY, HEAVY])), HEAVY));
    assert_eq!(bytes_between_nodes(&cluster), before);
    assert_eq!(cluster.api().metric("repartitions_total", &["\"measured\""]), 1.0);
    let elsewhere = || [0, 2].map(|number| cluster.agent(number).metric("instances", &[]));
    eventually("the old instances' end", || (elsewhere() == [0.0; 2]).then_some(()));

    let shown = |format: &str| cluster.levada(&format!("plan chain {format}")).ends_with(0).0;
    assert_says(
        &shown(""),
        &["plan 2 (grouped)", "a -> b -> c", "8.00 MiB", "on the critical path"],
    );
    assert_says(&shown("--dot"), &["digraph \"chain\" {", "label=\"n1\"", "\"b\" -> \"c\""]);
    assert_eq!(serde_json::from_str::<Value>(&shown("--json")).unwrap()["edges"], plan["edges"]);

    // A new version need not learn it all again.
    cluster.deploy("chain", CHAIN, &format!("{CHAIN_PYTHON}# changed"));
    assert_eq!(cluster.wait_for_plan("chain", |_| true)["groups"], plan["groups"]);
}

fn stays_apart(agent_options: &str, yaml: &str, why: &str) {
    let cluster = Cluster::start(3, "", agent_options);
    let plan = measure_chain(&cluster, yaml);
    assert_ne!(plan["groups"][0]["nodes"], plan["groups"][1]["nodes"], "{plan}");
    assert_eq!(
        (&plan["edges"][0]["to"], &plan["edges"][0]["merged"]),
        (&json!("b"), &json!(false))
    );
    assert_says(&cluster.levada("plan chain").ends_with(0).0, &[why]);
}

#[test]
fn too_few_slots_keep_a_chain_apart() {
    stays_apart("--slots 1", CHAIN, "slots, and no node has over 1");
}

#[test]
fn too_small_a_quota_keeps_a_chain_apart() {
    stays_apart("--store-floor 4Mi --reclaim-after 0", CHAIN, "over the store's quota");
}

#[test]
fn avoid_keeps_a_chain_apart() {
    stays_apart("", &CHAIN.replace("main.a}", "main.a, avoid: [b]}"), "`avoid` keeps");
}

#[test]
fn a_heavy_foreach_is_spread_and_a_busy_group_gets_more_nodes() {
    let cluster = Cluster::start(3, "", "--slots 2");
    let python = "import time, levada\ndef f(n):\n    time.sleep(0.05)\n    return [n, levada.context().node]";
    let head = "functions: {f: {handler: main.f}}\nsteps:";
    cluster.deploy("wide", &format!("{head} [{{foreach: '${{ input }}', as: n, steps: [{{call: f, with: {{n: '${{ n }}'}}}}]}}]"), python);
    let run = || cluster.agent(0).output("wide", &(0..12).collect());
    (0..20).for_each(|_| _ = run());
    let plan = cluster.wait_for_plan("wide", |plan| plan["groups"][0]["spread"] == true);
    let results = run();
    assert!((0..12).all(|n| results[n][0] == n));
    assert!(
        (0..12).map(|n| results[n][1].as_str().unwrap()).collect::<std::collections::BTreeSet<_>>()
            == Cluster::nodes_of(&plan)
    );

    cluster.deploy("busy", &format!("{head} [{{call: f, with: {{n: 1}}}}]"), python);
    let client = |_| _ = cluster.agent(0).output("busy", &json!({}));
    under_load(12, client, || {
        cluster.wait_for_plan("busy", |plan| Cluster::nodes_of(plan).len() > 1)
    });
}

#[test]
fn with_prometheus_the_plan_follows_the_heavy_edge_and_ignores_noise() {
    if !has_program("prometheus") {
        return;
    }
    // Two of the three functions fit on a node.
    let cluster = Cluster::start(3, "--prometheus http://NETWORK.2:9090", "--slots 2");
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    let timed_run = |sizes: [u64; 2]| {
        let began = Instant::now();
        assert_eq!(cluster.agent(0).output("chain", &json!(sizes)), sizes[1]);
        began.elapsed()
    };
    let usual_time = |sizes| (0..9).map(|_| timed_run(sizes)).min().unwrap();
    let warns = |words: &str| {
        eventually(words, || cluster.levada("nodes").ends_with(0).1.contains(words).then_some(()));
        assert_says(&cluster.levada("plan chain").ends_with(0).1, &[words]);
        assert_eq!(cluster.api().metric("measurements_up", &[]), 0.0);
        assert_eq!(cluster.wait_for_plan("chain", |_| true)["revision"], 1);
    };
    (0..20).for_each(|_| _ = timed_run([HEAVY, 10]));
    warns("cannot read Prometheus");

    cluster.user.write("empty.yml", "");
    let empty = cluster.user.spawn(&mut cluster.prometheus("empty.yml"));
    warns("Prometheus has no metrics of node");
    drop(empty);
    let _prometheus = cluster.start_prometheus();
    let joins = |steps: [&'static str; 2]| {
        move |plan: &Value| {
            plan["groups"].as_array().unwrap().iter().any(|group| group["steps"] == json!(steps))
        }
    };
    let grouped = cluster.wait_for_plan("chain", joins(["a", "b"]));

    let noisy = |_| {
        timed_run([fastrand::u64(HEAVY / 2..HEAVY * 3 / 2), fastrand::u64(..100_000)]);
        std::thread::sleep(Duration::from_millis(fastrand::u64(..40)));
    };
    under_load(1, noisy, || std::thread::sleep(Duration::from_secs(25)));
    assert_eq!(cluster.wait_for_plan("chain", |_| true)["revision"], grouped["revision"]);

    let (moved_at, regressed) = (Instant::now(), usual_time([10, HEAVY]));
    let plan = under_load(
        1,
        |_| _ = timed_run([10, HEAVY]),
        || cluster.wait_for_plan("chain", joins(["b", "c"])),
    );
    println!("the new plan came {:?} after the edge moved", moved_at.elapsed());
    assert_eq!((&plan["revision"], &plan["reason"]), (&json!(3), &json!("its latency regressed")));
    let before = bytes_between_nodes(&cluster);
    let recovered = usual_time([10, HEAVY]);
    println!("a run took {regressed:?}, and then {recovered:?}");
    assert!(recovered < regressed && bytes_between_nodes(&cluster) < before + 1e5);
}
