//! Secrets in inputs, arguments, results and traces.

use std::fs;

use serde_json::{Value, json};

use super::values::{attempts, blob};
use crate::harness::{Api, Cluster, Finish, assert_says, eventually};
use crate::watching::id_of;

/// Whatever escapes it, `ZQZ` stays as it is.
const SECRET: &str = "ZQZ\"é\\ZQZ";

/// `leak` has the secret and returns it. `use` does not list it, and prints and raises it.
const YAML: &str = "
functions:
  leak: {handler: main.leak, secrets: [KEY]}
  use: {handler: main.use, retry: {attempts: 1}}
steps:
  - call: leak
  - {id: kid, workflow: child, with: {got: '${ leak.text }'}}
  - {call: use, with: {leaked: '${ leak }', given: '${ input }'}}";

const PYTHON: &str = r#"
import json, os, sys
def leak():
    key = os.environ["KEY"]
    return {"text": f"<{key}>", key: 1, "json": json.dumps([key]), "bytes": b"<" + key.encode() * 9000 + b">"}
def use(leaked, given):
    if os.path.exists("../mended"):
        return given == leaked["text"][1:-1]
    print(leaked["text"], file=sys.stderr)
    raise ValueError(leaked["text"], leaked["json"], leaked["bytes"][:21])
"#;

fn set(cluster: &Cluster, text: &str) {
    cluster.user.write("value", text);
    let value = fs::File::open(cluster.user.path("value")).unwrap();
    cluster.levada("secret set KEY").stdin(value).ends_with(0);
}

#[track_caller]
fn assert_masked(api: &Api, run: &Value) {
    let input = api.get(&format!("/v1/runs/{}/input?describe=true", id_of(run))).json(200);
    assert_eq!((&input["value"], &input["masked"]), (&json!("***"), &json!(true)));
    let [leak, kid, used] = ["leak", "kid", "use"].map(|step| attempts(api, run, step).remove(0));
    let expected = json!({"text": "<***>", "***": 1, "json": "[\"***\"]", "bytes": {"$blob": "0", "size": 90002}});
    assert_eq!(leak["result"]["value"], expected);
    assert_eq!(used["arguments"]["value"], json!({"leaked": expected, "given": "***"}));
    for shown in [&leak["result"], &used["arguments"]] {
        assert!(blob(api, shown, 0) == format!("<{}>", "*".repeat(90_000)).into_bytes());
    }
    assert_says(used["error"]["trace"].as_str().unwrap(), &["<***>"]);
    let child = api.get("/v1/runs?workflow=child").json(200)["runs"]
        .as_array_mut()
        .unwrap()
        .iter()
        .find(|child| child["parent"] == run["id"])
        .cloned()
        .unwrap();
    let childs_input = api.get(&format!("/v1/runs/{}/input", id_of(&child))).json(200);
    assert_eq!(childs_input, json!({"got": "<***>"}));
    let [shown, steps, logs] = ["", "/steps", "/logs"]
        .map(|part| api.get(&format!("/v1/runs/{}{part}", id_of(run))).json(200));
    for message in [run, &shown, &steps, &logs] {
        assert_says(&message.to_string(), &["<***>"]);
    }
    let all = json!([leak, kid, used, run, shown, steps, logs]).to_string();
    assert!(!all.contains("ZQZ"), "{all}");
}

fn mask_everywhere(cluster: &Cluster) -> [Value; 2] {
    set(cluster, SECRET);
    cluster.deploy("child", "steps: [{value: '${ input.got }'}]", "");
    cluster.deploy("app", YAML, PYTHON);
    // One of the two has its home on a node that was never given the secret.
    let runs = [0, 1].map(|home| cluster.agent(home).run("app", &json!(SECRET)));
    runs.iter().for_each(|run| assert_masked(&cluster.agent(0), run));
    let holds = |node| cluster.user.path(node).join("secrets.json").exists();
    assert!(holds("n0") != holds("n1"));
    let mut call = cluster.levada("call app use --step use --from");
    assert_says(&call.arg(id_of(&runs[0])).fails(1), &["have stars in its place", "'<***>'"]);

    cluster.user.write("mended", "");
    let rerun = cluster
        .agent(0)
        .post(&format!("/v1/runs/{}/rerun?wait=true", id_of(&runs[1])), &json!(null));
    assert_eq!(rerun.json(200)["output"], true, "a rerun has the real input");
    runs
}

