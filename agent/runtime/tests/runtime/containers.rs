//! A container's confinement, and clearing containers away.

use std::fs;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use levada_rig::Containerd;
use levada_runtime::{Exit, Kind, Options, Runtime, sweep};

use crate::fixture::{Fixture, HANG, assert_says, read_to_end};

#[tokio::test]
async fn a_container_is_confined() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    let script = "import ctypes, errno, threading
status = dict(line.split(':') for line in open('/proc/self/status'))
print('ids', os.getuid(), os.getgid(), os.getpid())
print('privileges', *(int(status[key], 16) for key in ['CapBnd', 'CapEff', 'NoNewPrivs']))
paths = ['/', '.', sys.path[0], '/etc/hosts', '/proc/sys', '/tmp', '/dev/shm']
print('writable', *(path for path in paths if not os.statvfs(path).f_flag & os.ST_RDONLY))
print('env', os.environ['HOME'], os.environ['PATH'], *sorted(os.environ))
# With no flags this does nothing, and only the filter would refuse it.
print('unshare', ctypes.CDLL(None, use_errno=True).unshare(0), errno.errorcode[ctypes.get_errno()])
threading.Thread(target=print, args=['threads work']).start()";
    let expected = "ids 65534 65534 1
privileges 0 0 1
writable /tmp /dev/shm
env /tmp /usr/bin:/bin HOME LANG LEVADA_SOCKET PATH SCRIPT TMPDIR
unshare -1 EPERM
threads work
";
    assert_eq!(fixture.run("looks-around", script).await, (Exit::Code(0), expected.into()));
}

#[tokio::test]
async fn running_out_of_memory_is_told_from_other_ends() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    let outgrow = "b'x' * (256 << 20)";
    let (exit, _) = fixture.run("outgrows", outgrow).await;
    assert_eq!((exit, exit.to_string().as_str()), (Exit::OutOfMemory, "ran out of memory"));
    assert_eq!(fixture.run("fits", "b'x' * (64 << 20)").await.0, Exit::Code(0));

    let script = format!("sys.exit(-subprocess.call(['python3', '-c', {outgrow:?}]))");
    assert_eq!(fixture.run("loses-a-child", &script).await.0, Exit::Code(9));

    let (mut killed, _output) = fixture.bring_up("killed", HANG).await;
    rig.ctr(&["tasks", "kill", "--signal", "KILL", rig.ctr(&["tasks", "list", "--quiet"]).trim()]);
    assert_eq!(killed.exited().await, Exit::Signal(9));
    killed.remove().await;
}

#[tokio::test]
async fn an_absent_containerd_is_explained() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options {
        containerd_address: dir.path().join("containerd.sock"),
        ..Options::from_env(Kind::Containerd, "test".into())
    };
    let error = Runtime::connect(options.clone()).await.err().unwrap();
    assert_says(error, &["containerd.sock", "No such file", "CONTAINERD_ADDRESS"]);

    drop(UnixListener::bind(&options.containerd_address).unwrap());
    let error = Runtime::connect(options).await.err().unwrap();
    assert_says(error, &["containerd.sock", "check that containerd is running"]);
}

#[tokio::test]
async fn a_failed_start_leaves_nothing() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    let (mut launch, _listener) = fixture.launch("no-python", "");
    launch.env.push(("PATH".into(), "/nonexistent".into()));
    let error = fixture.runtime.start(&launch).await.err().unwrap();
    assert_says(error, &[rig.image(), "executable file not found"]);
    assert_eq!([rig.leftovers(), rig.traces()].concat(), [""; 0]);
    let entries = fs::read_dir(&launch.instance_dir).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
    names.sort();
    assert_eq!(names, ["hosts", "resolv.conf", "socket"], "files that go with their folder");
}

