use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{PYTHON, chain, ended, remove, start};
use crate::harness::{Cluster, TOKEN, User, assert_says, eventually};

#[test]
fn a_full_agent_says_when_to_retry_keeps_room_for_other_workflows_and_ends_what_it_took() {
    let user = User::new();
    user.workflow("app", &chain("defaults: {max_instances: 2}"), PYTHON);
    user.workflow("other", "steps: [{value: 1}]", "");
    user.write("agent.toml", "max_runs = 20");
    let (_dev, api) = user.dev("app other --config agent.toml");
    user.write("hold-b", "");
    let first = start(&api.with_key("first"), "app", &json!(0));
    let runs: Vec<String> = (1..18).map(|n| start(&api, "app", &json!(n))).collect();
    let refusal = api.post("/v1/workflows/app/runs", &json!(18));
    assert_eq!((refusal.status, refusal.headers["retry-after"].to_str().unwrap()), (429, "1"));
    assert_eq!(start(&api.with_key("first"), "app", &json!(0)), first, "a repeat needs no room");
    assert_eq!(api.output("other", &json!({})), 1);

    remove(&user, "hold-b");
    runs.iter().zip(1..).for_each(|(run, n)| assert_eq!(ended(&api, run)["output"], n));
    assert_eq!(api.output("app", &json!(18)), 18);
}

#[test]
fn large_inputs_are_refused_while_others_fill_their_share_of_memory() {
    let user = User::new();
    user.workflow("app", &chain(""), PYTHON);
    user.write("agent.toml", "memory = '1Gi'");
    let (_dev, api) = user.dev("app --config agent.toml");
    let (path, large) = ("/v1/workflows/app/runs", json!("x".repeat(5 << 20)));
    user.write("hold-b", "");
    let first = start(&api, "app", &large);
    assert_eq!(api.post(path, &large).status, 429);
    start(&api, "app", &json!("small"));
    remove(&user, "hold-b");
    assert!(ended(&api, &first)["output"] == large);
    eventually("room", || (api.post(path, &large).status == 202).then_some(()));
}

#[test]
fn a_value_too_large_to_keep_fails_its_run_and_not_the_agent() {
    let user = User::new();
    let yaml = "functions: {make: {handler: main.make}}\nsteps: [{call: make}]";
    for (name, more) in
        [("output", ""), ("recorded", "durability: step\noutput: 1"), ("passed", "output: 1")]
    {
        user.workflow(name, &format!("{yaml}\n{more}"), "def make(): return bytes(70 << 20)");
    }
    user.write("agent.toml", "memory = '512Mi'");
    let (_dev, api) = user.dev("output recorded passed --config agent.toml");
    for (name, what) in [("output", "result has 70 MiB"), ("recorded", "its value has 70 MiB")] {
        let error = api.error(name, &json!({}));
        assert_eq!(error["kind"], "out_of_memory");
        assert_says(error["message"].as_str().unwrap(), &[what, "at most 64 MiB"]);
    }
    assert_eq!(api.output("passed", &json!({})), 1);
}

#[test]
fn a_slow_upload_takes_no_room_from_other_inputs() {
    let user = User::new();
    user.workflow("app", "steps: [{value: 1}]", "");
    user.write("agent.toml", "memory = '2Gi'");
    let (_dev, api) = user.dev("app --config agent.toml");
    let mut slow = TcpStream::connect(&api.url["http://".len()..]).unwrap();
    let headers =
        format!("authorization: Bearer {TOKEN}\r\ncontent-type: application/octet-stream");
    let head = format!(
        "POST /v1/workflows/app/runs HTTP/1.1\r\n{headers}\r\ncontent-length: {}",
        200 << 20
    );
    write!(slow, "{head}\r\n\r\n").unwrap();
    slow.write_all(&vec![0; 150 << 20]).unwrap();
    assert_eq!(api.output("app", &json!("x".repeat(1 << 20))), 1);
}

#[test]
fn a_stopping_agent_takes_runs_until_a_balancer_has_seen_it_fail() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "steps: [{value: 1}]", "");
    let api = cluster.agent(0);
    for _ in 0..3 {
        std::thread::sleep(Duration::from_millis(600));
        assert_eq!(api.get("/readyz").status, 200);
    }
    let mut agent = cluster.agents[0].take().unwrap();
    agent.signal(Signal::TERM);
    agent.wait_for("until balancers have seen");
    assert_eq!((api.get("/readyz").status, api.output("app", &json!({}))), (503, json!(1)));
    assert!(agent.wait().success());
}
