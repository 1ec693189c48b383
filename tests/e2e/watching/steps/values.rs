//! The arguments, results and traces of single steps.

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, User, assert_says, eventually};
use crate::watching::id_of;

const PYTHON: &str = "
import levada
def echo(x): return x
def make(size): return b'ab' * (size // 2)
def check(x, bad=True):
    if bad: raise ValueError(f'attempt {levada.context().attempt}')
    return x
";

const FUNCTIONS: &str = "functions:
  echo: {handler: main.echo}
  make: {handler: main.make}
  check: {handler: main.check, retry: {attempts: 1}}
";

#[track_caller]
pub(super) fn attempts(api: &Api, run: &Value, step: &str) -> Vec<Value> {
    let answer = api.get(&format!("/v1/runs/{}/steps/{step}", id_of(run))).json(200);
    answer["attempts"].as_array().unwrap().clone()
}

#[track_caller]
pub(super) fn blob(api: &Api, shown: &Value, id: u32) -> Vec<u8> {
    let answer = api.get(&format!("{}/{id}", shown["blobs_url"].as_str().unwrap()));
    assert_eq!(answer.status, 200);
    answer.body
}

#[test]
fn retried_and_tolerated_attempts_are_kept_on_every_node_through_a_kill() {
    let mut cluster = Cluster::start(2, "", "");
    let steps = "steps:
  - {call: make, with: {size: 300000}}
  - foreach: [0, 1, 2]
    as: n
    tolerate: 1
    steps:
      - {call: check, with: {x: '${ [n, make] }', bad: '${ n == 1 }'}, retry: {attempts: 3, backoff: 1ms}}
output: done";
    cluster.deploy("app", &format!("{FUNCTIONS}{steps}"), PYTHON);
    // One of the two has its home where its calls do not run.
    let runs = [0, 1].map(|home| cluster.agent(home).run("app", &json!({})));
    let check = |cluster: &Cluster| {
        for (run, api) in runs.iter().zip([1, 0].map(|number| cluster.agent(number))) {
            assert_eq!(run["status"], "succeeded");
            let found = attempts(&api, run, "check?items=1");
            assert_eq!(found.len(), 3);
            for (attempt, number) in found.iter().zip(1..) {
                assert_eq!(attempt["attempt"], number);
                let trace = attempt["error"]["trace"].as_str().unwrap();
                assert_says(trace, &["in check", &format!("ValueError: attempt {number}")]);
                let expected = json!({"x": [1, {"$blob": "0", "size": 300000}], "bad": true});
                assert_eq!(attempt["arguments"]["value"], expected);
                assert!(blob(&api, &attempt["arguments"], 0) == b"ab".repeat(150_000));
            }
        }
    };
    check(&cluster);
    let copies = ["n0", "n1"].map(|node| cluster.user.path(node).join("arguments").read_dir());
    assert_eq!(copies.into_iter().flatten().flatten().count(), 2, "retries share one copy");
    for number in 0..2 {
        cluster.agents[number] = None;
        cluster.start_agent(number, "");
    }
    eventually("the nodes to reach each other", || {
        let is_whole = |(home, run)| {
            let steps = cluster.agent(home).get(&format!("/v1/runs/{}/steps", id_of(run)));
            steps.json(200)["missing_nodes"] == json!([])
        };
        runs.iter().enumerate().all(is_whole).then_some(())
    });
    check(&cluster);
}

#[test]
fn a_failed_runs_records_give_the_values_of_steps_in_any_block() {
    let steps = "steps:
  - {id: first, call: echo, with: {x: '${ input }'}}
  - id: counted
    loop: 0
    as: count
    while: ${ count < 3 }
    steps:
      - id: row
        foreach: [10, 20]
        as: n
        steps: [{id: inner, call: echo, with: {x: '${ count + n + first }'}}]
      - value: ${ count + row.size() - 1 }
  - id: tried
    try:
      - {id: before, call: echo, with: {x: '${ counted }'}}
      - {id: caught, call: check, with: {x: '${ before }'}}
    catch: [{id: handler, call: echo, with: {x: '${ error.message }'}}]
  - switch: [{when: '${ first > 0 }', steps: [{id: kid, workflow: child, with: {n: '${ tried }'}}]}]
  - {id: last, call: check, with: {x: '${ tried }'}}";
    for durability in ["run", "step"] {
        let user = User::new();
        user.workflow("app", &format!("durability: {durability}\n{FUNCTIONS}{steps}"), PYTHON);
        user.workflow("child", "steps: [{value: '${ [input.n] }'}]", "");
        let (_dev, api) = user.dev("app child");
        let run = api.run("app", &json!(100));
        let expected = [
            ("first", json!({"x": 100}), json!(100)),
            ("inner?items=1&turns=2", json!({"x": 122}), json!(122)),
            ("before", json!({"x": 3}), json!(3)),
            ("caught", json!({"x": 3}), json!(null)),
            ("handler", json!({"x": "attempt 1"}), json!("attempt 1")),
            ("kid", json!({"n": "attempt 1"}), json!(["attempt 1"])),
            ("last", json!({"x": "attempt 1"}), json!(null)),
        ];
        for (step, arguments, result) in expected {
            let [attempt] = &attempts(&api, &run, step)[..] else { panic!("{step}") };
            let found = [&attempt["arguments"]["value"], &attempt["result"]["value"]];
            assert_eq!(found, [&arguments, &result], "{step} under {durability}");
        }
        let (shown, _) = user.levada("show --step inner[0](1)").arg(id_of(&run)).ends_with(0);
        assert_says(&shown, &["arguments  {\"x\":111}\n  result     111"]);
        for (query, status) in
            [("inner?items=2&turns=0", 404), ("none", 404), ("inner?turns=x", 400)]
        {
            api.get(&format!("/v1/runs/{}/steps/{query}", id_of(&run))).json(status);
        }
    }
}

#[test]
fn a_result_that_a_redrive_has_moved_is_not_shown_as_an_earlier_attempts() {
    let cluster = Cluster::start(1, "", "");
    let yaml = |list| {
        let each = "as: n, steps: [{call: echo, with: {x: '${ n }'}}]";
        format!("{FUNCTIONS}steps: [{{foreach: {list}, {each}}}, {{call: check, with: {{x: 0}}}}]")
    };
    cluster.deploy("app", &yaml("[a, b]"), PYTHON);
    let run = cluster.agent(0).run("app", &json!({}));
    cluster.deploy("app", &yaml("[b]"), PYTHON);
    let values = || {
        let found = attempts(&cluster.agent(0), &run, "echo?items=0").into_iter();
        Vec::from_iter(found.map(|it| json!([it["attempt"], it["redrive"], it["result"]["value"]])))
    };
    assert_eq!(values(), [json!([1, 0, "a"])], "its version is no longer deployed");
    cluster.levada("redrive --latest").arg(id_of(&run)).ends_with(1);
    assert_eq!(values(), [json!([1, 0, null]), json!([null, 1, "b"])]);
}

#[test]
fn arguments_past_a_limit_are_a_preview_unless_the_records_give_them() {
    let cluster = Cluster::start(1, "", "--failures-size 1Mi");
    let steps = "steps:
  - {call: make, with: {size: '${ input.size }'}}
  - try: [{call: check, with: {x: '${ [make, input.text] }'}}]
    catch: [{switch: [{when: '${ input.fail }', steps: [{fail: '${ error }'}]}]}]
output: done";
    cluster.deploy("app", &format!("durability: step\n{FUNCTIONS}{steps}"), PYTHON);
    let api = cluster.agent(0);
    let run = |size: u32, text: &str, fail| {
        api.run("app", &json!({"size": size, "text": text, "fail": fail}))
    };
    let arguments = |run: &Value| attempts(&api, run, "check")[0]["arguments"].clone();

    let caught = run(2_000_000, "x", false);
    let preview = arguments(&caught);
    assert_eq!(preview["value"], json!({"x": ["[2000000 bytes cut]", "x"]}));
    assert_eq!((&preview["complete"], &preview["url"]), (&json!(false), &json!(null)));
    let (shown, _) = cluster.levada("show --step check").arg(id_of(&caught)).ends_with(0);
    assert_says(&shown, &["a preview of 1.91 MiB; the whole is not on record"]);
    let refusal = cluster.levada("call app check --step check --from").arg(id_of(&caught)).fails(1);
    assert_says(&refusal, &["only a preview"]);
    assert_eq!(blob(&api, &arguments(&run(2_000_000, "x", true)), 0).len(), 2_000_000);

    let text = "y".repeat(1_500_000);
    let long = arguments(&run(2, &text, true));
    assert_says(long["value"]["x"][1].as_str().unwrap(), &["y [1499800 characters cut] y"]);
    assert!(api.get(long["url"].as_str().unwrap()).json(200)["value"]["x"][1] == text);

    // Each of these is kept whole, until the later ones push it out.
    let runs = [(); 4].map(|()| {
        let run = run(300_000, "x", false);
        assert_eq!(arguments(&run)["complete"], true);
        run
    });
    let (shown, warned) = cluster.levada("show --step check").arg(id_of(&runs[0])).ends_with(0);
    assert_says(&shown, &["[300000 bytes cut]", "ValueError: attempt 1"]);
    assert_says(&warned, &["node n0 dropped arguments or traces", "--failures-size"]);
}

#[test]
fn a_storm_of_failures_keeps_to_its_share_of_the_disk_and_frees_the_store() {
    let cluster = Cluster::start(1, "", "--failures-size 4Mi");
    let steps = "steps:
  - {call: make, with: {size: 200000}}
  - {foreach: '${ input }', as: n, tolerate: 100%, steps: [{call: check, with: {x: '${ [n, make] }'}}]}
output: done";
    cluster.deploy("app", &format!("{FUNCTIONS}{steps}"), PYTHON);
    let api = cluster.agent(0);
    let run = api.run("app", &json!(Vec::from_iter(0..1500)));
    assert_eq!(run["status"], "succeeded");
    let answer = api.get(&format!("/v1/runs/{}/steps/check?items=0", id_of(&run))).json(200);
    assert_eq!(answer["attempts"][0]["error"]["message"], "attempt 1");
    assert_says(&answer["dropped"].to_string(), &["retention"]);
    let files = ["failures", "arguments"].map(|name| cluster.user.path("n0").join(name));
    let files = files.into_iter().flat_map(|dir| dir.read_dir().unwrap()).flatten();
    let bytes: u64 = files.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    assert!((1 << 20..=(4 << 20) + 1000).contains(&bytes), "{bytes}");
    eventually("an empty store", || (api.metric("store_bytes", &[]) == 0.0).then_some(()));
}

#[test]
fn a_run_that_keeps_no_failures_still_shows_its_own() {
    let cluster = Cluster::start(1, "", "--failures-size 0");
    cluster.deploy("app", &format!("{FUNCTIONS}steps: [{{call: check, with: {{x: 7}}}}]"), PYTHON);
    let run = cluster.agent(0).run("app", &json!({}));
    let (shown, _) = cluster.levada("show --step check").arg(id_of(&run)).ends_with(0);
    assert_says(&shown, &["{\"x\":7}", "Traceback"]);
    assert!(!cluster.user.path("n0/failures").exists());
}

#[test]
fn a_timeout_and_a_crash_are_kept_too_also_in_a_run_that_touches_no_disk() {
    let cluster = Cluster::start(1, "", "");
    let yaml = "durability: none
functions: {f: {handler: main.f, timeout: 3s, retry: {attempts: 3, backoff: 1ms, errors: [crashed, timeout]}}}
steps: [{call: f, with: {text: '${ input }'}}]";
    let python = "
import os, time, levada
def f(text):
    if levada.context().attempt == 1:
        print('last words', flush=True)
        os._exit(3)
    if levada.context().attempt == 2:
        time.sleep(60)";
    cluster.deploy("app", yaml, python);
    let (api, text) = (cluster.agent(0), "x".repeat(100_000));
    let found = attempts(&api, &api.run("app", &json!(text)), "f");
    let [crashed, timed_out, succeeded] = &found[..] else { panic!("{}", found.len()) };
    for (attempt, kind) in [(crashed, "crashed"), (timed_out, "timeout")] {
        assert!(attempt["error"]["kind"] == kind && attempt["arguments"]["value"]["text"] == text);
    }
    assert_says(crashed["error"]["trace"].as_str().unwrap(), &["last words"]);
    assert_eq!(json!([succeeded["status"], succeeded["arguments"]]), json!(["succeeded", null]));
    assert!(["n0/failures", "n0/arguments"].iter().all(|it| !cluster.user.path(it).exists()));
}

#[test]
fn a_run_says_what_it_waits_for() {
    let user = User::new();
    let yaml = "steps: [{foreach: [a], as: n, steps: [{id: ask, wait: 'ok-${ n }', timeout: 1h}]}]";
    user.workflow("app", yaml, "");
    let (_dev, api) = user.dev("app");
    let run = api.post("/v1/workflows/app/runs", &json!({})).json(202);
    let path = format!("/v1/runs/{}", id_of(&run));
    let wait = eventually("the wait", || api.get(&path).json(200)["waiting_for"].get(0).cloned());
    assert_eq!(json!([wait["step"], wait["items"], wait["signal"]]), json!(["ask", [0], "ok-a"]));
    assert_eq!(api.get("/v1/runs").json(200)["runs"][0]["waiting_for"], json!([wait]));
    let (shown, _) = user.levada("show").arg(id_of(&run)).ends_with(0);
    let waits =
        format!("for the signal `ok-a` in ask[0], until {}", wait["until"].as_str().unwrap());
    assert_says(&shown, &[&waits, &format!("levada signal {} ok-a", id_of(&run))]);
    user.levada("signal").args([id_of(&run), "ok-a"]).ends_with(0);
    assert_eq!(api.get(&format!("{path}?wait=true")).json(200)["waiting_for"], json!([]));
}
