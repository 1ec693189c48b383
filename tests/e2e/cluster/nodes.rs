use std::time::Duration;

use serde_json::json;

use super::{CHAIN, CHAIN_PYTHON};
use crate::harness::{Cluster, Finish, assert_says, eventually, under_load};

fn run_on(cluster: &Cluster, agent: usize) {
    assert_eq!(cluster.agent(agent).output("chain", &json!([100_000, 7])), 7);
}

#[test]
fn runs_go_on_without_the_controller_and_all_come_back_in_any_order() {
    let mut cluster = Cluster::start(3, "", "");
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    let (spent, _) = cluster.levada("token create --role join --ttl 1s").ends_with(0);
    let (first, mut controller) = (cluster.agent(0), cluster.controller.take());
    let client = |_| assert_eq!(first.output("chain", &json!([100_000, 7])), 7);
    under_load(2, client, || {
        controller.take();
        std::thread::sleep(Duration::from_secs(1));
    });

    // The first dials all its peers, and the last is dialled by them.
    for agent in [0, 2] {
        cluster.agents[agent] = None;
        cluster.start_agent(agent, &format!("--join {spent}"));
        (0..3).for_each(|home| run_on(&cluster, home));
    }
    cluster.user.write("chain/new", "");
    let mut deploy = cluster.levada(&format!("deploy chain --url {}", cluster.agent(2).url));
    assert_says(&deploy.fails(1), &["needs the controller"]);

    cluster.agents.fill_with(|| None);
    cluster.start_agent(1, "");
    cluster.start_controller();
    [2, 0].into_iter().for_each(|agent| cluster.start_agent(agent, ""));
    (0..3).for_each(|agent| cluster.wait_for_status(agent, "up"));
    eventually("the agent to find the controller", || {
        deploy.output().unwrap().status.success().then_some(())
    });
    (0..3).for_each(|home| run_on(&cluster, home));
    assert_eq!(cluster.agent(1).metric("packs_fetched_total", &[]), 1.0, "only the new version");
}

#[test]
fn plans_follow_nodes_that_come_die_and_drain() {
    let mut cluster = Cluster::start(0, "", "");
    cluster.user.workflow("chain", CHAIN, CHAIN_PYTHON);
    assert_says(&cluster.levada("deploy chain").fails(1), &["no node is up"]);
    cluster.add_agent();
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    assert_says(&cluster.levada("drain n0").fails(1), &["the only node"]);
    (0..2).for_each(|_| cluster.add_agent());
    cluster.wait_for_plan("chain", |plan| Cluster::nodes_of(plan).len() == 3);
    run_on(&cluster, 2);

    cluster.agents[1] = None;
    let plan = cluster.wait_for_plan("chain", |plan| !Cluster::nodes_of(plan).contains("n1"));
    assert_eq!(plan["reason"], "nodes came or went");
    cluster.wait_for_status(1, "down");
    run_on(&cluster, 0);
    cluster.deploy("chain", CHAIN, &format!("{CHAIN_PYTHON}# while one is down"));

    under_load(2, |_| run_on(&cluster, 0), || cluster.levada("drain n2").ends_with(0));
    assert_eq!(Cluster::nodes_of(&cluster.levada("plan chain --json").json()), ["n0"].into());
    assert_eq!(cluster.agent(2).post("/v1/workflows/chain/runs", &json!([1, 1])).status, 503);
    assert_eq!(cluster.agent(2).get("/readyz").status, 503);
    cluster.levada("drain n2 --undo").ends_with(0);
    run_on(&cluster, 2);

    cluster.start_agent(1, "");
    run_on(&cluster, 1);
    cluster.levada("drain n2 --remove").ends_with(0);
    let removed = cluster.agents[2].as_mut().unwrap();
    assert_eq!(removed.wait().code(), Some(1));
    assert_says(&removed.log(), &["was removed from the cluster"]);
    assert_eq!(cluster.levada("nodes --json").json()["nodes"].as_array().unwrap().len(), 2);
    run_on(&cluster, 1);
}

#[test]
fn certificates_renew_themselves_even_after_they_have_expired() {
    let mut cluster = Cluster::start(3, "--certificate-lifetime 6s", "");
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    cluster.agents[2] = None;
    std::thread::sleep(Duration::from_secs(8));
    // Its own has expired, and so have the first ones of those that it must now connect to.
    cluster.start_agent(2, "");
    let succeeds = || cluster.agent(2).run("chain", &json!([1, 1]))["status"] == "succeeded";
    cluster.wait_for_plan("chain", |plan| Cluster::nodes_of(plan).len() == 3);
    eventually("a run over all nodes", || succeeds().then_some(()));
}

