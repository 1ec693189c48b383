//! Commands that could lose or break runs: `drain`, `secret delete` and `delete`.

use std::fs::File;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, assert_says, eventually};

/// Waits for a signal, and then calls a function that fails unless the payload is true.
const WAITING: &str = "
durability: step
functions: {f: {handler: main.f}}
steps:
  - {id: go, wait: go}
  - {call: f, with: {works: '${ go }'}}";

const PYTHON: &str = "
import os
def f(works):
    assert works or os.path.exists('../mended')
    return os.environ.get('WORD')";

fn start(api: &Api) -> String {
    api.post("/v1/workflows/app/runs", &json!({})).json(202)["id"].as_str().unwrap().to_owned()
}

/// Signals the run, and returns it once it has ended.
fn finish(api: &Api, run: &str, works: bool) -> Value {
    api.post(&format!("/v1/runs/{run}/signals/go"), &json!(works)).json(202);
    api.get(&format!("/v1/runs/{run}?wait=true")).json(200)
}

fn delete(api: &Api, path: &str) -> u16 {
    api.send("DELETE", path, "text/plain", b"").status
}

fn node_count(cluster: &Cluster) -> usize {
    cluster.api().agents().len()
}

#[test]
fn a_node_that_is_down_is_not_called_drained_or_removed_unasked() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("app", WAITING, PYTHON);
    let run = start(&cluster.agent(1));
    cluster.agents[1] = None;
    cluster.wait_for_status(1, "down");

    assert_says(&cluster.levada("drain n1").fails(1), &["n1 is down"]);
    assert_says(&cluster.levada("drain n1 --remove").fails(1), &["only copy", "--lose-runs"]);
    assert_says(&cluster.levada("drain n1 --lose-runs").fails(2), &["--remove"]);
    assert_eq!(
        cluster.agent(0).post("/v1/nodes/n1/drain", &Value::Null).json(202),
        json!({"name": "n1", "drained": false, "up": false, "waiting_for": ["its agent to start again"]})
    );
    assert_eq!(delete(&cluster.agent(0), "/v1/nodes/n1"), 409);
    assert_eq!(delete(&cluster.agent(0), "/v1/nodes/n1?lose_runs=perhaps"), 400);

    cluster.levada("drain n1 --undo").ends_with(0);
    cluster.start_agent(1, "");
    assert_eq!(finish(&cluster.agent(1), &run, true)["status"], "succeeded");

    cluster.agents[1] = None;
    assert_eq!(delete(&cluster.agent(0), "/v1/nodes/n1?lose_runs=true"), 204);
    assert_eq!(node_count(&cluster), 1);
    assert_says(&cluster.agent_command(1, "").fails(1), &["was removed", "keep its data folder"]);
}

#[test]
fn drain_says_what_it_waits_for_and_removal_spares_runs_that_can_be_redriven() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("app", WAITING, PYTHON);
    let (home, run) = (cluster.agent(1), start(&cluster.agent(1)));
    assert_eq!(delete(&cluster.api(), "/v1/nodes/n1"), 409);

    let mut drain = cluster.user.spawn(&mut cluster.levada("drain n1 --remove"));
    drain.wait_for(&format!("n1 is waiting for its run {run} to end"));
    assert_eq!(delete(&cluster.api(), "/v1/nodes/n1"), 409);
    assert_eq!(finish(&home, &run, false)["status"], "failed");
    assert_eq!(drain.wait().code(), Some(1));
    assert_says(&drain.log(), &[&format!("failed or cancelled run {run}"), "--lose-runs"]);

    cluster.levada("drain n1 --undo").ends_with(0);
    cluster.user.write("mended", "");
    cluster.levada(&format!("redrive {run}")).ends_with(0);

    // A node that was drained can be stopped before it is removed.
    assert_says(&cluster.levada("drain n1").ends_with(0).1, &["n1 is drained"]);
    cluster.agents[1] = None;
    cluster.controller = None;
    cluster.start_controller();
    cluster.wait_for_status(1, "down");
    assert_says(&cluster.levada("drain n1 --remove").ends_with(0).1, &["n1 is removed"]);
    assert_eq!(node_count(&cluster), 1);
}

