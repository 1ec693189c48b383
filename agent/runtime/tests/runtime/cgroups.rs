//! The cgroups that the `process` runtime makes, and where it makes none.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, mem, thread};

use futures_util::FutureExt;
use levada_runtime::{Exit, Options, process_cgroups, sweep};
use rustix::fs::{XattrFlags, setxattr};

use crate::fixture::{Fixture, HANG, assert_says, cgroup_of, is_v1, read_to_end};

const DAEMON: &str = "subprocess.Popen(['sleep', '600'], start_new_session=True)";
/// Set when a test runs again, in the surroundings that it names.
const AGAIN: &str = "LEVADA_TEST_AGAIN";

#[tokio::test]
async fn the_limits_are_set_below_our_own_cgroup() {
    let Some(fixture) = Fixture::with_cgroups().await else { return };
    let (mut launch, _listener) = fixture.launch("limited", HANG);
    launch.cpu = 0.5;
    let (sandbox, _output) = fixture.runtime.start(&launch).await.unwrap();
    let [memory, cpu] = ["memory", "cpu"].map(|it| cgroup_of(sandbox.pid().unwrap(), it));
    let own = cgroup_of(std::process::id(), "memory");
    let origin = own.parent().filter(|_| own.ends_with("levada-self")).unwrap_or(&own);
    assert_eq!(memory.parent(), Some(origin));

    let read = |dir: &Path, file| fs::read_to_string(dir.join(file)).ok();
    let (limit, (swap, no_swap), (share, half)) = match is_v1() {
        true => ("memory.limit_in_bytes", ("memory.swappiness", "0\n"), ("cpu.shares", "512\n")),
        false => ("memory.max", ("memory.swap.max", "0\n"), ("cpu.weight", "50\n")),
    };
    assert_eq!(read(&memory, limit).unwrap(), "134217728\n");
    assert_eq!(read(&memory, swap).unwrap(), no_swap);
    assert_eq!(read(&cpu, share).unwrap(), half);
    sandbox.remove().await;
    assert!(!memory.exists() && !cpu.exists());
}

#[tokio::test]
async fn running_out_of_memory_is_told_from_other_ends() {
    let Some(fixture) = Fixture::with_cgroups().await else { return };
    let outgrow = "b'x' * (256 << 20)";
    assert_eq!(fixture.run("outgrows", outgrow).await.0, Exit::OutOfMemory);
    let script = format!("sys.exit(-subprocess.call(['python3', '-c', {outgrow:?}]))");
    assert_eq!(fixture.run("loses-a-child", &script).await.0, Exit::Code(9));
    assert_eq!(fixture.run("killed", "os.kill(os.getpid(), 9)").await.0, Exit::Signal(9));
}

#[tokio::test]
async fn a_child_that_left_the_group_is_killed() {
    let Some(fixture) = Fixture::with_cgroups().await else { return };
    let (sandbox, output) = fixture.bring_up("removed", &format!("{DAEMON}; {HANG}")).await;
    sandbox.remove().await;
    assert_eq!(read_to_end(output).await, "");
    assert_eq!(fixture.run("ends", DAEMON).await, (Exit::Code(0), String::new()));
}

#[tokio::test]
async fn sweep_takes_one_owner_and_spares_another() {
    let Some(dead) = Fixture::with_cgroups().await else { return };
    let owner = format!("{}-2", dead.options.owner);
    let live = Fixture::new(Options { owner, ..dead.options.clone() }).await;
    let (mut spared, _output) = live.bring_up("one", HANG).await;
    let (abandoned, output) = dead.bring_up("one", &format!("{DAEMON}; {HANG}")).await;
    let dirs = ["memory", "cpu"].map(|it| cgroup_of(abandoned.pid().unwrap(), it));
    mem::forget(abandoned);

    sweep(&dead.options).await.unwrap();
    assert_eq!(read_to_end(output).await, "");
    assert!(!dirs.iter().any(|dir| dir.exists()));
    assert_eq!(spared.exited().now_or_never(), None);
    spared.remove().await;
}

