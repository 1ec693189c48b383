//! Which ended runs an agent keeps, when its history or its disk is full.

use std::process::Command;

use serde_json::{Value, json};

use super::remove;
use crate::harness::{Api, Cluster, Finish, assert_says, eventually, isolated};

const YAML: &str = "durability: step
functions: {make: {handler: main.make}}
steps:
  - {id: parts, foreach: '${ input.sizes }', as: size, steps: [{call: make, with: {size: '${ size }'}}]}
  - switch: [{when: '${ has(input.fails) }', steps: [{fail: down}]}]
output: ${ parts }";
const PYTHON: &str = "import os\ndef make(size): return os.urandom(size)";

fn status_of(api: &Api, run: &Value) -> u16 {
    api.get(&format!("/v1/runs/{}", run["id"].as_str().unwrap())).status
}

#[test]
fn history_keeps_failures_and_a_large_run_and_every_key() {
    let mut cluster = Cluster::start(1, "", "--history-size 1Mi");
    cluster.deploy("app", YAML, PYTHON);
    let (api, small) = (cluster.agent(0), json!({"sizes": [100_000]}));
    let keyed = api.with_key("order-1").run("app", &small);
    let failed = api.run("app", &json!({"sizes": [], "fails": true}));
    let large = api.run("app", &json!({"sizes": vec![1 << 20; 3], "fails": true}));
    let large_success = api.run("app", &json!({"sizes": [2 << 20]}));
    let all = [&keyed, &failed, &large, &large_success];
    assert_eq!(all.map(|run| status_of(&api, run)), [200; 4]);

    (0..15).for_each(|_| _ = api.output("app", &small));
    for _ in 0..2 {
        assert_eq!(all.map(|run| status_of(&api, run)), [404, 200, 200, 200]);
        let repeat = api.with_key("order-1").post("/v1/workflows/app/runs", &small).json(410);
        assert_says(
            repeat["detail"].as_str().unwrap(),
            &[keyed["id"].as_str().unwrap(), "succeeded"],
        );
        cluster.agents[0] = None;
        cluster.start_agent(0, "");
    }
}

/// Runs a test on an agent whose data folder is a disk of 48 MiB.
fn on_a_small_disk(test: fn(&Cluster)) {
    isolated(|| {
        let mut cluster = Cluster::start(0, "", "");
        let disk = cluster.user.path("n0");
        std::fs::create_dir(&disk).unwrap();
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=48m", "none"])
            .arg(&disk)
            .ends_with(0);
        cluster.add_agent();
        test(&cluster);
        cluster.agents[0] = None;
        Command::new("umount").arg("--lazy").arg(&disk).ends_with(0);
    });
}

#[test]
fn an_agent_makes_room_on_a_full_disk_from_its_oldest_successes() {
    on_a_small_disk(|cluster| {
        cluster.deploy("app", YAML, PYTHON);
        let api = cluster.agent(0);
        let failed = api.run("app", &json!({"sizes": [1000], "fails": true}));
        // The large values have files of their own, and the others lie in the log.
        for (size, count) in [(1 << 20, 80), (200_000, 400)] {
            let runs =
                Vec::from_iter((0..count).map(|_| api.run("app", &json!({"sizes": [size]}))));
            assert!(runs.iter().all(|run| run["status"] == "succeeded"));
            let kept = [&failed, &runs[0], &runs[count - 1]].map(|run| status_of(&api, run));
            assert_eq!(kept, [200, 404, 200]);
        }
    });
}

#[test]
fn on_a_disk_with_no_room_to_make_a_waiter_is_answered_and_new_runs_are_refused() {
    on_a_small_disk(|cluster| {
        cluster.deploy("app", &YAML.replace("durability: step", ""), PYTHON);
        let (api, input) = (cluster.agent(0), json!({"sizes": [1 << 20]}));
        let earlier = api.run("app", &input);
        std::fs::write(cluster.user.path("n0/ballast"), vec![1; 48 << 20]).unwrap_err();
        let waiting = api.post("/v1/workflows/app/runs?wait=1s", &input).json(202);
        eventually("it to say so", || (api.get("/readyz").status == 503).then_some(()));
        let refusal = api.post("/v1/workflows/app/runs?wait=1s", &input).json(507);
        assert_says(refusal["detail"].as_str().unwrap(), &["No space left"]);
        assert_eq!(api.metric("journal_full", &[]), 1.0);
        assert_says(
            &cluster.agents[0].as_ref().unwrap().log(),
            &["new runs are refused", "No space left"],
        );

        remove(&cluster.user, "n0/ballast");
        assert_eq!(super::ended(&api, waiting["id"].as_str().unwrap())["status"], "succeeded");
        eventually("room", || (api.get("/readyz").status == 200).then_some(()));
        assert_eq!((status_of(&api, &earlier), api.metric("journal_full", &[])), (200, 0.0));
    });
}

#[test]
fn the_code_that_failed_runs_keep_counts_toward_the_history() {
    let cluster = Cluster::start(1, "", "--history-size 4Mi");
    let api = cluster.agent(0);
    let fail_anew = |version: u8| {
        cluster.user.write("app/weights", vec![version; 3 << 20]);
        cluster.deploy("app", "steps: [{fail: no}]", "");
        format!("/v1/runs/{}", api.run("app", &json!({}))["id"].as_str().unwrap())
    };
    let runs = Vec::from_iter((0..6).map(fail_anew));
    let packs = || std::fs::read_dir(cluster.user.path("n0/packs")).unwrap().count();
    eventually("two packs to be left", || (packs() == 2).then_some(()));
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| api.get(run).status)),
        [404, 404, 404, 404, 200, 200]
    );
}
