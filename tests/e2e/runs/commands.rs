use std::time::Instant;

use serde_json::{Value, json};

use super::{PYTHON, calls, chain, ended, names_called, remove, start, wait_for_calls};
use crate::harness::{Cluster, Finish, User, assert_says, eventually};

fn ids(page: &Value) -> Vec<&str> {
    page["runs"].as_array().unwrap().iter().map(|run| run["id"].as_str().unwrap()).collect()
}

#[test]
fn any_agent_lists_and_shows_any_run_and_names_the_nodes_that_it_lacks() {
    let mut cluster = Cluster::start(3, "", "");
    cluster.deploy("app", &chain(""), PYTHON);
    cluster.deploy("other", &chain("durability: none"), PYTHON);
    let run_on = |agent: usize| {
        cluster.agent(agent % 3).run("app", &json!(agent))["id"].as_str().unwrap().to_owned()
    };
    let mut runs: Vec<String> = (0..7).map(run_on).collect();
    runs.reverse();
    cluster.user.write("fail-b", "");
    let failed = cluster.agent(1).with_key("a & b").run("other", &json!(0));
    remove(&cluster.user, "fail-b");

    let (mut listed, mut cursor) = (Vec::new(), String::new());
    for agent in 0..3 {
        let page =
            cluster.agent(agent).get(&format!("/v1/runs?workflow=app&limit=3{cursor}")).json(200);
        listed.extend(ids(&page).into_iter().map(str::to_owned));
        cursor = page["next"].as_str().map_or(String::new(), |next| format!("&cursor={next}"));
    }
    assert_eq!((&listed, &*cursor), (&runs, ""));
    for filter in [["--status", "failed"], ["--key", "a & b"]] {
        assert_eq!(
            ids(&cluster.levada("runs --json").args(filter).json()),
            [failed["id"].as_str().unwrap()]
        );
    }
    assert_says(&cluster.levada("runs").ends_with(0).0, &["WORKFLOW", &runs[0], "succeeded"]);
    let shown = cluster.levada("show").arg(failed["id"].as_str().unwrap()).ends_with(0).0;
    assert_says(&shown, &["status    failed", "key       a & b", "step `b` failed"]);
    assert_says(&cluster.levada("show 0-1-1").fails(1), &["no run `0-1-1`"]);
    for query in ["limit=0", "cursor=x", "status=done", "flow=app"] {
        assert_eq!(cluster.agent(0).get(&format!("/v1/runs?{query}")).status, 400, "{query}");
    }

    let data = vec![7; 3 << 20];
    let path = "/v1/workflows/app/runs?wait=true";
    let large = cluster.agent(2).send("POST", path, "application/octet-stream", &data).json(200);
    let large = large["id"].as_str().unwrap();
    assert!(cluster.agent(0).get(&format!("/v1/runs/{large}/blobs/0")).body == data);

    cluster.agents[2] = None;
    assert_says(
        cluster.agent(0).get(&format!("/v1/runs/{large}")).json(503)["detail"].as_str().unwrap(),
        &["node n2"],
    );
    let page = cluster.agent(0).get("/v1/runs?workflow=app").json(200);
    assert_eq!((ids(&page).len(), &page["missing_nodes"]), (5, &json!(["n2"])));
    cluster.start_agent(2, "");
    cluster.wait_for_status(2, "up");
    cluster.levada(&format!("show {large} --save saved")).ends_with(0);
    assert!(std::fs::read(cluster.user.path("saved/output")).unwrap() == data);
}

#[test]
fn cancelling_a_nested_fan_out_frees_every_instance_buffer_and_file() {
    let user = User::new();
    let yaml =
        "functions: {make: {handler: main.make}, hang: {handler: main.hang, max_instances: 4}}
steps:
  - foreach: [1, 2, 3, 4]
    as: x
    steps:
      - call: make
      - {foreach: [1, 2, 3, 4], as: y, steps: [{call: hang, with: {data: '${ make }'}}]}";
    let python = "import time\ndef make(): return bytes(6 << 20)\ndef hang(data: memoryview):\n    try: time.sleep(1000)\n    finally: time.sleep(1000)";
    user.workflow("app", yaml, python);
    user.write("agent.toml", "store_floor = '8Mi'\nreclaim_after = 0");
    let (_dev, api) = user.dev("app --nodes 3 --config agent.toml");
    let run = start(&api, "app", &json!({}));
    let hung = || api.total("instances", &["function=\"hang\""]);
    eventually("its calls", || {
        // An instance that is still starting at the cancel gets no call, and rightly stays warm.
        let begun = api.total("step_queue_seconds_count", &["step=\"hang\""]);
        (begun == 4.0 && api.total("active_calls", &[]) == 16.0).then_some(())
    });
    assert!(["memory", "disk"].iter().all(|tier| api.total("store_bytes", &[tier]) > 0.0));

    let began = Instant::now();
    let cancelled = api.agents()[2].post(&format!("/v1/runs/{run}/cancel"), &json!({})).json(200);
    assert_eq!([&cancelled["status"], &cancelled["error"]["kind"]], ["cancelled"; 2]);
    let held = || hung() + api.total("store_bytes", &[]) + api.total("active_calls", &[]);
    eventually("all to be freed", || (held() == 0.0).then_some(()));
    println!("all was freed after {:?}, of which 1s is the calls' grace", began.elapsed());
    assert!(began.elapsed().as_secs() < 30, "it was freed only for being idle");
    eventually("the engines to forget", || (api.total("engine_entries", &[]) == 0.0).then_some(()));
    user.levada(&format!("cancel {run} --url {}", api.url)).ends_with(0);
    assert_eq!(api.metric("runs_total", &["cancelled"]), 1.0);
}

