//! From a failed run to its cause, under a debugger, and on to its end.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::has_libraries;
use crate::harness::{Api, Cluster, Finish, TOKEN, User, assert_says, documented, eventually};

const PAGE: &str = "observing.md";

/// Has each call of `load` note its row in the file `calls`, and the bad one wait for the file `go`.
const WATCH: &str = r#"

import os, time
unwatched = load
def load(row):
    with open("HOME/calls", "a") as calls: calls.write(row["sku"] + "\n")
    while row["sku"] == "A217" and not os.path.exists("HOME/go"): time.sleep(0.02)
    return unwatched(row)
"#;

/// The manual's commands under a heading, as a shell would run them.
fn typed(cluster: &Cluster, heading: &str, run: &str) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_levada")).parent().unwrap();
    let mut shell = cluster.user.command("sh");
    shell.args(["-ec", &documented(PAGE, heading, "sh")]).env("RUN", run);
    shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    shell.env("LEVADA_URL", cluster.api().url).env("LEVADA_TOKEN", TOKEN);
    shell
}

fn follow_the_manual(mut cluster: Cluster) {
    let story = |language| documented(PAGE, "Find out why a run failed", language);
    let watch = WATCH.replace("HOME/", &cluster.user.path("").to_string_lossy());
    cluster.user.write("prices/levada.yaml", story("yaml"));
    cluster.user.write("prices/prices.py", story("python") + &watch);
    cluster.levada("deploy prices").ends_with(0);
    let api = cluster.agent(0);
    let run = api.post("/v1/workflows/prices/runs", &json!({"count": 300})).json(202);
    let run = run["id"].as_str().unwrap();
    eventually("the other 299 items", || {
        let steps = api.get(&format!("/v1/runs/{run}/steps")).json(200);
        let is_done = |step: &&Value| step["step"] == "load" && step["status"] == "succeeded";
        (steps["steps"].as_array().unwrap().iter().filter(is_done).count() == 299).then_some(())
    });
    let step = |item: u32| {
        let mut step = api.get(&format!("/v1/runs/{run}/steps/load?items={item}")).json(200);
        step["attempts"].as_array_mut().unwrap().pop().unwrap()
    };
    let running =
        eventually("its arguments", || Some(step(217)).filter(|it| !it["arguments"].is_null()));
    assert_eq!(running["status"], "running");
    assert_eq!(running["arguments"]["value"]["row"]["price"], "12,50");
    cluster.user.write("go", "");
    assert_eq!(api.get(&format!("/v1/runs/{run}?wait=true")).json(200)["status"], "failed");

    // All that follows is read from the disk or the database.
    for number in 0..cluster.agents.len() {
        let agent = cluster.agents[number].as_mut().unwrap();
        agent.signal(rustix::process::Signal::TERM);
        assert!(agent.wait().success());
        cluster.start_agent(number, "");
    }
    eventually("the nodes to reach each other", || {
        let is_whole = |api: &Api| {
            let answer = api.get(&format!("/v1/runs/{run}/steps"));
            answer.status == 200 && answer.json(200)["missing_nodes"] == json!([])
        };
        api.agents().iter().all(is_whole).then_some(())
    });

    let (shown, _) = typed(&cluster, "See the error", run).ends_with(0);
    let next =
        [format!("levada show {run} --step 'load[217]'"), format!("levada redrive {run} --latest")];
    assert_says(&shown, &[&documented(PAGE, "See the error", "text"), &next[0], &next[1]]);
    let (shown, _) = typed(&cluster, "See what it was given", run).ends_with(0);
    let given = documented(PAGE, "See what it was given", "text");
    assert_says(
        &shown,
        &["\"count\": 300", "load[217] | loading A217", &given, "return float(row"],
    );
    let other = step(3);
    assert_eq!(other["arguments"]["value"], json!({"row": {"sku": "A3", "price": "10"}}));
    assert_eq!((&other["result"]["value"], &other["attempt"]), (&json!(10.0), &json!(1)));
    let hint = cluster.levada("show --step load").arg(run).fails(1);
    assert_says(
        &hint,
        &["no attempt at `load` is on record; name one item or turn of it, such as `load[217]`"],
    );

    cluster.user.write("typed", "p row['price'].split(',')\nquit\n");
    let mut debug = typed(&cluster, "Call it under a debugger", run);
    let (said, trace) = debug.stdin(File::open(cluster.user.path("typed")).unwrap()).ends_with(1);
    assert_says(&(said + &trace), &["(Pdb) ['12', '50']", "ValueError"]);

    let mended = documented(PAGE, "Mend it, and finish the run", "python");
    cluster.user.write("prices/prices.py", story("python") + &mended + &watch);
    assert_eq!(typed(&cluster, "Call it under a debugger", run).json(), 12.5);
    let calls = fs::read_to_string(cluster.user.path("calls")).unwrap();
    assert_eq!(calls.lines().filter(|sku| *sku != "A217").count(), 299);
    cluster.user.write("calls", "");
    let (output, _) = typed(&cluster, "Mend it, and finish the run", run).ends_with(0);
    assert_eq!(output.lines().last(), Some("3002.5"));
    assert_eq!(fs::read_to_string(cluster.user.path("calls")).unwrap(), "A217\n");
    let (shown, _) = cluster.levada("show --step load[217]").arg(run).ends_with(0);
    assert_says(&shown, &["load[217] #1 failed on n", "\"12,50\"", "#1 (redrive 1) succeeded"]);
}

