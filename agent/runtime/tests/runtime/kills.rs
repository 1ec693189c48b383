//! An agent is killed at any moment, and `sweep` leaves nothing of its containers.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use futures_util::future::join_all;
use levada_rig::Containerd;
use levada_runtime::{Exit, Kind, Options, sweep};

use crate::fixture::Fixture;

const OWNER: &str = "killed";
const IS_AGENT: &str = "LEVADA_TEST_AGENT";
const CONTAINERS_AT_ONCE: usize = 4;

/// This test's program again, in a process that starts containers and then removes them.
struct Agent {
    process: Child,
    phases: Lines<BufReader<ChildStderr>>,
}

impl Agent {
    /// Returns as the agent begins `phase`.
    fn run_until(phase: &str, rig: &Containerd, tmp_dir: &Path) -> Agent {
        fs::create_dir_all(tmp_dir).unwrap();
        let mut process = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env(IS_AGENT, "1")
            .env("CONTAINERD_ADDRESS", rig.address())
            .env("LEVADA_IMAGE", rig.image())
            .env("TMPDIR", tmp_dir)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let phases = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut agent = Agent { process, phases };
        agent.wait_for(phase);
        agent
    }

    fn wait_for(&mut self, phase: &str) {
        let mut said = Vec::new();
        let mut lines = self.phases.by_ref().map(Result::unwrap);
        let reached = lines.any(|line| {
            said.push(line.clone());
            line == phase
        });
        assert!(reached, "the agent ended before `{phase}`: {said:#?}");
    }

    async fn play() {
        let fixture = Fixture::new(Options::from_env(Kind::Containerd, OWNER.into())).await;
        let launch = |n| fixture.launch(&format!("n{n}"), "time.sleep(600)").0;
        let launches: Vec<_> = (0..CONTAINERS_AT_ONCE).map(launch).collect();
        // The first parse is slow, and would take up moments in which containerd does nothing.
        "warm".parse::<oci_client::Reference>().unwrap();
        eprintln!("start");
        let started = join_all(launches.iter().map(|launch| fixture.runtime.start(launch))).await;
        eprintln!("remove");
        join_all(started.into_iter().map(|started| started.unwrap().0.remove())).await;
        eprintln!("done");
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// `None` if there is no rig, or if this process was the agent.
async fn set_up() -> Option<(Containerd, Fixture)> {
    if env::var_os(IS_AGENT).is_some() {
        Agent::play().await;
        return None;
    }
    let rig = Containerd::start()?;
    let fixture = Fixture::for_containers(&rig, OWNER).await;
    assert_eq!(fixture.run("pulls", "").await.0, Exit::Code(0));
    Some((rig, fixture))
}

/// `count` moments, spread over the time that this host takes from one phase to the next.
fn moments(
    rig: &Containerd,
    fixture: &Fixture,
    [from, to]: [&str; 2],
    count: u32,
) -> Vec<Duration> {
    let mut agent = Agent::run_until(from, rig, fixture.dir.path());
    let began = Instant::now();
    agent.wait_for(to);
    let length = began.elapsed();
    agent.process.wait().unwrap();
    (0..count).map(|n| length * n / count).collect()
}

async fn kill_and_sweep(phases: [&str; 2], count: u32) {
    let Some((rig, fixture)) = set_up().await else { return };
    for moment in moments(&rig, &fixture, phases, count) {
        let agent = Agent::run_until(phases[0], &rig, fixture.dir.path());
        thread::sleep(moment);
        drop(agent);
        sweep(&fixture.options).await.unwrap();
        assert_eq!([rig.leftovers(), rig.traces()].concat(), [""; 0], "killed after {moment:?}");
    }
}

#[tokio::test]
async fn while_it_starts_containers() {
    kill_and_sweep(["start", "remove"], 24).await;
}

#[tokio::test]
async fn while_it_removes_containers() {
    kill_and_sweep(["remove", "done"], 12).await;
}

#[tokio::test]
async fn and_the_sweep_comes_late_with_the_folders_gone() {
    let Some((rig, fixture)) = set_up().await else { return };
    let folders = fixture.dir.path().join("agents");
    for moment in moments(&rig, &fixture, ["start", "remove"], 12) {
        let _agent = Agent::run_until("start", &rig, &folders);
        thread::sleep(moment);
    }
    fs::remove_dir_all(folders).unwrap();
    // containerd gives up on a shim after two waits of five seconds.
    thread::sleep(Duration::from_secs(11));
    assert_ne!(rig.traces(), [""; 0]);
    sweep(&fixture.options).await.unwrap();
    assert_eq!([rig.leftovers(), rig.traces()].concat(), [""; 0]);
}