#[test]
fn a_redrive_keeps_its_id_its_version_and_its_finished_steps() {
    for durability in ["run", "step"] {
        let mut cluster = Cluster::start(2, "", "");
        cluster.deploy("app", &chain(&format!("durability: {durability}")), PYTHON);
        cluster.user.write("fail-b", "");
        let failed = cluster.agent(0).run("app", &json!([1, "two"]));
        let run = failed["id"].as_str().unwrap();
        remove(&cluster.user, "fail-b");

        // Neither the controller nor any plan has that version any more.
        cluster.levada("delete app").ends_with(0);
        cluster.deploy("app", &chain(""), "def step(name, data): return 'new'");
        eventually("the old code to go", || {
            let count = |folder| std::fs::read_dir(cluster.user.path(folder)).unwrap().count();
            (count("controller/packs") == 1 && count("n0/work/versions") == 1).then_some(())
        });
        cluster.agents[0] = None;
        cluster.start_agent(0, "");
        let mut redrive = cluster.levada(&format!("redrive {run} --url {}", cluster.agent(1).url));
        assert_eq!(redrive.json(), json!([1, "two"]));
        let after = ended(&cluster.agent(0), run);
        assert_eq!(
            [&after["version"], &after["created_at"]],
            [&failed["version"], &failed["created_at"]]
        );

        assert_eq!(names_called(&cluster.user), "abbc");
        let calls = calls(&cluster.user);
        assert_eq!(calls[1].id, calls[2].id, "the call that failed may have had its effect");
        assert_says(&redrive.fails(1), &["only a run that failed"]);
        assert_says(
            &cluster.levada(&format!("cancel {run} --url {}", cluster.agent(0).url)).fails(1),
            &["has already succeeded"],
        );
    }
}

#[test]
fn a_runs_timeout_counts_across_a_restart_and_anew_from_a_redrive() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", &chain("timeout: 5s"), PYTHON);
    cluster.user.write("hold-b", "");
    assert_eq!(cluster.agent(0).post("/v1/workflows/app/invoke", &json!(1)).status, 504);
    remove(&cluster.user, "calls");

    let run = start(&cluster.agent(0), "app", &json!(1));
    wait_for_calls(&cluster.user, "ab");
    cluster.agents[0] = None;
    remove(&cluster.user, "hold-b");
    std::thread::sleep(std::time::Duration::from_secs(5));
    cluster.start_agent(0, "");
    assert_eq!(ended(&cluster.agent(0), &run)["error"]["kind"], "timeout");
    assert_eq!(names_called(&cluster.user), "ab");
    assert_eq!(
        cluster.agent(0).post(&format!("/v1/runs/{run}/redrive?wait=true"), &json!({})).json(200)["output"],
        1
    );
}

#[test]
fn a_refused_run_is_counted_by_the_agent_that_the_client_asked() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "steps: [{value: 1}]", "");
    cluster.add_agent();
    let (api, path) = (cluster.agent(1), "/v1/workflows/app/runs");
    let metrics = String::from_utf8(api.get("/metrics").body).unwrap();
    for status in [429, 503, 507] {
        assert_says(&metrics, &[&format!("refused_runs_total{{status=\"{status}\"}} 0")]);
    }
    let run = start(&cluster.agent(0), "app", &json!(0));
    cluster.agents[0] = None;
    api.with_key("k").post(path, &json!(0)).json(503);
    api.get(&format!("/v1/runs/{run}")).json(503);
    api.post("/v1/workflows/none/runs", &json!(0)).json(404);
    assert_eq!(
        [&[][..], &["503"]].map(|labels| api.metric("refused_runs_total", labels)),
        [1.0; 2]
    );
}
