//! `concurrency` and `input_schema`.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, User, assert_says, eventually};

/// Each call notes its run's key and number in the file `calls`, and then waits while there is a
/// file `hold-NUMBER`. It fails if there is a file `fail-NUMBER`.
const PYTHON: &str = "
import os, time
def work(key, number, step):
    with open('../calls', 'a') as calls: calls.write(f'{key} {number} {step}\\n')
    time.sleep(0.02)
    while step != 'tidy' and os.path.exists(f'../hold-{number}'): time.sleep(0.01)
    if os.path.exists(f'../fail-{number}'): raise ValueError(number)
    return number
";

fn workflow(settings: &str) -> String {
    format!(
        "{settings}
functions: {{work: {{handler: main.work, retry: {{attempts: 20, errors: [crashed]}}}}}}
steps:
  - try:
      - {{id: a, call: work, with: {{key: '${{ input.key }}', number: '${{ input.number }}', step: a}}}}
      - {{id: b, call: work, with: {{key: '${{ input.key }}', number: '${{ input.number }}', step: b}}}}
    finally:
      - {{id: tidy, call: work, with: {{key: '${{ input.key }}', number: '${{ input.number }}', step: tidy}}}}"
    )
}

const ONE_FOR_EACH_KEY: &str = "concurrency: {limit: 1, key: '${ input.key }'}";
const RUNS: &str = "/v1/workflows/app/runs";

fn input(key: &str, number: u64) -> Value {
    json!({"key": key, "number": number})
}

#[track_caller]
fn start(api: &Api, key: &str, number: u64) -> String {
    api.post(RUNS, &input(key, number)).json(202)["id"].as_str().unwrap().to_owned()
}

fn show(api: &Api, run: &str, query: &str) -> Value {
    eventually("an answer", || {
        let answer = api.get(&format!("/v1/runs/{run}?{query}"));
        (answer.status != 503).then(|| answer.json(200))
    })
}

fn ended(api: &Api, run: &str) -> Value {
    show(api, run, "wait=true")
}

/// Returns, for each key, the number of the run of each call, without repeats in a row.
fn served(user: &User) -> BTreeMap<String, Vec<u64>> {
    let mut served = BTreeMap::<_, Vec<_>>::new();
    for line in fs::read_to_string(user.path("calls")).unwrap_or_default().lines() {
        let words = Vec::from_iter(line.split(' '));
        served.entry(words[0].to_owned()).or_default().push(words[1].parse().unwrap());
    }
    served.values_mut().for_each(Vec::dedup);
    served
}

#[track_caller]
fn wait_until_served(user: &User, key: &str, numbers: &[u64]) {
    eventually("the calls", || (served(user).get(key)? == numbers).then_some(()));
}

fn release(user: &User, number: u64) {
    fs::remove_file(user.path(&format!("hold-{number}"))).unwrap();
}

/// Sends runs of two keys to three agents in turn, and kills each agent while its queues are long.
fn runs_keep_their_order_through_kills(cluster: &mut Cluster, waits_for_takeover: bool) {
    cluster.deploy("app", &workflow(ONE_FOR_EACH_KEY), PYTHON);
    let (mut runs, key) = (Vec::new(), |number: u64| ["even", "odd"][number as usize % 2]);
    for victim in 0..3 {
        let first = runs.len() as u64;
        cluster.user.write(&format!("hold-{}", first + 2), "");
        for number in first..first + 12 {
            let api = cluster.agent(number as usize % 3);
            let answer = eventually("an agent that takes the run", || {
                Some(api.post(RUNS, &input(key(number), number))).filter(|it| it.status != 503)
            });
            runs.push(answer.json(202)["id"].as_str().unwrap().to_owned());
        }
        wait_until_served(&cluster.user, "even", &Vec::from_iter((0..=first + 2).step_by(2)));
        let last = &runs[first as usize + 10];
        assert_eq!(show(&cluster.agent(victim), last, "")["status"], "queued");
        let queued = cluster.agent(victim).get("/v1/runs?status=queued").json(200);
        assert!(queued["runs"].to_string().contains(last), "{queued}");

        cluster.agents[victim] = None;
        release(&cluster.user, first + 2);
        if waits_for_takeover && victim == 1 {
            assert_eq!(ended(&cluster.agent(0), last)["status"], "succeeded");
        }
        cluster.start_agent(victim, "");
    }
    for (run, number) in runs.iter().zip(0..) {
        assert_eq!(ended(&cluster.agent(0), run)["output"], number);
    }
    let served = served(&cluster.user);
    assert_eq!(served["even"], Vec::from_iter((0..36).step_by(2)));
    assert_eq!(served["odd"], Vec::from_iter((1..36).step_by(2)));
}

