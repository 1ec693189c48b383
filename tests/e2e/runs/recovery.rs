use std::time::{Duration, Instant};

use levada_rig::Containerd;
use rustix::process::Signal;
use serde_json::json;

use super::{PYTHON, calls, chain, ended, names_called, remove, start, wait_for_calls};
use crate::harness::{Cluster, Finish, User, eventually};

/// A run that is held in `b`. Gives it with its home, and the other node that `b` is on.
fn held_elsewhere(cluster: &Cluster, input: &serde_json::Value) -> (String, usize, usize) {
    cluster.agent(0).output("app", &json!(0));
    let worker: usize = calls(&cluster.user)[1].node[1..].parse().unwrap();
    remove(&cluster.user, "calls");
    cluster.user.write("hold-b", "");
    let home = (worker + 1) % cluster.agents.len();
    let run = start(&cluster.agent(home), "app", input);
    wait_for_calls(&cluster.user, "ab");
    (run, home, worker)
}

/// Under `run`, `a` is kept only if its record had been written in time.
#[track_caller]
fn assert_called(cluster: &Cluster, durability: &str, expected: &str) {
    let called = names_called(&cluster.user);
    assert!(called == expected || durability == "run" && called == "abbc", "{called}");
}

#[test]
fn the_work_of_a_lost_agent_goes_to_others_without_the_controller_or_a_retry() {
    for (durability, expected) in [("none", "ababc"), ("run", "ababc"), ("step", "abbc")] {
        let mut cluster = Cluster::start(3, "", "");
        cluster.deploy("app", &chain(&format!("durability: {durability}")), PYTHON);
        let input = json!("x".repeat(1 << 20));
        let (run, home, worker) = held_elsewhere(&cluster, &input);
        (cluster.controller, cluster.agents[worker]) = (None, None);
        let killed = Instant::now();
        eventually("`b` again", || {
            (names_called(&cluster.user).matches('b').count() == 2).then_some(())
        });
        println!("{durability}: the work resumed after {:?}", killed.elapsed());
        remove(&cluster.user, "hold-b");
        assert!(ended(&cluster.agent(home), &run)["output"] == input);
        assert_called(&cluster, durability, expected);
        assert!(calls(&cluster.user).iter().all(|call| call.id == format!("{run}.{}", call.name)));
        assert!(cluster.agent(home).metric("recoveries_total", &[]) >= 1.0);
    }
}

#[test]
fn a_restarted_home_goes_on_as_its_durability_says() {
    for (durability, expected) in [("none", "ab"), ("run", "ababc"), ("step", "abbc")] {
        let mut cluster = Cluster::start(2, "", "");
        cluster.deploy("app", &chain(&format!("durability: {durability}")), PYTHON);
        let input = json!({"text": "é".repeat(1 << 20), "big": u64::MAX, "a": [0.1]});
        let earlier = cluster.agent(0).run("app", &input);
        remove(&cluster.user, "calls");
        let (run, home, worker) = held_elsewhere(&cluster, &input);
        cluster.agents[home] = None;
        eventually("the orphan to be stopped", || {
            (cluster.agent(worker).metric("active_calls", &[]) == 0.0).then_some(())
        });
        cluster.agents[worker] = None;
        remove(&cluster.user, "hold-b");
        [worker, home].into_iter().for_each(|agent| cluster.start_agent(agent, ""));

        let again = cluster.agent(0).get(&format!("/v1/runs/{}", earlier["id"].as_str().unwrap()));
        if durability == "none" {
            assert_eq!(
                [again.status, cluster.agent(home).get(&format!("/v1/runs/{run}")).status],
                [404; 2]
            );
            let journal = std::fs::read_dir(cluster.user.path("n0/journal")).unwrap();
            assert!(
                journal
                    .flatten()
                    .all(|file| std::fs::read(file.path()).unwrap().iter().all(|byte| *byte == 0))
            );
        } else {
            assert!(again.json(200) == earlier);
            assert!(ended(&cluster.agent(home), &run)["output"] == input);
        }
        assert_called(&cluster, durability, expected);
    }
}

