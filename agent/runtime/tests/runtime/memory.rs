//! Measuring memory and moving its limit, on real cgroups of either version, in both runtimes.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use levada_cgroup::{Memory, Warning};
use levada_rig::Containerd;
use levada_runtime::{Exit, Sandbox};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::fixture::{Fixture, cgroup_of, is_v1};

const MIB: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(120);
const MOMENT: Duration = Duration::from_millis(200);

macro_rules! for_both_runtimes {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            #[tokio::test]
            async fn process() {
                let Some(fixture) = super::Fixture::with_cgroups().await else { return };
                super::$test(&fixture).await;
            }
        })*

        /// One rig for all, since it is slow to start.
        #[tokio::test]
        async fn all_in_containers() {
            let Some(rig) = Containerd::start() else { return };
            let fixture = Fixture::for_containers(&rig, "test").await;
            $($test(&fixture).await;)*
        }
    };
}

for_both_runtimes!(
    peaks_are_measured,
    page_faults_wait_for_restore,
    a_refused_system_call_is_seen,
    a_late_warning_fires,
    the_full_limit_kills_again,
);

/// An instance of 128 MiB that runs one statement each time it is told to.
struct Puppet {
    sandbox: Sandbox,
    memory: Arc<Memory>,
    lines: Lines<BufReader<pipe::Receiver>>,
}

impl Puppet {
    async fn start(fixture: &Fixture, name: &str, statements: &[&str]) -> Puppet {
        let script = format!(
            "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print('up', flush=True)
for statement in {statements:?}:
    signal.sigwait([signal.SIGUSR1])
    try: exec(statement); print('done', flush=True)
    except OSError: print('refused', flush=True)
time.sleep(600)"
        );
        let (sandbox, output) = fixture.bring_up(name, &script).await;
        Puppet { memory: sandbox.memory().unwrap(), sandbox, lines: BufReader::new(output).lines() }
    }

    fn go(&self) {
        let pid = Pid::from_raw(self.sandbox.pid().unwrap() as i32).unwrap();
        kill_process(pid, Signal::USR1).unwrap();
    }

    async fn says(&mut self, within: Duration) -> Option<String> {
        timeout(within, self.lines.next_line()).await.ok()?.unwrap()
    }

    async fn step(&mut self) {
        self.go();
        assert_eq!(self.says(PATIENCE).await.unwrap(), "done");
    }

    /// Returns the new limit.
    fn lower(&self) -> u64 {
        let bytes = self.memory.usage().unwrap() + 20 * MIB;
        self.memory.lower(bytes).unwrap();
        bytes
    }
}

fn fires(warning: &Warning, within: Duration) -> bool {
    let mut warnings = [PollFd::new(warning, PollFlags::IN)];
    // Another test's child may end meanwhile.
    retry_on_intr(|| poll(&mut warnings, Some(&within.try_into().unwrap()))).unwrap() == 1
}

fn can_reset_peak() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|it| it.parse().ok()).collect();
    is_v1() || numbers >= vec![6, 12]
}

async fn peaks_are_measured(fixture: &Fixture) {
    let mut puppet =
        Puppet::start(fixture, "peaks", &["b'x' * (80 << 20)", "b'x' * (20 << 20)"]).await;
    let dir = cgroup_of(puppet.sandbox.pid().unwrap(), "memory");
    assert_eq!(puppet.memory.id(), fs::metadata(dir).unwrap().ino());
    for mib in [80, if can_reset_peak() { 20 } else { 80 }] {
        puppet.step().await;
        let above_rest = puppet.memory.take_peak().unwrap() - puppet.memory.usage().unwrap();
        assert!(above_rest.abs_diff(mib * MIB) < 3 * MIB, "{above_rest} for {mib} MiB");
    }
    puppet.sandbox.remove().await;
    assert!(puppet.memory.usage().is_err());
}

async fn page_faults_wait_for_restore(fixture: &Fixture) {
    let mut puppet = Puppet::start(fixture, "faults", &["b'x' * (90 << 20)"; 3]).await;
    for _ in 0..2 {
        let limit = puppet.lower();
        let warning = puppet.memory.warning(limit - 8 * MIB).unwrap();
        assert!(!fires(&warning, MOMENT));
        puppet.go();
        assert!(fires(&warning, PATIENCE));
        assert_eq!(puppet.says(MOMENT).await, None);
        assert!(puppet.memory.usage().unwrap() < limit + 16 * MIB);

        puppet.memory.restore().unwrap();
        puppet.memory.restore().unwrap();
        assert_eq!(puppet.says(PATIENCE).await.unwrap(), "done");
    }

    // A refusal to lower changes nothing.
    puppet.memory.take_refused();
    assert!(puppet.memory.lower(puppet.memory.usage().unwrap() + MIB).is_err());
    assert!(puppet.memory.lower(256 * MIB).is_err());
    puppet.step().await;
    assert!(!puppet.memory.take_refused());
    puppet.sandbox.remove().await;
}

async fn a_refused_system_call_is_seen(fixture: &Fixture) {
    let allocate = "os.posix_fallocate(os.memfd_create('big'), 0, 64 << 20)";
    let mut puppet = Puppet::start(fixture, "call", &["b'x' * (4 << 20)", allocate]).await;
    puppet.lower();
    // Out of reach, so that only hitting the limit rings it.
    let warning = puppet.memory.warning(120 * MIB).unwrap();
    puppet.step().await;
    assert!(!puppet.memory.take_refused());

    puppet.go();
    assert!(fires(&warning, PATIENCE));
    if is_v1() {
        assert_eq!(puppet.says(PATIENCE).await.unwrap(), "refused");
        puppet.memory.restore().unwrap();
    } else {
        puppet.memory.restore().unwrap();
        assert_eq!(puppet.says(PATIENCE).await.unwrap(), "done");
    }
    assert_eq!([puppet.memory.take_refused(), puppet.memory.take_refused()], [is_v1(), false]);
    puppet.sandbox.remove().await;
}

async fn a_late_warning_fires(fixture: &Fixture) {
    let puppet = Puppet::start(fixture, "late", &["b'x' * (90 << 20)"]).await;
    puppet.lower();
    let early = puppet.memory.warning(120 * MIB).unwrap();
    puppet.go();
    assert!(fires(&early, PATIENCE));
    assert!(fires(&puppet.memory.warning(120 * MIB).unwrap(), Duration::ZERO));
    // It is still held up, which must not keep it from being removed.
    puppet.sandbox.remove().await;
    assert!(puppet.memory.usage().is_err());
}

async fn the_full_limit_kills_again(fixture: &Fixture) {
    let statements = ["b'x' * (90 << 20)", "b'x' * (256 << 20)"];
    let mut puppet = Puppet::start(fixture, "kills", &statements).await;
    let memory = &puppet.memory;
    thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|_| memory.lower(64 * MIB).unwrap()));
        (0..200).for_each(|_| memory.restore().unwrap());
    });
    memory.restore().unwrap();
    puppet.step().await;
    puppet.go();
    assert_eq!(timeout(PATIENCE, puppet.sandbox.exited()).await, Ok(Exit::OutOfMemory));
    assert_eq!((puppet.memory.take_refused(), puppet.sandbox.pid()), (false, None));
    puppet.sandbox.remove().await;
}