#[test]
fn runs_of_one_key_never_overlap_and_keep_their_order_through_kills() {
    runs_keep_their_order_through_kills(&mut Cluster::start(3, "", ""), false);
}

#[test]
fn runs_of_one_key_never_overlap_and_keep_their_order_through_kills_with_a_database() {
    let Some((_postgres, mut cluster)) = Cluster::with_database(3, "") else { return };
    runs_keep_their_order_through_kills(&mut cluster, true);
}

fn further_runs_are_skipped_or_replace_the_oldest(cluster: &Cluster) {
    let (user, [one, other]) = (&cluster.user, [0, 1].map(|agent| cluster.agent(agent)));
    cluster.deploy("app", &workflow("concurrency: {limit: 2, when_full: skip}"), PYTHON);
    cluster.deploy("parent", "steps: [{workflow: app, with: '${ input }'}]", "");
    (0..8).for_each(|number| user.write(&format!("hold-{number}"), ""));
    let first = one.with_key("first").post(RUNS, &input("a", 0)).json(202);
    let second = start(&other, "a", 1);
    for api in [&one, &other] {
        let refused = api.post(RUNS, &input("a", 2)).json(409);
        assert_says(refused["detail"].as_str().unwrap(), &["`concurrency` allows 2"]);
        let error = api.error("parent", &input("a", 2));
        assert_says(error["message"].as_str().unwrap(), &["`app` cannot start", "`concurrency`"]);
        assert_eq!(api.with_key("first").post(RUNS, &input("a", 0)).json(202)["id"], first["id"]);
    }
    one.post(&format!("/v1/runs/{second}/cancel"), &json!({})).json(200);
    let third = start(&other, "a", 3);
    one.post(&format!("/v1/runs/{second}/redrive"), &json!({})).json(409);
    assert_eq!(show(&one, &second, "")["status"], "cancelled");
    [0, 3].into_iter().for_each(|number| release(user, number));
    for run in [first["id"].as_str().unwrap(), &third] {
        assert_eq!(ended(&one, run)["status"], "succeeded");
    }

    cluster.deploy("app", &workflow("concurrency: {limit: 1, when_full: replace}"), PYTHON);
    let oldest = start(&one, "b", 4);
    wait_until_served(user, "b", &[4]);
    let newest = start(&other, "b", 5);
    let replaced = ended(&one, &oldest);
    assert_eq!(replaced["status"], "cancelled");
    assert_eq!(replaced["error"]["message"], "a newer run has replaced it");
    release(user, 5);
    assert_eq!(ended(&one, &newest)["output"], 5);
    let calls = fs::read_to_string(user.path("calls")).unwrap();
    assert!(calls.ends_with("b 4 a\nb 4 tidy\nb 5 a\nb 5 b\nb 5 tidy\n"), "{calls}");
}

#[test]
fn a_full_queue_skips_a_run_or_replaces_the_oldest() {
    further_runs_are_skipped_or_replace_the_oldest(&Cluster::start(2, "", ""));
}

#[test]
fn a_full_queue_skips_a_run_or_replaces_the_oldest_with_a_database() {
    let Some((_postgres, cluster)) = Cluster::with_database(2, "") else { return };
    further_runs_are_skipped_or_replace_the_oldest(&cluster);
}

