mod inputs;
mod secrets;
mod values;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{id_of, shop, steps_of};
use crate::harness::{Finish, User, assert_says, eventually};

#[test]
fn a_timeline_has_every_attempt_from_every_node_and_outlives_a_restart() {
    let mut cluster = shop("");
    let run = cluster.agent(0).run("shop", &json!({}));
    let steps = steps_of(&cluster.agent(2), &run);
    let name = |step: &Value| format!("{}#{}", step["step"].as_str().unwrap(), step["attempt"]);
    let step = |wanted: &str| steps.iter().find(|step| name(step) == wanted).unwrap();
    let number = |wanted, field: &str| step(wanted)[field].as_f64().unwrap();
    assert_eq!(steps.len(), 7, "{steps:#?}");
    assert!(BTreeSet::from_iter(steps.iter().map(|step| step["node"].as_str())).len() > 1);
    assert_eq!(step("quick#1")["error"]["type"], "AssertionError");
    assert_eq!(step("quick#2")["status"], "succeeded");
    assert!(number("slow#1", "run_seconds") >= 0.3);
    assert!(number("last#1", "peak_bytes") > 1e6);
    for (step, field) in [("load#1", "output_bytes"), ("quick#2", "input_bytes")] {
        assert!((1 << 20..2 << 20).contains(&(number(step, field) as u64)), "{step}");
    }
    let shown = cluster.levada("show").arg(id_of(&run)).ends_with(0).0;
    assert_says(&shown, &["* load", "* last", "quick #2", "failed, AssertionError", "1.00 MiB"]);

    cluster.agents.iter_mut().flatten().for_each(|agent| {
        agent.signal(rustix::process::Signal::TERM);
        agent.wait();
    });
    (0..3).for_each(|number| cluster.start_agent(number, ""));
    let is_back = || {
        let answer = cluster.agent(0).get(&format!("/v1/runs/{}/steps", id_of(&run))).json(200);
        (answer["steps"] == json!(steps)).then_some(())
    };
    eventually("the same steps", is_back);
    assert_says(&cluster.levada("logs").arg(id_of(&run)).ends_with(0).0, &["attempt 2", "loaded"]);
}

#[test]
fn the_critical_path_goes_through_the_item_that_ended_last() {
    let user = User::new();
    let yaml = "functions: {f: {handler: main.f, min_instances: 3}}
steps:
  - {id: first, call: f, with: {n: 0}}
  - {foreach: [0, 1, 0], as: n, steps: [{id: each, call: f, with: {n: '${ n }'}}]}
  - {id: last, call: f, with: {n: 0}}";
    let python =
        "import os, time\ndef f(n):\n    while n and not os.path.exists('../go'): time.sleep(0.01)";
    user.workflow("fan", yaml, python);
    let (_dev, api) = user.dev("fan");
    let run = api.post("/v1/workflows/fan/runs", &json!({})).json(202);
    let states = || Vec::from_iter(steps_of(&api, &run).iter().map(|step| step["status"].clone()));
    let halfway = ["succeeded", "succeeded", "running", "succeeded"];
    eventually("the step under way", || (states() == halfway).then_some(()));
    user.write("go", "");
    api.get(&format!("/v1/runs/{}?wait=true", id_of(&run))).json(200);
    let critical = steps_of(&api, &run).into_iter().filter(|step| step["critical"] == true);
    assert_eq!(
        Value::from_iter(critical.map(|step| json!([step["step"], step["items"]]))),
        json!([["first", []], ["each", [1]], ["last", []]])
    );
}

#[test]
fn an_agent_can_be_told_to_keep_no_steps_or_logs() {
    let user = User::new();
    user.workflow(
        "w",
        "functions: {f: {handler: main.f}}\nsteps: [{call: f}]",
        "def f(): print(1)",
    );
    user.write("agent.toml", "steps_size = '0'\nlogs_size = '0'");
    let (_dev, api) = user.dev("w --config agent.toml");
    let run = api.run("w", &json!({}));
    assert_eq!((&run["status"], steps_of(&api, &run).len()), (&json!("succeeded"), 0));
    let (log, warnings) = user.levada("logs").arg(id_of(&run)).ends_with(0);
    assert_eq!(log, "");
    assert_says(&warnings, &["keeps no lines", "--logs-size is 0"]);
    assert_says(&user.levada("show").arg(id_of(&run)).ends_with(0).0, &["keeps no steps"]);
}

#[test]
fn steps_and_logs_tell_one_redrive_from_another() {
    let cluster = shop("");
    let api = cluster.agent(0);
    let run = api.run("shop", &json!({"fail": "no"}));
    let id = id_of(&run);
    cluster.levada("redrive").arg(id).ends_with(1);
    cluster.user.write("mended", "");
    cluster.levada("redrive").arg(id).ends_with(0);

    let steps = steps_of(&api, &run);
    let last = steps.iter().filter(|step| step["step"] == "last");
    assert_eq!(
        Value::from_iter(last.map(|it| json!([it["redrive"], it["status"], it["critical"]]))),
        json!([[0, "failed", true], [1, "failed", true], [2, "succeeded", true]])
    );
    // Each redrive begins where the one before it ended, however long the run lay failed.
    let sum = |step: &Value, parts: &[&str]| -> f64 {
        parts.iter().map(|part| step[format!("{part}_seconds")].as_f64().unwrap()).sum()
    };
    for redrive in [1, 2] {
        let first = steps.iter().position(|step| step["redrive"] == redrive).unwrap();
        let ends =
            steps[..first].iter().map(|it| sum(it, &["start", "queue", "cold_start", "run"]));
        let pause = sum(&steps[first], &["start"]) - ends.fold(0.0, f64::max);
        assert!(pause.abs() < 1e-5, "{steps:#?}");
    }
    let shown = cluster.levada("show").arg(id).ends_with(0).0;
    assert_says(&shown, &["* last  ", "* last (redrive 1)", "* last (redrive 2)"]);

    let (log, warnings) = cluster.levada("logs").arg(id).ends_with(0);
    assert_says(&log, &["last | done", "last (redrive 1) | done", "last (redrive 2) | done"]);
    assert!(!shown.contains("warning") && !warnings.contains("warning"), "{shown}{warnings}");
    let line = cluster.levada("logs --json --step last --redrive 1").arg(id).json();
    assert_eq!((&line["redrive"], &line["text"]), (&json!(1), &json!("done")));
}