#[tokio::test]
async fn sweep_takes_one_owner_and_spares_another() {
    let Some(rig) = Containerd::start() else { return };
    let dead = Fixture::for_containers(&rig, "cluster").await;
    let live = Fixture::for_containers(&rig, "cluster-2").await;
    sweep(&dead.options).await.unwrap();

    let (mut spared, _output) = live.bring_up("one", HANG).await;
    let of_the_live = rig.leftovers();
    assert_eq!(of_the_live.len(), 3, "a task, a container and a snapshot");
    let (_, output) = dead.bring_up("one", HANG).await;
    dead.bring_up("ended", "print('up')").await.0.exited().await;

    sweep(&dead.options).await.unwrap();
    assert_eq!(read_to_end(output).await, "");
    assert_eq!(rig.leftovers(), of_the_live);
    assert_eq!(spared.exited().now_or_never(), None);
    spared.remove().await;
    assert_eq!(rig.leftovers(), [""; 0]);
}

#[tokio::test]
async fn sweep_clears_starts_that_were_cut_short() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    // Ever later, until a start gets through: so the cuts fall first in the pull, and in the
    // second round in each step of making a container.
    for round in ["pull", "run"] {
        for n in 0.. {
            let patience = Duration::from_millis(5).mul_f64(1.5f64.powi(n));
            let launches =
                [0, 1].map(|twin| fixture.launch(&format!("{round}-{n}-{twin}"), HANG).0);
            let starts = join_all(launches.iter().map(|launch| fixture.runtime.start(launch)));
            let finished = tokio::time::timeout(patience, starts).await;
            sweep(&fixture.options).await.unwrap();
            assert_eq!([rig.leftovers(), rig.traces()].concat(), [""; 0], "cut after {patience:?}");
            if let Ok(results) = finished {
                results.into_iter().for_each(|result| drop(result.unwrap()));
                break;
            }
        }
    }
}

/// As runc leaves it when it is killed half way. That moment is too short to hit by chance.
#[tokio::test]
async fn sweep_clears_a_cgroup_that_has_no_task() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    assert_eq!(fixture.run("pulls", "").await.0, Exit::Code(0));
    let id = format!("levada-half-made-{:016x}", fastrand::u64(..));
    rig.ctr(&["containers", "create", "--label", "levada.owner=test", rig.image(), &id]);
    let hierarchies = ["/sys/fs/cgroup/pids", "/sys/fs/cgroup"].map(Path::new);
    let cgroup = hierarchies.iter().find(|dir| dir.exists()).unwrap().join(id);
    fs::create_dir(&cgroup).unwrap();
    let mut member = Command::new("sleep").arg("30").spawn().unwrap();
    fs::write(cgroup.join("cgroup.procs"), member.id().to_string()).unwrap();

    let swept = sweep(&fixture.options).await;
    let signal = member.wait().unwrap().signal();
    let was_left = fs::remove_dir(cgroup).is_ok();
    swept.unwrap();
    assert_eq!((signal, was_left, rig.leftovers()), (Some(9), false, vec![]));
}

#[tokio::test]
async fn cgroups_go_with_the_container_or_the_rig() {
    let Some(rig) = Containerd::start() else { return };
    let fixture = Fixture::for_containers(&rig, "test").await;
    let (removed, _) = fixture.bring_up("removed", HANG).await;
    let (_abandoned, output) = fixture.bring_up("abandoned", HANG).await;
    let tasks = rig.ctr(&["tasks", "list"]);
    let [of_removed, of_abandoned] = ["-removed-", "-abandoned-"].map(|name| {
        let task = tasks.lines().find(|line| line.contains(name)).unwrap();
        let pid = task.split_whitespace().nth(1).unwrap();
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        let v1 = cgroups.lines().find_map(|line| Some(line.split_once(":memory:")?.1));
        match v1 {
            Some(path) => format!("/sys/fs/cgroup/memory{path}"),
            None => format!("/sys/fs/cgroup{}", cgroups.trim().rsplit_once("0::").unwrap().1),
        }
    });

    removed.remove().await;
    assert!(!fs::exists(of_removed).unwrap());
    assert!(fs::exists(&of_abandoned).unwrap());
    let traces = rig.traces().join("\n");
    assert_says(traces, &["containerd-shim", "mount /", &format!("cgroup {of_abandoned}")]);
    drop(rig);
    assert!(!fs::exists(of_abandoned).unwrap());
    assert_eq!(read_to_end(output).await, "");
}