#[test]
fn one_bad_item_of_300_is_found_debugged_and_mended_as_the_manual_says() {
    follow_the_manual(Cluster::start(3, "", ""));
}

#[test]
fn one_bad_item_of_300_is_found_debugged_and_mended_with_a_database() {
    if let Some((_postgres, cluster)) = Cluster::with_database(2, "") {
        follow_the_manual(cluster);
    }
}

#[test]
fn a_local_call_gets_exactly_the_bytes_arrays_and_tables_that_the_step_had() {
    if !has_libraries() {
        return;
    }
    let yaml = "defaults: {memory: 1Gi}
functions: {make: {handler: main.make}, use: {handler: main.use}}
steps:
  - call: make
  - {try: [{call: use, with: '${ make }'}], catch: [{value: '${ error.message }'}]}";
    let python = r#"
import hashlib, os, numpy, pandas
def make():
    return {
        "grid": numpy.random.default_rng().random((300, 400)).astype("float32"),
        "table": pandas.DataFrame({"a": [1, 2], "b": ["x", os.urandom(4).hex()]}),
        "odd": {"a/b~": [os.urandom(9)], "same": {"$blob": "0", "size": 1}, "2": 1.0, "1": 2**64 - 1},
    }
def use(grid, table, odd):
    seen = repr((grid.dtype, grid.shape, hashlib.sha256(grid).hexdigest(), table.to_dict(), odd))
    if "MENDED" not in os.environ:
        raise ValueError(seen)
    return {"seen": seen, "corner": grid[:2, :3].copy()}
"#;
    let user = User::new();
    user.workflow("app", yaml, python);
    let (_dev, api) = user.dev("app");
    let run = api.run("app", &json!({}));
    let (id, seen) = (run["id"].as_str().unwrap(), run["output"].as_str().unwrap());
    assert_says(seen, &["(300, 400)", "'2': 1.0, '1': 18446744073709551615"]);
    let mut call = user.levada("call app use --step use --save result --from");
    assert_eq!(call.arg(id).env("MENDED", "1").json()["seen"], seen);

    user.levada("show --step use --save given").arg(id).ends_with(0);
    let check = "
import json, numpy
assert (numpy.load('given/arguments/grid.npy')[:2, :3] == numpy.load('result/corner.npy')).all()
assert json.load(open('given/arguments.json'))['grid']['shape'] == [300, 400]
assert len(open('given/arguments/table.arrow', 'rb').read()) > 0";
    user.command("python3").args(["-c", check]).ends_with(0);
    assert_says(&user.levada("call app use --from").arg(id).fails(2), &["--step"]);
    assert_says(&user.levada("show --step use[x]").arg(id).fails(2), &["load[3]"]);
}
