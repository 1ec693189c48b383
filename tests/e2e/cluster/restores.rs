//! What a controller that was restored from an older backup learns from its agents.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::harness::{Api, Cluster, Finish, assert_says, documented, eventually};

const ECHO: &str = "steps: [{value: '${ input }'}]";
const WAITING: &str = "durability: step\nsteps: [{wait: go}]";
const TICKING: &str = "
schedules: [{cron: '* * * * * *', missed: all, overlap: allow}]
steps: [{value: '${ input }'}]";

fn follow_manual(cluster: &Cluster, heading: &str) {
    let script = format!("systemctl() {{ :; }}\n{}", documented("production.md", heading, "sh"));
    cluster.user.command("sh").args(["-ec", &script]).ends_with(0);
}

fn back_up(cluster: &Cluster) {
    follow_manual(cluster, "Backing up");
}

fn restore(cluster: &mut Cluster) {
    cluster.controller = None;
    fs::remove_dir_all(cluster.user.path("controller")).unwrap();
    follow_manual(cluster, "Restoring");
    cluster.start_controller();
}

/// Restarts the controller with a changed `controller.json`.
fn edit_state(cluster: &mut Cluster, edit: impl FnOnce(&mut Value)) {
    cluster.controller = None;
    let path = cluster.user.path("controller/controller.json");
    let mut file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut file["contents"]);
    fs::write(&path, file.to_string()).unwrap();
    cluster.start_controller();
}

fn status_of(cluster: &Cluster, number: usize) -> Option<Value> {
    let nodes = cluster.api().get("/v1/nodes").json(200);
    let mut nodes = nodes["nodes"].as_array().unwrap().iter();
    nodes.find(|node| node["name"] == format!("n{number}")).map(|node| node["status"].clone())
}

fn wait_for_status(cluster: &Cluster, number: usize, status: &str) {
    eventually(status, || status_of(cluster, number).filter(|now| now == status));
}

/// Joins the next agent, which may not be the last in the list of nodes.
fn join(cluster: &mut Cluster) {
    let (token, _) = cluster.levada("token create --role join").ends_with(0);
    cluster.agents.push(None);
    let number = cluster.agents.len() - 1;
    cluster.start_agent(number, &format!("--join {token}"));
    wait_for_status(cluster, number, "up");
}

fn post_with_key(api: &Api, workflow: &str, key: &str) -> (u16, Value) {
    let answer = api.with_key(key).post(&format!("/v1/workflows/{workflow}/runs"), &json!({}));
    (answer.status, serde_json::from_slice(&answer.body).unwrap())
}

/// Returns the id of the key's run, once the workflow's coordinator answers.
fn run_of_key(api: &Api, workflow: &str, key: &str) -> String {
    let (_, run) = eventually("the coordinator", || {
        Some(post_with_key(api, workflow, key)).filter(|(status, _)| *status != 503)
    });
    run["id"].as_str().unwrap_or_else(|| panic!("{run}")).to_owned()
}

fn home_of(run: &str) -> &str {
    run.split('-').next().unwrap()
}

/// Waits for three more firings, and checks that none on any node ran twice.
fn assert_fires_once(api: &Api) {
    let keys = || {
        let listed = api.get("/v1/runs?workflow=app&limit=1000").json(200);
        let runs = listed["runs"].as_array().unwrap().iter();
        let keys = Vec::from_iter(runs.map(|run| run["key"].as_str().unwrap().to_owned()));
        (listed["missing_nodes"] == json!([])).then_some(keys)
    };
    let before = eventually("all nodes", keys).len();
    let keys = eventually("firings", || keys().filter(|keys| keys.len() >= before + 3));
    assert_eq!(BTreeSet::from_iter(&keys).len(), keys.len(), "{keys:?}");
}

