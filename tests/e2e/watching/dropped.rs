//! What a reader is told when steps or lines were dropped.

use serde_json::{Value, json};

use super::page::logged_in;
use super::{id_of, steps_of};
use crate::harness::{Api, Cluster, Finish, User, assert_says, eventually};

fn reasons(api: &Api, run: &Value, route: &str) -> Value {
    let answer = api.get(&format!("/v1/runs/{}/{route}", id_of(run))).json(200);
    answer["dropped"].as_array().unwrap().iter().map(|why| why["reason"].clone()).collect()
}

#[test]
fn logs_and_show_say_when_newer_runs_pushed_a_run_out() {
    let mut cluster = Cluster::start(1, "", "--steps-size 8Ki --logs-size 8Ki");
    let yaml = "functions: {f: {handler: main.f}}
steps: [{foreach: '${ input }', as: text, steps: [{call: f, with: {text: '${ text }'}}]}]";
    cluster.deploy("talk", yaml, "def f(text):\n    if text: print(text)");
    let api = cluster.agent(0);
    let [old, silent] = ["hello", ""].map(|text| api.run("talk", &json!([text])));
    assert_eq!(reasons(&api, &old, "logs"), json!([]));
    let large = api.run("talk", &json!(vec!["x".repeat(50); 300]));
    let new = api.run("talk", &json!(["hello"]));
    assert!((1..300).contains(&steps_of(&api, &large).len()));

    // Another node asks the home, which has restarted.
    let home = cluster.agents[0].as_mut().unwrap();
    home.signal(rustix::process::Signal::TERM);
    home.wait();
    cluster.start_agent(0, "");
    cluster.add_agent();
    let (api, lost, none) = (cluster.agent(1), json!(["retention"]), json!([]));
    let path = format!("/v1/runs/{}/steps", id_of(&new));
    eventually("the home", || (api.get(&path).status == 200).then_some(()));
    for (run, steps, logs) in [
        (&old, &lost, &lost),
        (&silent, &lost, &none),
        (&large, &lost, &lost),
        (&new, &none, &none),
    ] {
        assert_eq!([&reasons(&api, run, "steps"), &reasons(&api, run, "logs")], [steps, logs]);
    }
    let (log, warnings) = cluster.levada("logs").arg(id_of(&old)).ends_with(0);
    assert_eq!(log, "");
    assert_says(&warnings, &["node n0 dropped lines", "--logs-size"]);
    let (shown, _) = cluster.levada("show").arg(id_of(&old)).ends_with(0);
    assert_says(&shown, &["node n0 dropped steps", "--steps-size"]);
    assert_eq!(cluster.levada("show --json").arg(id_of(&old)).json()["dropped"][0]["node"], "n0");

    let Some(browser) = logged_in(&cluster.user, &api.url) else { return };
    browser.click("Runs");
    browser.click(id_of(&old));
    browser.sees("main", &["n0 dropped steps", "n0 dropped lines", "No line is on record"]);
    assert_eq!(browser.faults(), [] as [Value; 0]);
}

#[test]
fn logs_say_when_an_instance_printed_too_quickly() {
    let user = User::new();
    // An empty line costs the rate limit 129 bytes, so these are far more than it ever lets through.
    let python = "import os\ndef f(): os.write(1, b'\\n' * (4 << 20))";
    user.workflow("loud", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let (_dev, api) = user.dev("loud");
    let run = api.run("loud", &json!({}));
    assert_eq!(reasons(&api, &run, "logs"), json!(["run_limit", "rate_limit"]));
    let (_, warnings) = user.levada("logs --step other").arg(id_of(&run)).ends_with(0);
    assert_says(&warnings, &["dropped lines", "too quickly"]);
}
