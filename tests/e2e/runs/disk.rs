use std::process::Command;

use serde_json::json;

use super::{PYTHON, chain, ended, remove, start, wait_for_calls};
use crate::harness::{Api, Cluster, Finish, User, assert_says, eventually, isolated};

#[test]
fn a_full_disk_refuses_new_runs_lets_the_others_end_and_recovers() {
    isolated(fill_the_disk);
}

fn fill_the_disk() {
    let mut cluster = Cluster::start(0, "", "");
    std::fs::create_dir(cluster.user.path("n0")).unwrap();
    Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=16m", "none"])
        .arg(cluster.user.path("n0"))
        .ends_with(0);
    cluster.add_agent();
    cluster.deploy("app", &chain(""), PYTHON);
    cluster.deploy("quick", "steps: [{value: '${ input }'}]", "");
    cluster.deploy("light", "durability: none\nsteps: [{value: 1}]", "");
    let (api, input) = (cluster.agent(0), json!("x".repeat(50_000)));
    cluster.user.write("hold-b", "");
    let held = start(&api, "app", &json!(7));
    wait_for_calls(&cluster.user, "ab");

    std::fs::write(cluster.user.path("n0/ballast"), vec![1; 16 << 20]).unwrap_err();
    let answers = std::iter::repeat_with(|| api.post("/v1/workflows/quick/runs?wait=true", &input));
    let accepted: Vec<_> = answers
        .take(1000)
        .take_while(|answer| answer.status == 200)
        .map(|answer| answer.json(200))
        .collect();
    let counted = api.metric("refused_runs_total", &["507"]);
    let refusal = api.post("/v1/workflows/quick/runs", &input).json(507);
    assert_eq!(api.metric("refused_runs_total", &["507"]), counted + 1.0);
    assert_says(refusal["detail"].as_str().unwrap(), &["cannot be recorded", "No space left"]);
    assert_eq!(api.output("light", &json!({})), 1);
    remove(&cluster.user, "hold-b");
    assert_eq!(ended(&api, &held)["output"], 7);

    remove(&cluster.user, "n0/ballast");
    eventually("room", || {
        (api.post("/v1/workflows/quick/runs", &input).status == 202).then_some(())
    });
    cluster.agents[0] = None;
    cluster.start_agent(0, "");
    assert!(
        accepted.iter().all(|run| ended(&cluster.agent(0), run["id"].as_str().unwrap()) == *run)
    );
    cluster.agents[0] = None;
    Command::new("umount").arg("--lazy").arg(cluster.user.path("n0")).ends_with(0);
}

#[test]
fn an_agent_names_the_damage_in_its_journal_and_goes_on_only_when_told() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", "steps: [{value: '${ input }'}]", "");
    let runs = ["first", "second", "third"].map(|text| cluster.agent(0).run("app", &json!(text)));
    cluster.agents[0] = None;
    let segment = cluster.user.path("n0/journal/0000000001.log");
    let mut bytes = std::fs::read(&segment).unwrap();
    let at = bytes.windows(8).position(|text| text == b"\"second\"").unwrap();
    bytes[at + 1] = b'S';
    std::fs::write(&segment, bytes).unwrap();

    assert_says(
        &cluster.agent_command(0, "").fails(1),
        &["0000000001.log is damaged at byte", "--salvage-journal"],
    );
    for options in ["--salvage-journal", ""] {
        cluster.start_agent(0, options);
        let status = |run: &serde_json::Value| {
            cluster.agent(0).get(&format!("/v1/runs/{}", run["id"].as_str().unwrap())).status
        };
        assert_eq!(runs.each_ref().map(status), [200, 404, 200]);
        eventually("the damage to be compacted away", || (!segment.exists()).then_some(()));
        cluster.agents[0] = None;
    }
}

#[test]
fn history_is_kept_by_size_and_age_and_its_files_go_with_it() {
    let user = User::new();
    user.workflow("app", "steps: [{value: '${ input }'}]", "");
    user.write("agent.toml", "history_size = '4Mi'");
    let (mut dev, api) = user.dev("app --data-dir data --config agent.toml");
    let kept = |api: &Api| api.get("/v1/runs").json(200)["runs"].as_array().unwrap().len();
    let payloads = || {
        let files = std::fs::read_dir(user.path("data/node-0/journal")).unwrap().flatten();
        files.filter(|file| file.path().extension().is_some_and(|kind| kind == "payload")).count()
    };
    (0..8).for_each(|_| _ = api.output("app", &json!("x".repeat(1 << 20))));
    assert_eq!(kept(&api), 3);
    eventually("three files", || (payloads() == 3).then_some(()));

    for (config, count) in [("", 3), ("history_age = '1s'", 0)] {
        dev.signal(rustix::process::Signal::INT);
        dev.wait();
        user.write("agent.toml", config);
        let (next, api) = user.dev("--data-dir data --config agent.toml");
        eventually("its history", || (kept(&api) == count && payloads() == count).then_some(()));
        dev = next;
    }
}

#[test]
fn a_short_run_that_is_waited_for_costs_one_sync() {
    let user = User::new();
    user.workflow("app", "steps: [{value: 1}]", "");
    let (_dev, api) = user.dev("app");
    let syncs = || api.metric("journal_syncs_total", &[]);
    api.output("app", &json!({}));
    // Those of two empty segments, and of the run.
    eventually("the spare segment", || (syncs() == 3.0).then_some(()));
    (0..50).for_each(|_| _ = api.output("app", &json!({})));
    assert_eq!(syncs(), 53.0);
}
