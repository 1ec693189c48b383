//! Loops, sleeps, signals and child runs.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{PYTHON, chain, ended, names_called, remove, start, wait_for_calls};
use crate::harness::{Cluster, Finish, User, assert_says, eventually, status_kib};

#[test]
fn a_long_loop_takes_no_more_memory_than_a_short_one() {
    let yaml = "functions: {next: {handler: main.next}}
steps:
  - loop: 0
    as: n
    while: ${ n < input }
    steps: [{call: next, with: {n: '${ n }'}}]";
    let user = User::new();
    user.workflow("count", yaml, "def next(n): return n + 1");
    let (_dev, api) = user.dev("count");
    let peak_kib = |turns: u32| {
        assert_eq!(api.output("count", &json!(turns)), turns);
        status_kib(user.pids_of("local-agent")[0], "VmHWM")
    };
    let (short, long) = (peak_kib(2000), peak_kib(100_000));
    assert!(long < short + (8 << 10), "from {short} KiB to {long} KiB");
}

#[test]
fn a_long_foreach_takes_memory_only_for_its_items_and_their_values() {
    let yaml = "steps:
  - id: all
    foreach: ${ lists.range(input) }
    as: n
    steps: [{try: [{value: '${ 1 / (n % 2) }'}], catch: [], finally: []}]
output: ${ size(all.filter(one, one == 1)) }";
    let user = User::new();
    user.workflow("wide", yaml, "");
    let (_dev, api) = user.dev("wide");
    let peak_kib = |items: u32| {
        assert_eq!(api.output("wide", &json!(items)), items / 2);
        status_kib(user.pids_of("local-agent")[0], "VmHWM")
    };
    let (short, long) = (peak_kib(4000), peak_kib(100_000));
    assert!(long < short + (48 << 10), "from {short} KiB to {long} KiB");
}

#[test]
fn ten_thousand_sleeping_runs_hold_no_instance_and_wake_after_a_restart() {
    const RUNS: usize = 10_000;
    const CLIENTS: usize = 20;
    let mut cluster = Cluster::start(1, "", "");
    let yaml = "durability: step
functions: {wake: {handler: main.wake}}
steps: [{wait: go}, {call: wake}]";
    cluster.deploy("patient", yaml, "def wake(): pass");
    cluster.deploy(
        "sleeper",
        &yaml.replace("{wait: go}", "{sleep: '${ input }'}"),
        "def wake(): pass",
    );
    let (api, began) = (cluster.agent(0), Instant::now());
    let patient = start(&api, "patient", &json!({}));
    // Long enough for a slow machine to start them all.
    let wake_at = began + Duration::from_secs(45);
    std::thread::scope(|scope| {
        for _ in 0..CLIENTS {
            let left = || json!(wake_at.saturating_duration_since(Instant::now()).as_secs_f64());
            let api = &api;
            scope.spawn(move || {
                (0..RUNS / CLIENTS).for_each(|_| _ = start(api, "sleeper", &left()))
            });
        }
    });
    let woken_early = api.metric("runs_total", &[]);
    assert!(Instant::now() > wake_at || woken_early + api.metric("active_calls", &[]) == 0.0);

    let agent = cluster.agents[0].as_mut().unwrap();
    agent.signal(Signal::TERM);
    assert!(agent.wait().success() && !agent.log().contains("work under way"));
    cluster.start_agent(0, "");
    let api = cluster.agent(0);
    let running = || api.get("/v1/runs?status=running&workflow=sleeper&limit=1").json(200);
    eventually("their waking", || {
        (running()["runs"] == json!([]) && api.metric("active_runs", &[]) == 1.0).then_some(())
    });
    assert!(Instant::now() >= wake_at);
    let (mut succeeded, mut query) = (0, Some(String::new()));
    while let Some(cursor) = query {
        let page = api.get(&format!("/v1/runs?status=succeeded&limit=1000{cursor}")).json(200);
        succeeded += page["runs"].as_array().unwrap().len();
        query = page["next"].as_str().map(|next| format!("&cursor={next}"));
    }
    assert_eq!(succeeded, RUNS);
    cluster.levada(&format!("signal {patient} go")).ends_with(0);
    assert_eq!(ended(&api, &patient)["status"], "succeeded");
}

