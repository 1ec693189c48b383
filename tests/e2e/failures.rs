use levada_rig::Containerd;
use serde_json::json;

use crate::harness::{Finish, User, assert_says, eventually};

const YAML: &str = "
functions:
  act: {handler: main.act, timeout: 5s, grace: 100ms, memory: 64Mi}
steps:
  - {id: risky, call: act, with: '${ input }'}
";

const PYTHON: &str = r#"
import ctypes, os, sys, time

def act(how):
    if how == "raise":
        raise KeyError("no such customer")
    if how == "hang":
        time.sleep(1000)
    if how == "exit":
        print("last words")
        sys.exit(3)
    if how == "segfault":
        ctypes.string_at(0)
    if how == "grow":
        return len(b"x" * (200 << 20))
    return {"range": range(1), "nan": float("nan"), "huge": 1 << 64}.get(how, "fine")
"#;

fn each_failure_names_its_step_and_cause(user: &User, options: &str, more: &[(&str, &str, &str)]) {
    user.workflow("acts", YAML, PYTHON);
    let (_dev, api) = user.dev(&format!("acts {options}"));
    let everywhere = [
        ("raise", "exception", "no such customer"),
        ("hang", "timeout", "`timeout` of 5s"),
        ("exit", "crashed", "exited with status 3"),
        ("segfault", "crashed", "SIGSEGV"),
        ("range", "exception", "range"),
        ("nan", "exception", "NaN"),
        ("huge", "exception", "64 bits"),
    ];
    for (how, kind, cause) in everywhere.iter().chain(more) {
        let error = api.error("acts", &json!({"how": how}));
        assert_eq!((&error["step"], &error["kind"]), (&json!("risky"), &json!(kind)), "{error}");
        assert_says(error["message"].as_str().unwrap(), &[cause]);
        assert_eq!(api.output("acts", &json!({"how": "well"})), "fine", "after {how}");
    }
    let raised = api.error("acts", &json!({"how": "raise"}));
    assert_eq!(raised["type"], "KeyError");
    assert_says(raised["trace"].as_str().unwrap(), &["main.py\", line 6"]);
    assert_says(
        api.error("acts", &json!({"how": "exit"}))["trace"].as_str().unwrap(),
        &["last words"],
    );
    assert_says(api.error("acts", &json!({"who": 1}))["message"].as_str().unwrap(), &["who"]);
}

#[test]
fn failures_in_processes() {
    each_failure_names_its_step_and_cause(&User::new(), "--nodes 2", &[]);
}