#[tokio::test]
async fn a_failed_start_leaves_no_cgroup() {
    let Some(fixture) = Fixture::with_cgroups().await else { return };
    let (sandbox, _output) = fixture.bring_up("finds-the-parent", HANG).await;
    let parent = cgroup_of(sandbox.pid().unwrap(), "memory").parent().unwrap().to_owned();
    sandbox.remove().await;

    let (mut launch, _listener) = fixture.launch("fails", "");
    launch.folder = "/nonexistent".into();
    assert_says(fixture.runtime.start(&launch).await.err().unwrap(), &["/nonexistent"]);
    assert_says(process_cgroups().unwrap(), &["`memory`", parent.to_str().unwrap()]);
    let names = fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().file_name());
    let failed = format!("{}.fails", fixture.options.owner);
    assert_eq!(names.filter(|name| name.to_string_lossy().contains(&failed)).count(), 0);
}

/// Runs the current test again through `command`, which ends in this program.
fn passes_again(mut command: Command, surroundings: &str) {
    command.args(["--exact", thread::current().name().unwrap()]).env(AGAIN, surroundings);
    assert_says(String::from_utf8_lossy(&command.output().unwrap().stdout), &["ok. 1 passed"]);
}

async fn runs_without_a_cgroup(reason: &str) {
    assert_says(process_cgroups().unwrap_err(), &[reason]);
    let fixture = Fixture::for_processes().await;
    let (sandbox, _output) = fixture.bring_up("free", &format!("b'x' * (160 << 20); {HANG}")).await;
    assert!(sandbox.memory().is_none() && sandbox.pid().is_some());
    sandbox.remove().await;
    sweep(&fixture.options).await.unwrap();
}

#[tokio::test]
async fn without_the_right_a_process_runs_unlimited() {
    if env::var_os(AGAIN).is_some() {
        return runs_without_a_cgroup("Permission denied").await;
    }
    if !rustix::process::geteuid().is_root() {
        return levada_rig::skip("becoming another user needs root");
    }
    let mut nobody = Command::new("/proc/self/exe");
    nobody.uid(65534).gid(65534).env_clear().env("PATH", "/usr/bin:/bin");
    passes_again(nobody, "nobody");
}

#[tokio::test]
async fn on_v2_a_delegated_unit_is_divided_and_a_login_is_left_alone() {
    match env::var(AGAIN).as_deref() {
        Ok("login.scope") => return runs_without_a_cgroup("Delegate=yes").await,
        Ok(_) => {
            // The second finds itself moved already, as another agent would.
            for fixture in [Fixture::for_processes().await, Fixture::for_processes().await] {
                assert_eq!(fixture.run("big", "b'x' * (256 << 20)").await.0, Exit::OutOfMemory);
            }
            return;
        }
        Err(_) => {}
    }
    if is_v1() {
        return;
    }
    let Some(fixture) = Fixture::with_cgroups().await else { return };
    let (sandbox, _output) = fixture.bring_up("finds-the-parent", HANG).await;
    let beside = cgroup_of(sandbox.pid().unwrap(), "memory");
    sandbox.remove().await;

    for (unit, is_delegated) in [("login.scope", false), ("delegated.service", true)] {
        let dir = beside.with_file_name(format!("levada.{}.{unit}", fixture.options.owner));
        fs::create_dir(&dir).unwrap();
        if is_delegated {
            setxattr(&dir, "user.delegate", b"1", XattrFlags::empty()).unwrap();
        }
        // The shell stays, as a second process in the unit.
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo $$ >"$0/cgroup.procs" && "$@"; exit"#]);
        shell.arg(&dir).arg(env::current_exe().unwrap());
        passes_again(shell, unit);
        let children = fs::read_dir(&dir).unwrap().flatten().filter(|it| it.path().is_dir());
        let children: Vec<_> = children.map(|it| it.file_name()).collect();
        assert_eq!(children, Vec::from_iter(is_delegated.then_some("levada-self")));
    }
    sweep(&fixture.options).await.unwrap();
}