#[test]
fn signals_queue_by_name_outlive_a_crash_and_are_taken_once() {
    for durability in ["run", "step"] {
        let mut cluster = Cluster::start(2, "", "");
        let yaml = format!(
            "durability: {durability}
functions: {{a: {{handler: main.step}}}}
steps:
  - {{id: first, wait: vote}}
  - {{call: a, with: {{name: a}}}}
  - {{id: second, wait: vote}}
  - {{id: other, wait: 'é ${{ input }}/?'}}
  - {{id: third, try: [{{wait: vote, timeout: 50ms}}], catch: [{{value: '${{ error.kind }}'}}]}}
output: ${{ [first, second, other, third] }}"
        );
        cluster.deploy("poll", &yaml, PYTHON);
        cluster.user.write("hold-a", "");
        let run = start(&cluster.agent(0), "poll", &json!(5));
        let (elsewhere, votes) = (cluster.agent(1), format!("/v1/runs/{run}/signals/vote"));
        cluster.levada("signal").args([&run, "é 5/?", r#"{"b": [1.5]}"#]).ends_with(0);
        elsewhere.with_key("k").post(&votes, &json!(1)).json(202);
        elsewhere.post(&votes, &json!(2)).json(202);
        wait_for_calls(&cluster.user, "a");
        cluster.agents[0] = None;
        cluster.start_agent(0, "");
        cluster.agent(0).with_key("k").post(&votes, &json!(1)).json(202);
        cluster.agent(0).with_key("k").post(&votes, &json!(3)).json(422);
        remove(&cluster.user, "hold-a");
        assert_eq!(
            ended(&cluster.agent(0), &run)["output"],
            json!([1, 2, {"b": [1.5]}, "timeout"])
        );
        cluster.agent(0).post(&votes, &json!(4)).json(409);
    }
}

const PARENT: &str = "durability: step\nsteps: [{workflow: chain, with: '${ input }'}]";

#[test]
fn a_child_is_found_again_after_a_crash_and_redriven_with_its_parent() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("parent", PARENT, "");
    assert_says(
        cluster.agent(0).error("parent", &json!(1))["message"].as_str().unwrap(),
        &["no workflow `chain`"],
    );
    cluster.deploy("chain", &chain("durability: step"), PYTHON);
    ["hold-b", "fail-c"].iter().for_each(|file| cluster.user.write(file, ""));
    let bytes = vec![7; 300_000];
    let run = cluster.agent(0).send(
        "POST",
        "/v1/workflows/parent/runs",
        "application/octet-stream",
        &bytes,
    );
    let run = run.json(202)["id"].as_str().unwrap().to_owned();
    wait_for_calls(&cluster.user, "ab");
    cluster.agents[0] = None;
    cluster.start_agent(0, "");
    wait_for_calls(&cluster.user, "abb");
    remove(&cluster.user, "hold-b");
    let api = cluster.agent(0);
    assert_eq!(ended(&api, &run)["error"]["type"], "ValueError");

    remove(&cluster.user, "fail-c");
    cluster.levada("redrive --save out").arg(&run).ends_with(0);
    assert!(std::fs::read(cluster.user.path("out/output")).unwrap() == bytes);
    assert_eq!(names_called(&cluster.user), "abbcc");
    let children = api.get("/v1/runs?workflow=chain").json(200)["runs"].take();
    assert_eq!((&children[0]["parent"], &children[1]), (&json!(run), &Value::Null));
}

#[test]
fn children_are_cancelled_with_their_parent_and_cannot_fill_the_agent() {
    let cluster = Cluster::start(1, "", "--max-runs 4");
    cluster.deploy("parent", PARENT, "");
    cluster.deploy("chain", &chain(""), PYTHON);
    cluster.user.write("hold-a", "");
    let api = cluster.agent(0);
    let run = start(&api, "parent", &json!(1));
    wait_for_calls(&cluster.user, "a");
    cluster.levada("cancel").arg(&run).ends_with(0);
    assert_eq!(api.get("/v1/runs?workflow=chain").json(200)["runs"][0]["status"], "cancelled");

    remove(&cluster.user, "hold-a");
    let wide = "steps: [{foreach: '${ lists.range(20) }', as: n, steps: [{workflow: chain, with: '${ n }'}]}]";
    cluster.deploy("wide", wide, "");
    assert_eq!(api.output("wide", &json!({})), (0..20).collect::<Value>());
    cluster.deploy("endless", "steps: [{workflow: endless}]", "");
    assert_says(api.error("endless", &json!({}))["message"].as_str().unwrap(), &["too many runs"]);
}

#[test]
fn an_agent_that_stops_tells_a_client_which_run_is_left_waiting() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "durability: step\nsteps: [{wait: go}]", "");
    let (api, waiting) = (cluster.agent(0), cluster.agent(0));
    let client = std::thread::spawn(move || waiting.post("/v1/workflows/app/invoke", &json!(1)));
    let run = eventually("its run", || {
        Some(api.get("/v1/runs").json(200)["runs"][0]["id"].as_str()?.to_owned())
    });
    let agent = cluster.agents[0].as_mut().unwrap();
    agent.signal(Signal::TERM);
    assert!(agent.wait().success() && !agent.log().contains("work under way"));
    assert!(client.join().unwrap().json(503)["detail"].as_str().unwrap().contains(&run));
    cluster.start_agent(0, "");
    let api = cluster.agent(0);
    assert!(api.post(&format!("/v1/runs/{run}/signals/go"), &json!(7)).status < 300);
    assert_eq!(ended(&api, &run)["output"], 7);
}
