//! Runs outlive their homes.

use rustix::process::Signal;
use serde_json::json;

use super::{calls, deploy_order, ended, finish_order, post_patiently, start_order, start_waiting};
use crate::harness::{Cluster, Finish, assert_says, eventually};

#[test]
fn a_lost_homes_runs_and_keys_go_on_at_the_others() {
    let Some((_postgres, mut cluster)) = Cluster::with_database(3, "") else { return };
    deploy_order(&cluster);
    let [lost, other] = [0, 1].map(|number| cluster.agent(number));
    let done = start_waiting(&lost, 100);
    finish_order(&cluster.user, &lost, &done, 100);
    let waiting = Vec::from_iter((0..12).map(|number| start_waiting(&lost, number)));
    let keyed = Vec::from_iter((20..26).map(|number| start_order(&lost, number)));

    cluster.lose_agent(0);
    assert_eq!(ended(&other, &done)["output"][1], 200);
    for (id, number) in keyed.iter().zip(20..) {
        assert_eq!(start_order(&other, number), *id);
    }
    for (id, number) in waiting.iter().zip(0..) {
        finish_order(&cluster.user, &other, id, number);
    }
    let taken = [1, 2].map(|number| cluster.agent(number).metric("runs_taken_over_total", &[]));
    assert!(taken[0] + taken[1] >= 12.0, "{taken:?}");
    eventually("the takeover to be listed", || {
        cluster.levada("nodes").ends_with(0).0.contains("TAKEOVER").then_some(())
    });

    eventually("a list that lacks nothing", || {
        (other.get("/v1/runs").json(200)["missing_nodes"] == json!([])).then_some(())
    });

    // Nothing is at stake on the lost node, so it needs no `--lose-runs`.
    cluster.levada("drain n0 --remove").ends_with(0);
    assert_eq!(start_order(&other, 20), keyed[0]);
    let listed = other.get("/v1/runs?workflow=order").json(200);
    assert_eq!(listed["runs"].as_array().unwrap().len(), 19, "{listed}");
}

#[test]
fn a_drain_moves_waiting_runs() {
    let Some((_postgres, mut cluster)) = Cluster::with_database(2, "") else { return };
    deploy_order(&cluster);
    let id = start_waiting(&cluster.agent(0), 1);
    cluster.deploy("week", "steps: [{sleep: 7d}]", "");
    let asleep = cluster.agent(0).post("/v1/workflows/week/runs", &json!({})).json(202);

    cluster.levada("drain n0 --remove").ends_with(0);
    cluster.lose_agent(0);
    finish_order(&cluster.user, &cluster.agent(1), &id, 1);
    let asleep = asleep["id"].as_str().unwrap();
    cluster.levada("cancel").arg(asleep).ends_with(0);
    assert_eq!(ended(&cluster.agent(1), asleep)["status"], "cancelled");
    assert_says(&cluster.levada("audit").ends_with(0).0, &["deploy", "drain", "cancel"]);
}

#[test]
fn a_home_that_thaws_finds_itself_replaced_and_does_no_harm() {
    let Some((_postgres, cluster)) = Cluster::with_database(2, "") else { return };
    deploy_order(&cluster);
    let [frozen, other] = [0, 1].map(|number| cluster.agent(number));
    let id = start_waiting(&frozen, 1);
    let signal = |signal| cluster.agents[0].as_ref().unwrap().signal(signal);

    signal(Signal::STOP);
    finish_order(&cluster.user, &other, &id, 1);
    let result = ended(&other, &id);
    signal(Signal::CONT);
    let late = frozen.post(&format!("/v1/runs/{id}/signals/go"), &json!("late"));
    assert!([409, 503].contains(&late.status), "{}", String::from_utf8_lossy(&late.body));
    eventually("it to know", || (frozen.metric("home_replaced_total", &[]) > 0.0).then_some(()));
    assert_eq!(ended(&frozen, &id), result);
    assert_eq!(calls(&cluster.user, 1).len(), 2);

    cluster.wait_for_status(0, "up");
    let next = start_order(&frozen, 2);
    post_patiently(&frozen, "go", &format!("/v1/runs/{next}/signals/go"), &json!("sent"));
    assert_eq!(ended(&frozen, &next)["output"][1], 4);
}

#[test]
fn any_agent_redrives_a_run_with_large_values_after_its_home_is_lost() {
    let Some((_postgres, mut cluster)) = Cluster::with_database(2, "") else { return };
    let yaml = "durability: step
functions: {make: {handler: main.make}, check: {handler: main.check}}
steps: [{call: make}, {call: check, with: {data: '${ make }'}}]";
    let python = "import os, pathlib
def make():
    data = os.urandom(9_000_001)
    with open('../made', 'xb') as made: made.write(data)
    return data
def check(data: bytes):
    assert pathlib.Path('../mended').exists()
    return data[::-1]";
    cluster.deploy("large", yaml, python);
    let run = cluster.agent(0).run("large", &json!({}));
    assert_eq!(run["status"], "failed");
    let id = run["id"].as_str().unwrap();

    cluster.lose_agent(0);
    cluster.wait_for_status(0, "down");
    cluster.user.write("mended", "");
    cluster.levada("redrive --detach").arg(id).ends_with(0);
    let run = ended(&cluster.agent(1), id);
    let blob = run["output"]["$blob"].as_str().unwrap_or_else(|| panic!("{run}"));
    let mut output = cluster.agent(1).get(&format!("/v1/runs/{id}/blobs/{blob}")).body;
    output.reverse();
    assert!(output == std::fs::read(cluster.user.path("made")).unwrap());
}