#[test]
fn no_key_or_firing_runs_twice_after_a_restore_from_before_a_drain() {
    let mut cluster = Cluster::start(1, "", "");
    cluster.deploy("app", TICKING, "");
    let early = run_of_key(&cluster.agent(0), "app", "early");
    cluster.add_agent();
    back_up(&cluster);
    cluster.levada("drain n0").ends_with(0);
    cluster.levada("drain n0 --undo").ends_with(0);
    let late = run_of_key(&cluster.agent(0), "app", "late");
    assert_eq!([home_of(&early), home_of(&late)], ["0", "1"]);
    assert_fires_once(&cluster.agent(0));

    // The backup names n0 as the coordinator, and the true coordinator is down.
    cluster.agents[1] = None;
    restore(&mut cluster);
    wait_for_status(&cluster, 1, "down");
    assert_eq!(post_with_key(&cluster.agent(0), "app", "late").0, 503);

    cluster.start_agent(1, "");
    for api in cluster.api().agents() {
        assert_eq!(run_of_key(&api, "app", "early"), early);
        assert_eq!(run_of_key(&api, "app", "late"), late);
    }
    assert_fires_once(&cluster.agent(0));
}

#[test]
fn a_node_that_joined_after_the_backup_comes_back_with_its_runs_and_keys() {
    let mut cluster = Cluster::start(0, "", "");
    back_up(&cluster);
    cluster.add_agent();
    cluster.deploy("app", WAITING, "");
    let waiting = run_of_key(&cluster.agent(0), "app", "once");
    cluster.agents[0] = None;

    // Nothing tells the controller of n0 before n1 joins and becomes the coordinator.
    restore(&mut cluster);
    join(&mut cluster);
    cluster.deploy("app", ECHO, "");
    let newer = run_of_key(&cluster.agent(1), "app", "newer");
    assert_ne!(home_of(&newer), home_of(&waiting));

    cluster.start_agent(0, "");
    wait_for_status(&cluster, 0, "up");
    // A change returns once every node has it, and so also knows of n0.
    cluster.levada("token create --role read").ends_with(0);
    for api in cluster.api().agents() {
        assert_eq!(run_of_key(&api, "app", "once"), waiting);
        assert_eq!(run_of_key(&api, "app", "newer"), newer);
    }
    cluster.levada(&format!("signal {waiting} go 7")).ends_with(0);
    assert_eq!(
        cluster.agent(1).get(&format!("/v1/runs/{waiting}?wait=true")).json(200)["output"],
        7
    );
}

#[test]
fn a_workflow_that_the_backup_lacks_takes_no_keys_until_every_node_is_back() {
    let mut cluster = Cluster::start(2, "", "");
    back_up(&cluster);
    cluster.agents[0] = None;
    cluster.deploy("app", ECHO, "");
    let first = run_of_key(&cluster.agent(1), "app", "once");

    // Only n1 knows that it is the coordinator.
    cluster.agents[1] = None;
    restore(&mut cluster);
    cluster.start_agent(0, "");
    let (_, warnings) = cluster.levada("deploy app").ends_with(0);
    assert_says(&warnings, &["takes no idempotency keys", "node n1"]);
    let (status, problem) = post_with_key(&cluster.agent(0), "app", "once");
    assert_eq!(status, 503);
    assert_says(problem["detail"].as_str().unwrap(), &["restored", "node n1"]);
    assert_eq!(cluster.agent(0).output("app", &json!(1)), 1);

    cluster.start_agent(1, "");
    assert_eq!(run_of_key(&cluster.agent(0), "app", "once"), first);
}

#[test]
fn a_controller_on_a_snapshot_of_its_disk_learns_of_later_joins_and_removals() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.deploy("app", ECHO, "");
    let state_file = cluster.user.path("controller/controller.json");
    let snapshot = fs::read(&state_file).unwrap();
    (0..2).for_each(|_| cluster.add_agent());
    for number in [0, 1] {
        cluster.levada(&format!("drain n{number} --remove")).ends_with(0);
        cluster.agents[number] = None;
    }
    let first = run_of_key(&cluster.agent(2), "app", "once");

    // Written in place, so that the folder shows no sign of a restore.
    cluster.controller = None;
    fs::write(&state_file, snapshot).unwrap();
    cluster.start_controller();
    [2, 3].into_iter().for_each(|number| wait_for_status(&cluster, number, "up"));
    assert_eq!([0, 1].map(|number| status_of(&cluster, number)), [None, None]);
    assert_says(&cluster.agent_command(0, "").fails(1), &["was removed from the cluster"]);

    join(&mut cluster);
    assert_eq!(run_of_key(&cluster.agent(4), "app", "once"), first);
    cluster.deploy("other", ECHO, "");
    run_of_key(&cluster.agent(4), "other", "once");
}

