//! Workflows with huge constants or very many steps.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Cluster, Finish, eventually};

fn assert_descriptions_are_under(cluster: &Cluster, bytes: u64) {
    for file in ["controller/controller.json", "n0/cluster.json"] {
        let size = fs::metadata(cluster.user.path(file)).unwrap().len();
        assert!(size < bytes, "{file} has {size} bytes");
    }
}

#[test]
fn twenty_workflows_of_seven_megabytes_deploy_and_the_description_stays_small() {
    let mut cluster = Cluster::start(1, "", "");
    let text = "x".repeat(3_500_000);
    let yaml = |number: usize| {
        let steps = format!("steps:\n- {{id: a, value: {text}}}\n- {{id: b, value: y{text}}}");
        format!("{steps}\noutput: [{number}, '${{ size(a) + size(b) }}']")
    };
    for number in 0..20 {
        cluster.deploy(&format!("w{number}"), &yaml(number), "");
    }
    cluster.deploy("w0", &yaml(20), "");
    assert_descriptions_are_under(&cluster, 100_000);
    for number in 1..20 {
        let output = cluster.agent(0).output(&format!("w{number}"), &json!({}));
        assert_eq!(output, json!([number, 7_000_001]));
    }

    // The earlier version's text is only in its pack.
    cluster.controller = None;
    cluster.start_controller();
    cluster.levada("rollback w0").ends_with(0);
    assert_eq!(cluster.agent(0).output("w0", &json!({})), json!([0, 7_000_001]));
}

const STEPS: usize = 2000;

/// Starts two nodes, and deploys a chain of steps that each add one. Returns the chain's plan too.
fn start_with_long_chain() -> (Cluster, Value) {
    let cluster = Cluster::start(2, "", "");
    let step = |n| format!("- {{id: s{n}, call: f, with: {{n: '${{ s{} }}'}}}}\n", n - 1);
    let steps = String::from_iter((1..=STEPS).map(step));
    let yaml =
        format!("functions: {{f: {{handler: main.f}}}}\nsteps:\n- {{id: s0, value: 0}}\n{steps}");
    cluster.deploy("app", &yaml, "def f(n): return n + 1");
    let plan = cluster.api().get("/v1/workflows/app/plan").json(200);
    assert_eq!(plan["groups"].as_array().unwrap().len(), STEPS);
    (cluster, plan)
}

#[test]
fn a_large_plan_is_kept_apart_from_the_description_and_outlives_restarts() {
    let (mut cluster, plan) = start_with_long_chain();
    assert_descriptions_are_under(&cluster, 10_000);
    let groups =
        |api: crate::harness::Api| api.get("/v1/workflows/app/plan").json(200)["groups"].take();
    assert_eq!(groups(cluster.agent(1)), plan["groups"]);

    cluster.controller = None;
    cluster.agents[0] = None;
    cluster.start_agent(0, "");
    assert_eq!(groups(cluster.agent(0)), plan["groups"]);
    assert_eq!(cluster.agent(0).output("app", &json!({})), STEPS);
    cluster.start_controller();
    assert_eq!(groups(cluster.api()), plan["groups"]);

    cluster.levada("delete app").ends_with(0);
    let files = |dir| fs::read_dir(cluster.user.path(dir)).unwrap().count();
    eventually("the plan's files to go", || {
        (["controller/packs/plans", "n0/plans", "n1/plans"].map(files) == [0; 3]).then_some(())
    });
}

#[test]
fn a_large_plan_whose_file_is_lost_is_fetched_or_made_again() {
    let (mut cluster, plan) = start_with_long_chain();
    cluster.agents[0] = None;
    let file = fs::read_dir(cluster.user.path("n0/plans")).unwrap().next().unwrap();
    fs::write(file.unwrap().path(), "damaged").unwrap();
    cluster.start_agent(0, "");
    cluster.wait_for_plan("app", |now| now["groups"] == plan["groups"]);

    cluster.controller = None;
    let before = cluster.agent(0).get("/v1/workflows/app/plan").json(200)["revision"].as_u64();
    fs::remove_dir_all(cluster.user.path("controller/packs/plans")).unwrap();
    cluster.start_controller();
    cluster.wait_for_plan("app", |now| {
        now["revision"].as_u64() > before && now["groups"] == plan["groups"]
    });
    assert_eq!(cluster.agent(0).output("app", &json!({})), STEPS);
}
