use serde_json::{Value, json};

use crate::harness::{Api, Finish, User, eventually, status_kib};

const CHAIN: &str = "
functions: {next: {handler: main.step, max_instances: 2}}
steps:
  - {id: a, call: next, with: {n: '${ input }'}}
  - {id: b, call: next, with: {n: '${ a }'}}
  - {id: c, call: next, with: {n: '${ b }'}}
";

#[test]
fn sixteen_slow_calls_run_side_by_side() {
    let user = User::new();
    // None can end until all have begun, so this needs no clock.
    let python = "
import os, time
def meet(n):
    open(f'../met/{n}', 'w').close()
    time.sleep(1)
    while len(os.listdir('../met')) < 16: time.sleep(0.01)
    return n
";
    let yaml = "functions: {meet: {handler: main.meet, timeout: 2m, memory: 32Mi}}
steps: [{foreach: '${ input }', as: n, steps: [{call: meet, with: {n: '${ n }'}}]}]";
    user.workflow("crowd", yaml, python);
    std::fs::create_dir(user.path("met")).unwrap();
    let numbers: Value = (0..16).collect();
    assert_eq!(user.levada(&format!("run crowd --input {numbers}")).json(), numbers);
}

#[test]
fn a_nested_fan_out_wider_than_its_instances_ends() {
    let user = User::new();
    let python = "
import os, time
def cell(x, y):
    time.sleep(0.001)
    return [x * 100 + y, os.getpid()]
";
    let yaml = "functions: {cell: {handler: main.cell, max_instances: 2}}
steps:
  - id: rows
    foreach: ${ input }
    as: x
    steps:
      - {foreach: '${ input }', as: y, steps: [{call: cell, with: {x: '${ x }', y: '${ y }'}}]}";
    user.workflow("grid", yaml, python);
    let rows =
        user.levada(&format!("run grid --nodes 2 --input {}", Value::from_iter(0..40))).json();
    let cells: Vec<&Value> =
        rows.as_array().unwrap().iter().flat_map(|row| row.as_array().unwrap()).collect();
    let expected = (0..40).flat_map(|x| (0..40).map(move |y| x * 100 + y));
    assert!(cells.iter().map(|cell| cell[0].as_i64().unwrap()).eq(expected));
    let pids: std::collections::BTreeSet<_> = cells.iter().map(|cell| cell[1].as_i64()).collect();
    assert!(pids.len() <= 2, "{pids:?}");
}

#[test]
fn min_instances_start_before_any_run() {
    let user = User::new();
    user.workflow(
        "warm",
        &CHAIN.replace("max_instances", "min_instances"),
        "def step(n): return n",
    );
    let (_dev, api) = user.dev("warm");
    eventually("two instances", || (api.metric("instances", &[]) == 2.0).then_some(()));
}

#[test]
fn only_hops_between_nodes_send_messages_and_none_goes_to_the_controller() {
    let user = User::new();
    user.workflow("chain", CHAIN, "def step(n): return n + 1");
    let (_dev, api) = user.dev("chain --nodes 2");
    let plan = api.get("/v1/workflows/chain/plan").json(200);
    let node_of = |step| {
        let mut groups = plan["groups"].as_array().unwrap().iter();
        groups.find(|group| group["steps"][0] == step).unwrap()["nodes"][0].as_str().unwrap()
    };
    let route = ["node-0", node_of("a"), node_of("b"), node_of("c"), "node-0"];
    let crossings = route.windows(2).filter(|hop| hop[0] != hop[1]).count();
    assert_eq!(crossings, 2, "two hops should stay within a node: {route:?}");

    // A cold run may last long enough for its home to collect records, which takes messages too.
    assert_eq!(api.output("chain", &json!(0)), 3);
    eventually("the first run to be forgotten", || {
        (api.total("engine_entries", &[]) == 0.0).then_some(())
    });
    let reports = api.total("controller_messages_total", &["report"]);
    let before = api.total("peer_messages_total", &[]);
    (0..5).for_each(|n| assert_eq!(api.output("chain", &json!(n)), n + 3));
    assert_eq!(api.total("peer_messages_total", &[]) - before, 5.0 * crossings as f64);
    assert_eq!(api.total("controller_messages_total", &["report"]), reports);
}

#[test]
fn memory_descriptors_and_state_stay_flat_over_10000_runs() {
    let user = User::new();
    let python = "
def step(n):
    if n == -1: raise ValueError()
    return len(n) if isinstance(n, bytes) else bytes(70_000) if n == -2 else n + 1
";
    user.workflow("chain", CHAIN, python);
    user.write("agent.toml", "history_size = '64Mi'");
    let (_dev, api) = user.dev("chain --nodes 2 --config agent.toml");
    let measure = |runs: usize| {
        std::thread::scope(|scope| {
            (0..4).for_each(|_| _ = scope.spawn(|| mixed_runs(&api, runs / 4)))
        });
        let live =
            || ["engine_entries", "store_bytes", "active_runs"].map(|name| api.total(name, &[]));
        eventually("no live state", || (live() == [0.0; 3]).then_some(()));
        let footprints = user.pids_of("local-agent").into_iter().map(footprint);
        footprints.fold((0, 0), |sum, agent| (sum.0 + agent.0, sum.1 + agent.1))
    };
    // The first 10,000 fill the history.
    let (kib_before, files_before) = measure(10_400);
    let (kib, files) = measure(10_000);
    assert!(kib < kib_before + 3000, "memory grew from {kib_before} KiB to {kib} KiB");
    assert!(files < files_before + 30, "descriptors grew from {files_before} to {files}");
}

/// Some fail, and some pass bytes through shared memory.
fn mixed_runs(api: &Api, count: usize) {
    for n in (-3..7).cycle().take(count) {
        let expected = match n {
            -3 => json!(70_000),
            -2 => json!(70_001),
            -1 => json!(null),
            _ => json!(n + 3),
        };
        assert_eq!(api.run("chain", &json!(n))["output"], expected);
    }
}

/// Private memory in KiB, and open descriptors.
fn footprint(pid: i32) -> (usize, usize) {
    (status_kib(pid, "RssAnon"), std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count())
}
