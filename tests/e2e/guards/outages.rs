//! containerd restarts or stalls. No function here has a `retry`, so one failure would show.

use std::time::Duration;

use levada_rig::Containerd;
use serde_json::{Value, json};

use crate::harness::{Api, Daemon, Finish, User, assert_says, eventually};

/// The network is the host's, since the function calls the test's server on the loopback.
const YAML: &str = "
functions:
  f: {handler: main.f, memory: 64Mi, network: host, grace: 10ms, max_instances: 1}
steps: [{call: f, with: {how: '${ input }'}}]
";

/// `hold PORT` runs until the test's server hangs up.
const PYTHON: &str = "
import levada, os, socket
def f(how):
    if how.startswith('hold'): socket.create_connection(('127.0.0.1', int(how[5:]))).recv(1)
    if how == 'grow': b'x' * (200 << 20)
    if how == 'exit': os._exit(3)
    if how == 'hang': sum(range(10 ** 11))
    return levada.context().attempt
";

fn serve(user: &User) -> (Daemon, Api) {
    user.workflow("running", YAML, PYTHON);
    user.workflow("cold", YAML, PYTHON);
    user.workflow("grows", YAML, PYTHON);
    user.workflow("hangs", &YAML.replace("grace", "timeout: 3s, grace"), PYTHON);
    user.dev("running cold grows hangs --runtime containerd")
}

fn begin(api: &Api, workflow: &str, how: &str) -> String {
    let run = api.post(&format!("/v1/workflows/{workflow}/runs"), &json!(how)).json(202);
    format!("/v1/runs/{}", run["id"].as_str().unwrap())
}

fn ended(api: &Api, run: &str) -> Value {
    api.get(&format!("{run}?wait=true")).json(200)
}

fn make_cold(api: &Api, workflow: &str) {
    assert_says(api.error(workflow, &json!("exit"))["message"].as_str().unwrap(), &["instance"]);
    let label = format!("\"{workflow}\"");
    eventually("its removal", || (api.metric("instances", &[&label]) == 0.0).then_some(()));
}

/// The host's id of the one instance of a workflow.
fn instance_of(containerd: &Containerd, workflow: &str) -> String {
    let tasks = containerd.ctr(&["tasks", "list"]);
    let task = tasks.lines().find(|line| line.starts_with(&format!("levada-{workflow}-")));
    task.unwrap().split_whitespace().nth(1).unwrap().to_owned()
}

fn an_outage_fails_nothing(begin_outage: &str, end_outage: impl Fn(&mut Containerd)) {
    let Some(mut containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    let (dev, api) = serve(&user);
    make_cold(&api, "cold");
    for workflow in ["grows", "hangs"] {
        assert_eq!(api.output(workflow, &json!("well")), 1);
    }
    let hanging = format!("/proc/{}", instance_of(&containerd, "hangs"));
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let hold = format!("hold {}", server.local_addr().unwrap().port());
    let (first, first_call) = (begin(&api, "running", &hold), server.accept().unwrap());

    containerd.signal(begin_outage);
    let cold = begin(&api, "cold", "well");
    drop(first_call);
    assert_eq!(ended(&api, &first)["output"], 1);
    let (second, second_call) = (begin(&api, "running", &hold), server.accept().unwrap());
    let hangs = begin(&api, "hangs", "hang");
    assert_eq!(api.error("grows", &json!("grow"))["kind"], "out_of_memory");
    assert_eq!(ended(&api, &hangs)["error"]["kind"], "timeout");
    eventually("its instance's end", || (!std::fs::exists(&hanging).unwrap()).then_some(()));
    assert_eq!(api.get(&cold).json(200)["status"], "running");

    end_outage(&mut containerd);
    assert_eq!(ended(&api, &cold)["output"], 1);
    drop(second_call);
    assert_eq!(ended(&api, &second)["output"], 1);
    assert_eq!(api.output("grows", &json!("well")), 1);
    ["running", "cold", "grows"].into_iter().for_each(|workflow| make_cold(&api, workflow));
    // By the agent, which still runs, and not by the janitor.
    let is_clean = || containerd.leftovers().is_empty() && containerd.traces().is_empty();
    eventually("the containers' removal", || is_clean().then_some(()));
    drop(dev);
    eventually("the janitor", || user.left_nothing().then_some(()));
}

#[test]
fn a_restart_of_containerd_fails_nothing() {
    an_outage_fails_nothing("KILL", Containerd::start_again);
}

#[test]
fn a_stall_of_containerd_fails_nothing() {
    an_outage_fails_nothing("STOP", |containerd| containerd.signal("CONT"));
}

#[test]
fn a_start_waits_for_containerd_until_its_timeout_but_not_for_a_missing_image() {
    let Some(mut containerd) = Containerd::start() else { return };
    let user = User::with(&containerd);
    let registry = containerd.image().split('/').next().unwrap();
    let missing = format!("image: '{registry}/missing', start_timeout: 1h, grace");
    user.workflow("lost", &YAML.replace("grace", &missing), PYTHON);
    let mut lost = user.spawn(&mut user.levada("run lost --runtime containerd"));
    assert_eq!(lost.wait().code(), Some(1));
    assert_says(&lost.log(), &["cannot pull", "missing"]);

    // So that the pull is not part of the short timeout.
    user.workflow("brief", YAML, PYTHON);
    assert_eq!(user.levada("run brief --runtime containerd --input \"well\"").json(), 1);
    let patience = Duration::from_secs(8);
    user.workflow(
        "brief",
        &YAML.replace("grace", &format!("start_timeout: {patience:?}, grace")),
        PYTHON,
    );
    let (dev, api) = user.dev("brief --runtime containerd");
    make_cold(&api, "brief");
    containerd.signal("TERM");
    let error = api.error("brief", &json!("well"));
    assert_says(error["message"].as_str().unwrap(), &["`start_timeout`", "containerd does not"]);
    containerd.start_again();
    assert_eq!(api.output("brief", &json!("well")), 1);
    drop(dev);
    eventually("the janitor", || user.left_nothing().then_some(()));
}
