use std::collections::BTreeSet;

use serde_json::json;

use super::{PYTHON, chain, ended, names_called, remove, start};
use crate::harness::{Cluster, Finish, assert_says, eventually};

const RUNS: &str = "/v1/workflows/app/runs";

fn home_of(run: &str) -> usize {
    run.split('-').next().unwrap().parse().unwrap()
}

#[test]
fn a_key_starts_one_run_whichever_agents_it_reaches() {
    let mut cluster = Cluster::start(3, "", "");
    cluster.deploy("app", &chain(""), PYTHON);
    cluster.deploy("other", &chain(""), PYTHON);
    let keyed: Vec<_> = (0..3).map(|agent| cluster.agent(agent).with_key("order-7")).collect();
    let ids: BTreeSet<String> = std::thread::scope(|scope| {
        let clients = keyed
            .iter()
            .cycle()
            .take(12)
            .map(|api| scope.spawn(|| start(api, "app", &json!({"n": 7}))));
        Vec::from_iter(clients).into_iter().map(|client| client.join().unwrap()).collect()
    });
    let [run] = &Vec::from_iter(ids)[..] else { panic!("several runs began") };
    for api in &keyed {
        assert_eq!(
            api.send("POST", "/v1/workflows/app/invoke", "", b"{ \"n\" : 7 }\r\n").json(200),
            json!({"n": 7})
        );
        assert_says(
            api.post(RUNS, &json!({"n": 8})).json(422)["detail"].as_str().unwrap(),
            &["another input"],
        );
    }
    assert_eq!(names_called(&cluster.user), "abc");
    assert_eq!(keyed[0].output("other", &json!(8)), 8, "a key holds for one workflow");
    assert_eq!(cluster.agent(0).with_key(&"k".repeat(256)).post(RUNS, &json!(1)).status, 400);

    // No other node takes over, since it cannot know the keys.
    let (coordinator, other) = (home_of(run), (home_of(run) + 1) % 3);
    cluster.agents[coordinator] = None;
    cluster.wait_for_status(coordinator, "down");
    for key in ["order-7", "order-8"] {
        assert_eq!(cluster.agent(other).with_key(key).post(RUNS, &json!({"n": 7})).status, 503);
    }
    assert_eq!(cluster.agent(other).output("app", &json!(1)), 1);
    cluster.start_agent(coordinator, "");
    cluster.deploy("app", &chain(""), &format!("{PYTHON}# another version"));
    let repeat =
        cluster.levada("invoke app --detach --key order-7 --input {\"n\":7}").ends_with(0).0;
    assert_eq!(repeat.trim(), run);
}

#[test]
fn a_key_may_be_quoted_and_its_input_in_another_order() {
    let cluster = Cluster::start(2, "", "");
    cluster.deploy("app", "steps: [{value: 1}]", "");
    let first = start(
        &cluster.agent(0).with_key("order 7"),
        "app",
        &json!({"b": [{"d": 1, "c": 2}], "a": 3}),
    );
    let quoted = cluster.agent(1).with_key("\"order 7\"");
    assert_eq!(start(&quoted, "app", &json!({"a": 3, "b": [{"c": 2, "d": 1}]})), first);
    assert_eq!(quoted.post(RUNS, &json!({"a": 3, "b": [{"c": 1, "d": 2}]})).status, 422);
}

#[test]
fn drain_hands_the_keys_on() {
    let mut cluster = Cluster::start(2, "", "--history-size 64Ki");
    cluster.deploy("app", &chain(""), PYTHON);
    cluster.user.write("hold-b", "");
    let first = start(&cluster.agent(0).with_key("first"), "app", &json!(1));
    let (old, new) = (home_of(&first), 1 - home_of(&first));
    let drain = cluster.user.spawn(&mut cluster.levada(&format!("drain n{old}")));
    cluster.wait_for_status(old, "draining");
    // The agent hears of it a moment after the controller.
    eventually("the drain", || (cluster.agent(old).get("/readyz").status == 503).then_some(()));

    let second = eventually("the new coordinator", || {
        let answer = cluster.agent(new).with_key("second").post(RUNS, &json!(2));
        (answer.status != 503).then(|| answer.json(202)["id"].as_str().unwrap().to_owned())
    });
    assert_eq!(home_of(&second), new);
    assert_eq!(start(&cluster.agent(new).with_key("first"), "app", &json!(1)), first);
    remove(&cluster.user, "hold-b");
    assert!({ drain }.wait().success());
    assert_eq!(ended(&cluster.agent(new), &first)["output"], 1);

    cluster.levada(&format!("drain n{old} --remove")).ends_with(0);
    cluster.agents[new] = None;
    cluster.start_agent(new, "");
    let gone = cluster.agent(new).with_key("first").post(RUNS, &json!(1)).json(410);
    assert_says(gone["detail"].as_str().unwrap(), &[&first, "removed"]);
    assert_eq!(start(&cluster.agent(new).with_key("second"), "app", &json!(2)), second);

    // Other runs push out the successor's own run, and neither key.
    (0..20).for_each(|_| _ = cluster.agent(new).output("app", &json!(0)));
    assert_eq!(cluster.agent(new).with_key("second").post(RUNS, &json!(2)).status, 410);
    assert_eq!(cluster.agent(new).with_key("first").post(RUNS, &json!(1)).status, 410);
}

#[test]
fn a_node_that_goes_down_while_it_drains_is_not_removed() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("app", &chain(""), PYTHON);
    cluster.user.write("hold-b", "");
    let run = start(&cluster.agent(1), "app", &json!(1));
    let mut drain = cluster.user.spawn(&mut cluster.levada("drain n1 --remove"));
    cluster.wait_for_status(1, "draining");
    cluster.agents[1] = None;
    assert_eq!(drain.wait().code(), Some(1));
    assert_says(&drain.log(), &["went down before it was drained"]);
    remove(&cluster.user, "hold-b");
    let _agent = cluster.user.spawn(&mut cluster.agent_command(1, ""));
    let path = format!("/v1/runs/{run}?wait=true");
    let answer = eventually("its home", || {
        Some(cluster.agent(0).get(&path)).filter(|answer| answer.status != 503)
    });
    assert_eq!(answer.json(200)["output"], 1);
}