#[test]
fn failures_in_containers() {
    let Some(containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    let more = [("grow", "out_of_memory", "64 MiB")];
    each_failure_names_its_step_and_cause(&user, "--runtime containerd", &more);
    eventually("the janitor", || user.left_nothing().then_some(()));
}

#[test]
fn a_failure_at_import_names_its_cause_and_the_next_run_tries_again() {
    let user = User::new();
    let python = "
import os, time
state = open('../state').read()
if state == 'exit': os._exit(9)
if state == 'hang': time.sleep(1000)
if state == 'raise': import no_such_package
def f(): return 1
";
    let yaml = "functions: {f: {handler: main.f, start_timeout: 10s}}\nsteps: [{call: f}]";
    user.workflow("late", yaml, python);
    for (state, cause) in
        [("raise", "no_such_package"), ("exit", "status 9"), ("hang", "start_timeout")]
    {
        user.write("state", state);
        assert_says(
            &user.levada("run late").fails(1),
            &["step `f`", "cannot load `main.f`", cause],
        );
    }

    let python =
        python.replace("def f(): return 1", "def f(die): return os._exit(1) if die else 1");
    user.workflow("late", &yaml.replace("call: f", "call: f, with: '${ input }'"), &python);
    user.write("state", "fine");
    let (_dev, api) = user.dev("late");
    assert_eq!(api.error("late", &json!({"die": true}))["kind"], "crashed");
    user.write("state", "raise");
    assert_eq!(api.error("late", &json!({"die": false}))["type"], "ModuleNotFoundError");
    user.write("state", "fine");
    assert_eq!(api.output("late", &json!({"die": false})), 1);
}

#[test]
fn a_retry_keeps_its_call_id() {
    let user = User::new();
    let python = "
import levada, os
def f():
    context = levada.context()
    print(context.call_id, file=open('../calls', 'a'), flush=True)
    if context.attempt == 1: raise TimeoutError()
    if context.attempt == 2: os._exit(1)
    return [context.step, context.attempt, len(set(open('../calls')))]
";
    let yaml = "functions: {f: {handler: main.f, retry: {attempts: 3, errors: [OSError, crashed]}}}
steps: [{call: f}]";
    user.workflow("again", yaml, python);
    assert_eq!(user.levada("run again").json(), json!(["f", 3, 1]));
}

#[test]
fn a_failure_ends_its_siblings_on_other_nodes() {
    let user = User::new();
    let python = "
import os, time
def slow():
    try:
        open('../began', 'w')
        time.sleep(1000)
    finally: time.sleep(1000)
def bad():
    while not os.path.exists('../began'): time.sleep(0.01)
    raise ValueError('bad')
";
    let yaml = "functions: {slow: {handler: main.slow}, bad: {handler: main.bad}}
steps: [{parallel: [{call: slow}, {call: bad}]}]";
    user.workflow("pair", yaml, python);
    let (_dev, api) = user.dev("pair --nodes 2");
    assert_eq!(api.error("pair", &json!({}))["step"], "bad");
    let left = || api.total("instances", &["\"slow\""]) + api.total("engine_entries", &[]);
    eventually("the sibling's end", || (left() == 0.0).then_some(()));
}

#[test]
fn an_instance_that_dies_while_idle_fails_no_run() {
    let user = User::new();
    user.workflow("acts", YAML, PYTHON);
    let (_dev, api) = user.dev("acts");
    for _ in 0..3 {
        assert_eq!(api.output("acts", &json!({"how": "well"})), "fine");
        for pid in user.instances().into_iter().filter_map(rustix::process::Pid::from_raw) {
            rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
        }
        eventually("its death", || (api.metric("instances", &[]) == 0.0).then_some(()));
    }
}

#[test]
fn a_function_may_print_20_mb() {
    let user = User::new();
    let python = "
def f():
    for _ in range(100_000): print('x' * 99)
    print('x' * 10_100_000, end='')
    return 'done'
";
    user.workflow("loud", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let (stdout, stderr) = user.levada("run loud").ends_with(0);
    assert_eq!((stdout.as_str(), stderr.matches('x').count()), ("\"done\"\n", 20_000_000));
}

#[test]
fn a_call_whose_arguments_kill_its_instance_is_not_tried_for_ever() {
    let user = User::new();
    let python = "
import resource
def make(): return [bytes([n]) * 70_000 for n in range(200)]
def take(all): pass
";
    let yaml = "functions: {make: {handler: main.make}, take: {handler: tight.take}}
steps: [{call: make}, {call: take, with: {all: '${ make }'}}]";
    user.workflow("choke", yaml, python);
    user.write(
        "choke/tight.py",
        format!("{python}resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))"),
    );
    assert_says(&user.levada("run choke").fails(1), &["step `take` failed (crashed)"]);
}

#[test]
fn run_waits_out_the_grace_of_a_call_that_timed_out() {
    let user = User::new();
    let python = "import time\ndef f():\n    time.sleep(1)\n    print('tidied up')";
    user.workflow(
        "slow",
        "functions: {f: {handler: main.f, timeout: 100ms, grace: 1m}}\nsteps: [{call: f}]",
        python,
    );
    assert_says(&user.levada("run slow").fails(1), &["(timeout)", "tidied up"]);
}
