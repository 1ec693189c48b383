//! Calls go where there is room.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, eventually};

/// Each call says that it has begun, and goes on once the test has written `go`.
const PYTHON: &str = "
import levada, os, time
def hold(n, data=b''):
    node = levada.context().node
    open(f'../begun/{n}-{node}-{os.getpid()}', 'w').close()
    while not os.path.exists('../go'): time.sleep(0.05)
    if n < 0: raise ValueError(f'raised on {node}')
    return {'n': n, 'node': node, 'data': bytes(data)}
def make(): return bytes(200_000)
";

const BATCH: &str = "
functions: {hold: {handler: main.hold}, make: {handler: main.make}}
steps:
  - call: make
  - {id: all, foreach: '${ input }', as: n, steps: [{call: hold, with: {n: '${ n }', data: '${ make }'}}]}
output: ${ all.map(it, [it.n, size(it.data)]) }";

fn cluster(slots: u32) -> Cluster {
    let cluster = Cluster::start(3, "", &format!("--slots {slots}"));
    std::fs::create_dir(cluster.user.path("begun")).unwrap();
    cluster
}

/// Waits until that many calls have begun, and returns how many each node has.
fn wait_until_begun(cluster: &Cluster, calls: usize) -> BTreeMap<String, usize> {
    eventually("the calls to begin", || {
        let mut by_node = BTreeMap::new();
        for file in std::fs::read_dir(cluster.user.path("begun")).unwrap() {
            let name = file.unwrap().file_name().into_string().unwrap();
            *by_node.entry(name.rsplit('-').nth(1).unwrap().to_owned()).or_default() += 1;
        }
        (by_node.values().sum::<usize>() >= calls).then_some(by_node)
    })
}

fn start(api: &Api, input: &Value) -> String {
    let run = api.post("/v1/workflows/app/runs", input).json(202);
    format!("/v1/runs/{}", run["id"].as_str().unwrap())
}

fn ended(api: &Api, run: &str) -> Value {
    api.get(&format!("{run}?wait=true")).json(200)
}

/// Returns the number of an agent that the plan gives no `hold` and that is not the home, `n0`.
fn a_helper(cluster: &Cluster) -> usize {
    let plan = cluster.api().get("/v1/workflows/app/plan").json(200);
    let groups = plan["groups"].as_array().unwrap().iter();
    let holding =
        Vec::from_iter(groups.filter(|group| group["steps"].to_string().contains("hold")));
    if holding.iter().any(|group| group["nodes"] == json!(["n1"])) { 2 } else { 1 }
}

#[test]
fn a_burst_of_slow_runs_on_one_agent_begins_on_all_three() {
    let cluster = cluster(8);
    let yaml = "functions: {hold: {handler: main.hold}}\nsteps: [{call: hold, with: '${ input }'}]";
    cluster.deploy("app", yaml, PYTHON);
    let api = cluster.agent(0);
    let runs = Vec::from_iter((0..18).map(|n| start(&api, &json!({"n": n}))));
    assert_eq!(wait_until_begun(&cluster, 18).len(), 3);
    cluster.user.write("go", "");
    for (n, run) in runs.iter().enumerate() {
        let output = ended(&api, run)["output"].take();
        let steps = api.get(&format!("{run}/steps")).json(200)["steps"].take();
        assert_eq!((&output["n"], steps.as_array().unwrap().len()), (&json!(n), 1));
        assert_eq!(steps[0]["node"], output["node"]);
    }
    assert_eq!(wait_until_begun(&cluster, 18).values().sum::<usize>(), 18, "a call ran twice");
    assert!(api.total("calls_offloaded_total", &[]) >= 10.0);
}

#[test]
fn the_first_run_of_a_wide_foreach_uses_the_cluster_and_outlives_a_helper() {
    let mut cluster = cluster(4);
    cluster.deploy("app", BATCH, PYTHON);
    let (api, helper) = (cluster.agent(0), a_helper(&cluster));
    let run = start(&api, &(0..40).collect());
    assert_eq!(wait_until_begun(&cluster, 11).len(), 3);
    cluster.agents[helper].take().unwrap().signal(Signal::KILL);
    cluster.user.write("go", "");
    assert_eq!(ended(&api, &run)["output"], Value::from_iter((0..40).map(|n| json!([n, 200_000]))));
}

#[test]
fn a_cancel_a_failure_and_a_drain_reach_the_calls_on_helpers() {
    let cluster = cluster(2);
    cluster.deploy("app", BATCH, PYTHON);
    let (api, helper) = (cluster.agent(0), a_helper(&cluster));
    let run = start(&api, &(0..9).collect());
    wait_until_begun(&cluster, 6);
    let drain = cluster.api().post(&format!("/v1/nodes/n{helper}/drain"), &Value::Null).json(202);
    assert!(drain["waiting_for"].to_string().contains("runs for other nodes"), "{drain}");
    api.post(&format!("{run}/cancel"), &Value::Null).json(200);
    cluster.levada(&format!("drain n{helper}")).ends_with(0);
    let is_idle = || ["active_calls", "engine_entries"].iter().all(|it| api.total(it, &[]) == 0.0);
    eventually("every call to stop", || is_idle().then_some(()));

    let run = start(&api, &json!([10, 11, -1, -2]));
    wait_until_begun(&cluster, 10);
    cluster.user.write("go", "");
    assert_eq!(ended(&api, &run)["error"]["type"], "ValueError");
    eventually("every call to stop", || is_idle().then_some(()));
}

#[test]
fn quick_calls_stay_on_their_node_however_many_queue() {
    let cluster = cluster(8);
    let yaml = "functions: {f: {handler: main.f}}
steps: [{id: all, foreach: '${ lists.range(3000) }', as: n, steps: [{call: f}]}]
output: ${ all.all(node, node == all[0]) }";
    cluster.deploy("app", yaml, "import levada\ndef f(): return levada.context().node");
    assert_eq!(cluster.agent(0).output("app", &json!({})), true);
}