#[test]
fn on_sigterm_an_agent_takes_no_runs_and_finishes_its_own_and_its_part_in_others() {
    for stops_home in [true, false] {
        let mut cluster = Cluster::start(3, "", "");
        cluster.deploy("app", &chain(""), PYTHON);
        let input = json!("x".repeat(20 << 20));
        let (run, home, worker) = held_elsewhere(&cluster, &input);
        let (stopped, api) = (if stops_home { home } else { worker }, cluster.agent(home));
        let mut agent = cluster.agents[stopped].take().unwrap();
        agent.signal(Signal::TERM);
        eventually("it to close", || {
            (cluster.agent(stopped).get("/readyz").status == 503).then_some(())
        });
        assert_eq!(cluster.agent(stopped).post("/v1/workflows/app/runs", &json!(1)).status, 503);
        // Its answer is too large to be sent at once.
        let (asked, run_asked) = (cluster.agent(stopped), run.clone());
        let waiter = std::thread::spawn(move || ended(&asked, &run_asked));
        std::thread::sleep(Duration::from_secs(2));
        remove(&cluster.user, "hold-b");
        assert!(waiter.join().unwrap()["output"] == input);
        assert!(agent.wait().success());
        assert_eq!(names_called(&cluster.user), "abc");
        if stops_home {
            cluster.start_agent(home, "");
        }
        assert!(ended(&api, &run)["output"] == input);
        assert_eq!(names_called(&cluster.user), "abc");
    }
}

#[test]
fn a_stop_that_is_cut_short_fails_no_run() {
    let mut cluster = Cluster::start(1, "", "--stop-timeout 100ms");
    cluster.deploy("app", &chain("durability: step"), PYTHON);
    cluster.user.write("hold-b", "");
    let run = start(&cluster.agent(0), "app", &json!(7));
    wait_for_calls(&cluster.user, "ab");
    let mut agent = cluster.agents[0].take().unwrap();
    agent.signal(Signal::TERM);
    assert!(agent.wait().success());
    remove(&cluster.user, "hold-b");
    cluster.start_agent(0, "");
    assert_eq!(ended(&cluster.agent(0), &run)["output"], 7);
    assert_eq!(names_called(&cluster.user), "abbc");
}

#[test]
fn max_instances_holds_across_a_restart() {
    let mut cluster = Cluster::start(1, "", "");
    let yaml = "functions: {f: {handler: main.f, max_instances: 1}}
steps: [{foreach: '${ input }', as: n, steps: [{call: f}]}]";
    // The lock is an instance's for life. The regular expression never lets another thread run.
    let python = "import fcntl, os, re
lock = open('../lock', 'w')
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
def f():
    if not os.path.exists('../busy'):
        open('../busy', 'w').close()
        re.match('(a+)+b', 'a' * 99)";
    cluster.deploy("app", yaml, python);
    let run = start(&cluster.agent(0), "app", &json!([1, 2, 3]));
    eventually("a busy instance", || cluster.user.path("busy").exists().then_some(()));
    cluster.agents[0] = None;
    cluster.start_agent(0, "");
    assert_eq!(ended(&cluster.agent(0), &run)["output"], json!([null, null, null]));
}