#[test]
fn a_node_that_is_removed_with_its_runs_hands_its_keys_on_first() {
    let cluster = Cluster::start(2, "", "");
    cluster.deploy("app", WAITING, PYTHON);
    let run = start(&cluster.agent(0).with_key("once"));
    let coordinator = usize::from(run.starts_with('1'));
    cluster.levada(&format!("drain n{coordinator} --remove --lose-runs")).ends_with(0);
    let repeat =
        cluster.agent(1 - coordinator).with_key("once").post("/v1/workflows/app/runs", &json!({}));
    assert_says(repeat.json(410)["detail"].as_str().unwrap(), &[&run]);
}

#[test]
fn a_secret_is_not_deleted_while_a_workflow_or_a_run_needs_it() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.user.write("word", "sesame");
    let set = |cluster: &Cluster, name: &str| {
        let word = File::open(cluster.user.path("word")).unwrap();
        cluster.levada("secret set").arg(name).stdin(word).ends_with(0);
    };
    let refusal = |cluster: &Cluster| cluster.levada("secret delete WORD").fails(1);
    set(&cluster, "WORD");
    set(&cluster, "SPARE");
    cluster.deploy("app", &WAITING.replace("main.f", "main.f, secrets: [WORD]"), PYTHON);
    assert_says(&refusal(&cluster), &["workflow `app` lists it", "--force"]);
    assert_eq!(delete(&cluster.agent(0), "/v1/secrets/WORD"), 409);

    // Only the run still has the version that lists the secret.
    let (home, run) = (cluster.agent(1), start(&cluster.agent(1)));
    cluster.levada("delete app").ends_with(0);
    assert_says(&refusal(&cluster), &[&format!("the unfinished run {run}")]);
    cluster.levada("secret delete SPARE").ends_with(0);
    assert_eq!(finish(&home, &run, false)["status"], "failed");

    cluster.agents[1] = None;
    assert_says(&refusal(&cluster), &["node n1 does not answer"]);
    cluster.start_agent(1, "");
    eventually("the node's answer", || {
        refusal(&cluster).contains(&format!("a redrive of run {run}")).then_some(())
    });
    cluster.user.write("mended", "");
    assert_eq!(cluster.levada(&format!("redrive {run}")).json(), "sesame");
    cluster.levada("secret delete WORD").ends_with(0);

    set(&cluster, "WORD");
    cluster.deploy("app", &WAITING.replace("main.f", "main.f, secrets: [WORD]"), PYTHON);
    assert_eq!(delete(&cluster.agent(0), "/v1/secrets/WORD?force=true"), 204);
    assert_eq!(cluster.api().get("/v1/secrets").json(200), json!({"secrets": []}));
}

/// Runs a command whose stdin is a terminal on which a line has been typed.
const ON_A_TERMINAL: &str = r"
import os, subprocess, sys
keyboard, terminal = os.openpty()
os.write(keyboard, sys.argv[1].encode() + b'\n')
sys.exit(subprocess.call(sys.argv[2:], stdin=terminal))";

#[test]
fn delete_asks_on_a_terminal() {
    let cluster = Cluster::start(1, "", "");
    let typing = |line: &str, arguments: &str| {
        let (levada, mut python) = (cluster.levada(arguments), cluster.user.command("python3"));
        python.args(["-c", ON_A_TERMINAL, line]).arg(levada.get_program()).args(levada.get_args());
        python.envs(levada.get_envs().filter_map(|(name, value)| Some((name, value?))));
        python
    };
    let is_deployed = || cluster.api().get("/v1/workflows/app/plan").status == 200;
    cluster.deploy("app", WAITING, PYTHON);
    for line in ["", "n"] {
        assert_says(&typing(line, "delete app").fails(1), &["[y/N]", "`app` is not deleted"]);
        assert!(is_deployed());
    }
    for (line, arguments) in [("y", "delete app"), ("n", "delete app --yes")] {
        cluster.deploy("app", WAITING, PYTHON);
        typing(line, arguments).ends_with(0);
        assert!(!is_deployed());
    }
}
