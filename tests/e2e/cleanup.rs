use levada_rig::Containerd;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Daemon, User, assert_says, eventually};

/// A run whose function has a subprocess, and is in a computation that no signal handler can stop.
fn stuck_run(user: &User, runtime: &str) -> Daemon {
    let python = "
import subprocess
def f():
    subprocess.Popen(['sleep', '300'])
    print('stuck')
    sum(range(10 ** 10))
";
    user.workflow("stuck", "functions: {f: {handler: main.f}}\nsteps: [{call: f}]", python);
    let mut run = user.spawn(&mut user.levada(&format!("run stuck --nodes 2 --runtime {runtime}")));
    run.wait_for("[f] stuck");
    run
}

fn kill_agents(user: &User) {
    for pid in user.pids_of("local-agent").into_iter().filter_map(Pid::from_raw) {
        _ = kill_process(pid, Signal::KILL);
    }
}

fn every_ending_leaves_nothing(user: &User, runtime: &str, no_containers: impl Fn() -> bool) {
    let clean = || user.left_nothing() && no_containers();
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let mut run = stuck_run(user, runtime);
        assert!(!clean());
        run.signal(signal);
        assert_eq!(run.wait().code(), Some(status));
        eventually("the subprocess's end", || clean().then_some(()));
    }

    let run = stuck_run(user, runtime);
    run.signal(Signal::KILL);
    eventually("the agents to clean up", || clean().then_some(()));

    let run = stuck_run(user, runtime);
    run.signal(Signal::STOP);
    kill_agents(user);
    run.signal(Signal::KILL);
    eventually("the janitor to clean up", || clean().then_some(()));

    let mut run = stuck_run(user, runtime);
    kill_agents(user);
    assert_eq!(run.wait().code(), Some(1));
    assert_says(&run.log(), &["error: "]);
    eventually("the janitor to clean up", || clean().then_some(()));
}

#[test]
fn no_process_is_left() {
    every_ending_leaves_nothing(&User::new(), "process", || true);
}

#[test]
fn no_container_is_left() {
    let Some(containerd) = Containerd::start() else { return };
    let no_containers = || containerd.leftovers().is_empty() && containerd.traces().is_empty();
    every_ending_leaves_nothing(&User::with(&containerd), "containerd", no_containers);
}
