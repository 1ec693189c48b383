//! `try`, `catch` and `finally`.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{PYTHON, calls, ended, names_called, remove, start, wait_for_calls};
use crate::harness::{Cluster, Finish, User, assert_says, eventually};

/// Each letter is a step that passes on `error`, where there is one.
fn workflow(settings: &str, steps: &str) -> String {
    let mut yaml = format!(
        "{settings}\nfunctions: {{f: {{handler: main.step, grace: 200ms}}}}\nsteps: {steps}"
    );
    for (name, data) in
        [('A', "input"), ('B', "input"), ('C', "error"), ('D', "input"), ('F', "error")]
    {
        let id = name.to_ascii_lowercase();
        let call = format!("{{id: {id}, call: f, with: {{name: {id}, data: '${{ {data} }}'}}}}");
        yaml = yaml.replace(name, &call);
    }
    yaml
}

#[test]
fn catch_sees_the_error_and_can_raise_it_again() {
    let user = User::new();
    user.write("fail-a", "");
    let nested = "[{foreach: [0], as: n, steps: [{try: [A, B], catch: [C]}]}]";
    user.workflow("caught", &workflow("", nested), PYTHON);
    user.workflow("again", &workflow("", "[{try: [A], catch: [{fail: '${ error }'}]}, B]"), PYTHON);
    let (_dev, api) = user.dev("caught again --nodes 3");
    let mut error = api.output("caught", &json!(1))[0].take();
    assert_says(error["trace"].take().as_str().unwrap(), &["raise ValueError(name)"]);
    let expected = json!({
        "kind": "exception", "type": "ValueError", "message": "a", "data": null,
        "step": "a", "items": [0], "attempts": 1, "trace": null,
    });
    assert_eq!(error, expected);
    let again = api.error("again", &json!(1));
    assert_eq!(["kind", "type", "step"].map(|key| &again[key]), ["exception", "ValueError", "a"]);
    assert_eq!(names_called(&user), "aca");
}

#[test]
fn finally_runs_after_success_a_failure_a_timeout_and_a_cancel() {
    const PYTHON: &str = r#"
import os, time

def work(how):
    with open("../pid", "w") as pid:
        pid.write(str(os.getpid()))
    if how == "fail":
        raise ValueError
    try:
        time.sleep(0 if how == "succeed" else 600)
    except BaseException:
        time.sleep(600)
    return how

def is_alive(pid):
    """One that has ended may wait a moment to be reaped."""
    try:
        return "State:\tZ" not in open(f"/proc/{pid}/status").read()
    except OSError:
        return False

def tidy(error):
    pid = open("../pid").read()
    with open("../tidied", "w") as tidied:
        print(error and error["kind"], is_alive(pid), file=tidied)
"#;
    let yaml = "timeout: 8s
functions: {work: {handler: main.work, grace: 300ms, min_instances: 1}, tidy: {handler: main.tidy}}
steps:
  - try: [{call: work, with: {how: '${ input }'}}]
    catch: [{fail: caught}]
    finally: [{call: tidy, with: {error: '${ error }'}}]";
    let user = User::new();
    user.workflow("job", yaml, PYTHON);
    let (_dev, api) = user.dev("job --nodes 3");
    let tidied = || std::fs::read_to_string(user.path("tidied")).unwrap();
    assert_eq!(api.output("job", &json!("succeed")), "succeed");
    assert_eq!(tidied(), "None True\n");
    assert_eq!(api.error("job", &json!("fail"))["message"], "caught");
    assert_eq!(tidied(), "failed True\n");
    assert_eq!(api.error("job", &json!("hang"))["kind"], "timeout");
    assert_eq!(tidied(), "timeout False\n");

    remove(&user, "pid");
    let run = start(&api, "job", &json!("hang"));
    eventually("the call", || std::fs::read(user.path("pid")).ok().filter(|pid| !pid.is_empty()));
    let cancelled = api.post(&format!("/v1/runs/{run}/cancel"), &Value::Null).json(200);
    assert_eq!(cancelled["status"], "cancelled");
    assert_eq!(tidied(), "cancelled False\n");
    eventually("no state", || (api.total("engine_entries", &[]) == 0.0).then_some(()));
}

#[test]
fn a_finally_that_a_crash_cuts_short_runs_again_and_force_ends_one_that_hangs() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy(
        "job",
        &workflow("durability: step", "[{try: [A, B], finally: [F]}, D]"),
        PYTHON,
    );
    ["hold-b", "hold-f"].iter().for_each(|file| cluster.user.write(file, ""));
    let run = start(&cluster.agent(0), "job", &json!(1));
    wait_for_calls(&cluster.user, "ab");
    let _cancel = cluster.user.spawn(cluster.levada("cancel").arg(&run));
    wait_for_calls(&cluster.user, "abf");
    cluster.agents[0].take().unwrap().signal(Signal::KILL);
    cluster.start_agent(0, "");
    wait_for_calls(&cluster.user, "abff");
    cluster.levada("cancel --force").arg(&run).ends_with(0);
    assert_eq!(ended(&cluster.agent(0), &run)["status"], "cancelled");
    assert_eq!(names_called(&cluster.user), "abff");
}

#[test]
fn a_redrive_begins_a_try_anew_if_its_handler_ran_and_a_recovery_does_not() {
    let mut cluster = Cluster::start(2, "", "");
    let steps = "[D, {try: [A, B], catch: [C, {fail: '${ error }'}]}]";
    cluster.deploy("order", &workflow("durability: step", steps), PYTHON);
    ["fail-b", "hold-c"].iter().for_each(|file| cluster.user.write(file, ""));
    let run = start(&cluster.agent(0), "order", &json!(1));
    wait_for_calls(&cluster.user, "dabc");
    cluster.agents[0] = None;
    remove(&cluster.user, "fail-b");
    cluster.start_agent(0, "");
    wait_for_calls(&cluster.user, "dabcc");
    remove(&cluster.user, "hold-c");
    assert_eq!(ended(&cluster.agent(0), &run)["error"]["step"], "b");

    assert_eq!(cluster.levada("redrive").arg(&run).json(), 1);
    assert_eq!(names_called(&cluster.user), "dabccab");
    let ids: Vec<String> = calls(&cluster.user).into_iter().map(|call| call.id).collect();
    assert!(ids[3] == ids[4] && ids[1] != ids[5], "{ids:?}");
}