#[test]
fn a_node_that_an_older_release_removed_stays_removed() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.levada("drain n1 --remove").ends_with(0);
    cluster.agents.fill_with(|| None);
    // Commit 9d924c9 kept no list of removed nodes.
    edit_state(&mut cluster, |state| {
        state.as_object_mut().unwrap().remove("lists_removed").unwrap();
        state["cluster"].as_object_mut().unwrap().remove("removed").unwrap();
    });
    assert_says(&cluster.agent_command(1, "").fails(1), &["was removed from the cluster"]);
}

#[test]
fn a_run_under_way_outlives_a_restore_that_lacks_its_workflow_and_its_node() {
    let mut cluster = Cluster::start(1, "", "");
    back_up(&cluster);
    cluster.add_agent();
    let yaml = "
durability: step
functions: {f: {handler: main.f}}
steps: [{id: one, call: f}, {wait: go}, {id: two, call: f}]";
    let python = "
def f():
    with open('../calls', 'a') as calls:
        return calls.write('x')";
    cluster.deploy("app", yaml, python);
    let home = cluster.agent(1);
    let run = home.post("/v1/workflows/app/runs", &json!({})).json(202)["id"].take();
    let run = run.as_str().unwrap();
    eventually("the first call to be on record", || {
        let steps = home.get(&format!("/v1/runs/{run}/steps")).json(200);
        let mut steps = steps["steps"].as_array().unwrap().iter();
        steps.any(|step| step["step"] == "one" && step["status"] == "succeeded").then_some(())
    });

    restore(&mut cluster);
    eventually("the backup to be in force", || {
        (home.get("/v1/workflows").json(200)["workflows"] == json!([])).then_some(())
    });
    wait_for_status(&cluster, 1, "up");
    cluster.levada(&format!("signal {run} go")).ends_with(0);
    assert_eq!(home.get(&format!("/v1/runs/{run}?wait=true")).json(200)["status"], "succeeded");
    assert_eq!(fs::read_to_string(cluster.user.path("calls")).unwrap(), "xx");
}

#[test]
fn a_restart_is_no_restore_and_waits_for_no_node() {
    let mut cluster = Cluster::start(2, "", "");
    cluster.agents[1] = None;
    cluster.controller = None;
    cluster.start_controller();
    cluster.deploy("app", ECHO, "");
    assert_eq!(post_with_key(&cluster.agent(0), "app", "once").0, 202);
}

#[test]
fn revisions_rise_after_a_restore_on_a_machine_whose_clock_is_behind() {
    let mut cluster = Cluster::start(1, "", "");
    back_up(&cluster);
    // Revisions start from the clock, so this is what a clock far ahead leaves behind.
    let ahead = 1u64 << 62;
    edit_state(&mut cluster, |state| state["cluster"]["revision"] = ahead.into());
    cluster.deploy("app", ECHO, "");
    let plan_id = |cluster: &Cluster| {
        let file = fs::read(cluster.user.path("n0/cluster.json")).unwrap();
        let saved: Value = serde_json::from_slice(&file).unwrap();
        saved["contents"]["deployments"][0]["id"].as_u64().unwrap()
    };
    let lost = plan_id(&cluster);
    restore(&mut cluster);
    wait_for_status(&cluster, 0, "up");
    // This returns once the agent has connected, and has the change.
    cluster.levada("token create --role read").ends_with(0);
    cluster.deploy("app", ECHO, "");
    assert!(lost > ahead && plan_id(&cluster) > lost);
}