#[test]
fn children_and_redrives_queue_too_and_a_drain_hands_the_queue_on() {
    let cluster = Cluster::start(3, "", "");
    let user = &cluster.user;
    cluster.deploy("app", &workflow(ONE_FOR_EACH_KEY), PYTHON);
    cluster.deploy("parent", "steps: [{workflow: app, with: '${ input }'}]", "");
    user.write("fail-0", "");
    let failed = cluster.agent(0).run("app", &input("a", 0))["id"].as_str().unwrap().to_owned();
    fs::remove_file(user.path("fail-0")).unwrap();
    let coordinator: usize = failed.split('-').next().unwrap().parse().unwrap();
    let other = cluster.agent((coordinator + 1) % 3);

    user.write("hold-1", "");
    start(&other, "a", 1);
    let parent = other.post("/v1/workflows/parent/runs", &input("a", 2)).json(202);
    let children = format!("/v1/runs?parent={}", parent["id"].as_str().unwrap());
    let child = eventually("the child", || other.get(&children).json(200)["runs"].get(0).cloned());
    // That waits until the child is on record.
    let signal = format!("/v1/runs/{}/signals/unused", child["id"].as_str().unwrap());
    other.post(&signal, &json!({})).json(202);
    other.post(&format!("/v1/runs/{failed}/redrive"), &json!({})).json(202);
    let cancelled = start(&other, "a", 3);
    other.post(&format!("/v1/runs/{cancelled}/cancel"), &json!({})).json(200);

    cluster.api().post(&format!("/v1/nodes/n{coordinator}/drain"), &json!({})).json(202);
    let last = eventually("the next coordinator", || {
        Some(other.post(RUNS, &input("a", 4))).filter(|answer| answer.status != 503)
    });
    let last = last.json(202)["id"].as_str().unwrap().to_owned();
    assert!(!last.starts_with(&format!("{coordinator}-")));
    assert_eq!(other.output("app", &input("b", 5)), 5);
    assert_eq!(served(user)["a"], [0, 1]);
    release(user, 1);
    assert_eq!(ended(&other, &last)["output"], 4);
    assert_eq!(served(user)["a"], [0, 1, 2, 0, 4]);
}

#[test]
fn time_in_the_queue_is_not_the_runs_and_a_run_does_not_wait_for_its_own_ancestor() {
    let cluster = Cluster::start(1, "", "");
    let api = cluster.agent(0);
    cluster.deploy("app", &workflow("concurrency: {limit: 1}"), PYTHON);
    cluster.user.write("hold-0", "");
    start(&api, "a", 0);
    cluster.deploy("app", "concurrency: {limit: 1}\ntimeout: 2s\nsteps: [{value: 1}]", "");
    let run = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| api.run("app", &json!({})));
        eventually("the run", || api.get("/v1/runs").json(200)["runs"].get(1).cloned());
        std::thread::sleep(Duration::from_millis(2500));
        release(&cluster.user, 0);
        waiting.join().unwrap()
    });
    assert!(run["output"] == 1 && run["duration_seconds"].as_f64() < Some(2.0), "{run}");

    let countdown = "concurrency: {limit: 1}
steps:
  - switch:
      - {when: '${ input > 0 }', steps: [{workflow: countdown, with: '${ input - 1 }'}]}
      - steps: [{value: done}]";
    cluster.deploy("countdown", countdown, "");
    assert_eq!(api.output("countdown", &json!(3)), "done");
}

#[test]
fn an_input_that_does_not_fit_or_has_no_key_starts_no_run() {
    let cluster = Cluster::start(1, "", "");
    let api = cluster.agent(0);
    let app = "concurrency: {limit: 1, key: '${ input.customer }'}
input_schema:
  required: [picture]
  properties: {picture: {type: string, format: binary}, width: {type: integer}}
steps: [{value: '${ size(input.picture) }'}]";
    cluster.deploy("app", app, "");
    cluster.deploy("parent", "steps: [{workflow: app, with: {picture: 1}}]", "");
    cluster.user.write("a picture.png", "12345");
    let invoke = |json: &str| {
        let mut command = cluster.levada("invoke app");
        command.args(["--file", "picture=a picture.png", "--input", json]);
        command
    };
    let (_, error) = invoke(r#"{"customer": 1, "width": "wide"}"#).ends_with(2);
    assert_says(&error, &["`input.width` is not of type \"integer\""]);
    let (_, error) = invoke("{}").ends_with(2);
    assert_says(&error, &["`key` of `concurrency`", "input.customer"]);
    assert_says(
        api.post(RUNS, &json!({})).json(400)["detail"].as_str().unwrap(),
        &["lacks \"picture\""],
    );
    let error = api.error("parent", &json!({}));
    assert_says(error["message"].as_str().unwrap(), &["`input.picture` must be a file"]);
    assert_eq!(api.get("/v1/runs?workflow=app").json(200)["runs"], json!([]));
    assert_eq!(invoke(r#"{"customer": 1}"#).ends_with(0).0.trim(), "5");
}