#[test]
fn a_restarted_agent_clears_away_its_former_containers_and_files() {
    let Some(containerd) = Containerd::start() else { return };
    let mut cluster = Cluster::of(User::with(&containerd), "containerd", 1, "", "");
    let yaml = "functions: {f: {handler: main.f}}\nsteps: [{call: f}]";
    cluster.deploy(
        "app",
        yaml,
        "import tempfile, time\ndef f(): tempfile.mkstemp(); time.sleep(1000)",
    );
    let run = start(&cluster.agent(0), "app", &json!({}));
    let scratch_files = || {
        let entries =
            walkdir::WalkDir::new(cluster.user.path("n0/work/instances")).into_iter().flatten();
        entries
            .filter(|entry| {
                entry.file_type().is_file()
                    && entry.file_name().to_string_lossy().starts_with("tmp")
            })
            .map(|entry| entry.into_path())
            .collect::<Vec<_>>()
    };
    let files = eventually("its file", || Some(scratch_files()).filter(|files| !files.is_empty()));
    let former: Vec<String> =
        containerd.leftovers().into_iter().filter(|thing| thing.starts_with("container")).collect();
    assert_eq!(former.len(), 1);

    cluster.agents[0] = None;
    cluster.start_agent(0, "");
    assert!(!containerd.leftovers().contains(&former[0]) && !files[0].exists());
    cluster.levada(&format!("cancel {run} --url {}", cluster.agent(0).url)).ends_with(0);
    let mut agent = cluster.agents[0].take().unwrap();
    agent.signal(Signal::TERM);
    assert!(agent.wait().success());
    assert_eq!(containerd.leftovers(), [""; 0]);
}

#[test]
fn an_agent_that_is_stopped_while_a_container_starts_leaves_nothing() {
    let Some(mut containerd) = Containerd::start() else { return };
    let mut cluster = Cluster::of(User::with(&containerd), "containerd", 1, "", "");
    let yaml = "timeout: 1500ms
functions: {f: {handler: main.f, grace: 1ms, max_instances: 3}}
steps: [{parallel: [{id: a, call: f}, {id: b, call: f}, {id: c, call: f}]}]";
    cluster.deploy("app", yaml, "import time\ndef f(): time.sleep(1000)");
    // So that two starts are still under way when the run has timed out and the agent stops.
    containerd.signal("STOP");
    start(&cluster.agent(0), "app", &json!({}));
    let mut agent = cluster.agents[0].take().unwrap();
    agent.signal(Signal::TERM);
    std::thread::sleep(Duration::from_millis(2200));
    containerd.signal("CONT");
    assert!(agent.wait().success());
    assert_eq!(containerd.leftovers(), [""; 0]);
}

#[test]
fn a_lost_pack_keeps_no_other_workflow_from_running_without_the_controller() {
    let mut cluster = Cluster::start(1, "", "");
    let lost = cluster.deploy("lost", &chain(""), PYTHON);
    cluster.deploy("app", &chain(""), PYTHON);
    (cluster.controller, cluster.agents[0]) = (None, None);
    remove(&cluster.user, &format!("n0/packs/{}.tar", lost.split_whitespace().last().unwrap()));
    cluster.start_agent(0, "");
    assert_eq!(cluster.agent(0).output("app", &json!(1)), 1);
    assert_eq!(cluster.agent(0).post("/v1/workflows/lost/runs", &json!(1)).status, 503);
    assert_eq!(
        cluster.agent(0).get("/v1/runs/7-1-1").status,
        503,
        "that node may have joined since"
    );
}

#[test]
fn the_controller_sends_no_client_to_an_agent_that_stops() {
    let mut cluster = Cluster::start(2, "--log-level debug", "");
    cluster.deploy("app", &chain(""), PYTHON);
    cluster.deploy("quick", "steps: [{value: 1}]", "");
    cluster.user.write("hold-b", "");
    start(&cluster.agent(0), "app", &json!(7));
    wait_for_calls(&cluster.user, "ab");
    let mut agent = cluster.agents[0].take().unwrap();
    agent.signal(Signal::TERM);
    agent.wait_for("finishing its work");
    let invoke = || cluster.levada("invoke quick").output().unwrap().status.success();
    eventually("a run on the other agent", || invoke().then_some(()));
    assert_eq!(cluster.agent(0).get("/readyz").status, 503, "it should still be finishing");
    remove(&cluster.user, "hold-b");
    assert!(agent.wait().success());
    cluster.controller.as_mut().unwrap().wait_for("said goodbye");
}