#[test]
fn a_bad_join_is_refused_with_its_cause() {
    let (cluster, other) = (Cluster::start(1, "", ""), Cluster::start(0, "", ""));
    let token = |cluster: &Cluster, options: &str| {
        cluster.levada(&format!("token create {options}")).ends_with(0).0
    };
    let (good, foreign) = (token(&cluster, "--role join"), token(&other, "--role join"));
    let piece = |token: &str, number| token.trim().split('.').nth(number).unwrap().to_owned();
    for (join, why) in [
        (token(&cluster, "--role join --ttl 1ms"), "wrong or has expired"),
        (good.replace(&piece(&good, 1), &piece(&foreign, 1)), "wrong or has expired"),
        // Another controller answers at the token's address.
        (good.replace(&piece(&good, 3), &piece(&foreign, 3)), "another cluster"),
        (token(&cluster, "--role admin"), "not a join token"),
    ] {
        assert_says(&cluster.agent_command(1, &format!("--join {join}")).fails(1), &[why]);
    }
    assert_says(&cluster.agent_command(1, "").fails(1), &["in no cluster yet"]);
    let twin = format!(
        "agent --runtime process --name n0 --data-dir twin --listen 127.0.0.1:0 --join {good}"
    );
    assert_says(&cluster.levada(&twin).fails(1), &["already named n0"]);
    assert_says(&cluster.agent_command(0, "").fails(1), &["another levada is using it"]);
    assert_eq!(cluster.levada("nodes --json").json()["nodes"].as_array().unwrap().len(), 1);
}

#[test]
fn options_come_from_a_file_and_flags_win() {
    let cluster = Cluster::start(0, "", "");
    let config = crate::harness::documented("configuration.md", "Configuration", "toml");
    cluster.user.write("my agent.toml", format!("\u{feff}{}", config.replace('\n', "\r\n")));
    let (join, _) = cluster.levada("token create --role join").ends_with(0);
    let mut command = cluster.levada(&format!(
        "agent --runtime process --listen 127.0.0.1:0 --slots 3 --join {join} --config"
    ));
    let _agent = cluster.user.spawn(command.arg("my agent.toml"));
    cluster.wait_for_status(0, "up");
    let node = &cluster.levada("nodes --json").json()["nodes"][0];
    assert_eq!((&node["slots"], &node["memory_bytes"]), (&json!(3), &json!(16u64 << 30)));

    cluster.user.write("my agent.toml", "slots = 1\nslotz = 2");
    assert_says(
        &cluster.levada("agent --config").arg("my agent.toml").fails(2),
        &["line 2", "slotz"],
    );
}

#[test]
fn a_busy_workflow_does_not_starve_another() {
    let cluster = Cluster::start(1, "", "--slots 2");
    let yaml = "functions: {f: {handler: main.f}}\nsteps: [{foreach: '${ input }', as: n, steps: [{call: f}]}]";
    ["hog", "meek"]
        .into_iter()
        .for_each(|name| _ = cluster.deploy(name, yaml, "import time\ndef f(): time.sleep(0.1)"));
    let (agent, hog) = (cluster.agent(0), "workflow=\"hog\"");
    agent.post("/v1/workflows/hog/runs", &(0..20_000).collect()).json(202);
    eventually("a full node", || (agent.metric("instances", &[hog]) == 2.0).then_some(()));
    agent.output("meek", &json!([1, 2, 3]));
    assert!(agent.metric("active_runs", &[hog]) == 1.0 && agent.metric("instances", &[]) <= 2.0);
}

#[test]
fn a_restart_of_the_controller_takes_no_node_down() {
    let mut cluster = Cluster::start(4, "", "");
    cluster.controller = None;
    cluster.start_controller();
    std::thread::sleep(Duration::from_secs(8));
    assert!(!cluster.controller.as_ref().unwrap().log().contains("is down"));
}

#[test]
fn a_node_that_cannot_write_its_disk_or_is_dead_can_still_be_taken_out() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("chain", CHAIN, CHAIN_PYTHON);
    let (token, _) = cluster.levada("token create --role read").ends_with(0);
    eventually("a folder in the way", || {
        _ = std::fs::remove_file(cluster.user.path("n1/cluster.json"));
        std::fs::create_dir(cluster.user.path("n1/cluster.json")).ok()
    });
    assert_says(
        &cluster.levada(&format!("token revoke {token}")).fails(1),
        &["node n1 will forget"],
    );
    cluster.user.write("chain/new", "");
    assert_says(&cluster.levada("deploy chain").fails(1), &["node n1", "cluster.json"]);
    cluster.levada("drain n1").ends_with(0);
    cluster.levada("deploy chain").ends_with(0);

    cluster.agents[0] = None;
    cluster.wait_for_status(0, "down");
    cluster.levada("drain n0 --remove --lose-runs").ends_with(0);
}