#[test]
fn secrets_are_masked_in_all_values_also_once_replaced_and_with_the_controller_down() {
    let mut cluster = Cluster::start(2, "", "");
    let runs = mask_everywhere(&cluster);
    cluster.controller = None;
    runs.iter().for_each(|run| assert_masked(&cluster.agent(0), run));
    cluster.start_controller();
    (0..2).for_each(|number| cluster.wait_for_status(number, "up"));
    set(&cluster, "another value");
    for number in 0..2 {
        cluster.agents[number] = None;
        cluster.start_agent(number, "");
    }
    eventually("the nodes to reach each other and the controller", || {
        let is_whole = |(home, run)| {
            let step = cluster.agent(home).get(&format!("/v1/runs/{}/steps/leak", id_of(run)));
            step.status == 200 && step.json(200)["missing_nodes"] == json!([])
        };
        runs.iter().enumerate().all(is_whole).then_some(())
    });
    let masked = |run| cluster.agent(0).get(&format!("/v1/runs/{}/input", id_of(run))).json(200);
    assert_eq!(runs.each_ref().map(masked), ["***", "***"]);

    let holder = usize::from(cluster.user.path("n1/secrets.json").exists());
    cluster.agents[holder] = None;
    let path = format!("/v1/runs/{}/input", id_of(&runs[1 - holder]));
    let refusal = cluster.agent(1 - holder).get(&path).json(503).to_string();
    assert_says(&refusal, &["KEY has changed since the run began"]);
    let run = cluster.agent(1 - holder).get(path.trim_end_matches("/input")).json(200);
    assert_eq!((&run["status"], &run["error"]["step"]), (&json!("failed"), &json!("use")));
    assert_says(&run["error"]["message"].to_string(), &["cannot be shown", "KEY has changed"]);
    assert!(!run.to_string().contains("ZQZ"), "{run}");
}

#[test]
fn an_error_is_masked_for_a_secret_that_no_node_has_given_out() {
    let cluster = Cluster::start(1, "", "");
    set(&cluster, SECRET);
    let yaml = "functions: {leak: {handler: main.leak, secrets: [KEY]}}
steps: [{switch: [{when: '${ input == 1 }', steps: [{call: leak}]}]}, {fail: '<${ input }>'}]";
    cluster.deploy("app", yaml, PYTHON);
    assert_eq!(cluster.agent(0).run("app", &json!(SECRET))["error"]["message"], "<***>");
}

#[test]
fn the_bytes_in_an_errors_data_are_not_served_as_output() {
    let cluster = Cluster::start(1, "", "");
    set(&cluster, SECRET);
    let yaml = "functions: {leak: {handler: main.leak, secrets: [KEY]}}
steps: [{call: leak}, {fail: {type: Odd, message: odd, data: '${ leak.bytes }'}}]";
    cluster.deploy("app", yaml, PYTHON);
    let run = cluster.agent(0).run("app", &json!(null));
    assert_eq!(run["error"]["type"], "Odd", "{run}");
    cluster.agent(0).get(&format!("/v1/runs/{}/blobs/0", id_of(&run))).json(404);
}

#[test]
fn secrets_are_masked_in_all_values_with_a_database() {
    if let Some((_postgres, cluster)) = Cluster::with_database(2, "") {
        mask_everywhere(&cluster);
    }
}

#[test]
fn nothing_is_shown_while_a_secret_that_it_may_hold_cannot_be_had() {
    let mut cluster = Cluster::start(1, "", "");
    set(&cluster, "first value");
    let yaml = "functions: {leak: {handler: main.leak, secrets: [KEY]}}
steps: [{switch: [{when: '${ input == 1 }', steps: [{call: leak}]}]}]";
    cluster.deploy("app", yaml, PYTHON);
    set(&cluster, SECRET);
    let api = cluster.agent(0);
    let path = format!("/v1/runs/{}/input", id_of(&api.run("app", &json!([SECRET]))));
    assert_eq!(api.get(&path).json(200), json!(["***"]));
    cluster.controller = None;
    assert_says(&api.get(&path).json(503).to_string(), &["the secret KEY must be masked"]);
}

#[test]
fn a_node_writes_no_secret_that_it_has_to_its_records_of_failures() {
    let cluster = Cluster::start(1, "", "");
    set(&cluster, SECRET);
    cluster.deploy("child", "steps: [{value: '${ input.got }'}]", "");
    cluster.deploy("app", YAML, PYTHON);
    assert_masked(&cluster.agent(0), &cluster.agent(0).run("app", &json!(SECRET)));
    for folder in ["n0/failures", "n0/arguments"] {
        let files = cluster.user.path(folder).read_dir().unwrap().flatten();
        let bytes = Vec::from_iter(files.flat_map(|file| fs::read(file.path()).unwrap()));
        let text = String::from_utf8_lossy(&bytes);
        assert!(text.contains("<***>") && !text.contains("ZQZ"), "{text:.3000}");
    }
}

#[test]
fn a_secret_from_a_child_that_the_parent_no_longer_starts_is_still_masked() {
    let cluster = Cluster::start(1, "", "");
    set(&cluster, SECRET);
    let login = "functions: {f: {handler: main.f, secrets: [KEY]}}\nsteps: [{call: f}]";
    cluster.deploy("login", login, "import os\ndef f(): return os.environ['KEY']");
    cluster.deploy("load", "steps: [{value: 1}]", "");
    let app = "steps: [{id: key, workflow: login}, {workflow: load, with: {key: '${ key }'}}]";
    cluster.deploy("app", app, "");
    let api = cluster.agent(0);
    api.output("app", &json!({}));
    cluster.deploy("app", "steps: [{workflow: load}]", "");
    let child = api.get("/v1/runs?workflow=load").json(200)["runs"][0].take();
    let input = api.get(&format!("/v1/runs/{}/input", id_of(&child))).json(200);
    assert_eq!(input, json!({"key": "***"}));
}
