//! The rig leaves nothing on the host, however its test ends.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use levada_rig::Containerd;

use crate::fixture::{Fixture, HANG};

const IS_VICTIM: &str = "LEVADA_TEST_VICTIM";

/// Prints the cgroups of a container, and waits to be killed.
async fn play_victim() {
    let rig = Containerd::start().unwrap();
    let fixture = Fixture::for_containers(&rig, "test").await;
    let _running = fixture.bring_up("abandoned", HANG).await;
    let traces = rig.traces();
    let cgroups = traces.iter().filter_map(|trace| trace.strip_prefix("cgroup "));
    eprintln!("{}", cgroups.collect::<Vec<_>>().join("\t"));
    io::stdin().read_line(&mut String::new()).unwrap();
}

#[tokio::test]
async fn a_killed_test_takes_its_rig_with_it() {
    if env::var_os(IS_VICTIM).is_some() {
        return play_victim().await;
    }
    if Containerd::start().is_none() {
        return;
    }
    let tmp_dir = tempfile::tempdir().unwrap();
    let mut victim = Command::new(env::current_exe().unwrap())
        .args(["--exact", "rig::a_killed_test_takes_its_rig_with_it", "--nocapture"])
        .env(IS_VICTIM, "1")
        .env("TMPDIR", tmp_dir.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let cgroups = BufReader::new(victim.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let any_cgroup = || cgroups.split('\t').any(|cgroup| fs::exists(cgroup).unwrap());
    // Each program of the rig has its folder among its arguments.
    let processes = || {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let lines = entries.filter_map(|dir| fs::read_to_string(dir.path().join("cmdline")).ok());
        lines.filter(|line| line.contains(tmp_dir.path().to_str().unwrap())).collect::<Vec<_>>()
    };
    assert!(any_cgroup() && !processes().is_empty(), "{cgroups}");

    victim.kill().unwrap();
    victim.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while !processes().is_empty() {
        assert!(Instant::now() < deadline, "{:?}", processes());
        thread::sleep(Duration::from_millis(50));
    }
    assert!(!any_cgroup());
    let mut left = fs::read_dir(&tmp_dir).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(left.find(|name| name.to_string_lossy().starts_with("levada-")), None);
}
