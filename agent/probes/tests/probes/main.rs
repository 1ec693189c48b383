//! The real probes, on cgroups that the tests make.

mod cgroup;
mod worker;

use std::{iter, thread};

use levada_probes::{Error, Event, Events, Probes, Watch};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::worker::Worker;

const MIB: u64 = 1 << 20;

const _: () = {
    const fn shared<T: Send + Sync + 'static>() {}
    const fn sent<T: Send>() {}
    shared::<Probes>();
    shared::<Watch>();
    sent::<Events>();
};

fn load() -> Option<(Probes, Events)> {
    if !rustix::process::geteuid().is_root() {
        levada_rig::skip("the probes need root");
        return None;
    }
    Some(Probes::load().unwrap())
}

fn watched(probes: &Probes) -> (Worker, Watch) {
    let worker = Worker::start();
    let watch = probes.watch(worker.cgroup.id()).unwrap();
    (worker, watch)
}

fn drain(events: &mut Events) -> Vec<Event> {
    iter::from_fn(|| events.next()).collect()
}

fn is_readable(events: &Events) -> bool {
    poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

#[track_caller]
fn assert_close(seen_bytes: u64, kernel_bytes: u64) {
    println!("the probes saw {seen_bytes}, the kernel {kernel_bytes}");
    assert!(seen_bytes.abs_diff(kernel_bytes) <= (kernel_bytes / 20).max(2 * MIB));
}

fn assert_each_call_has_its_peak(verb: &str) {
    let Some((probes, _)) = load() else { return };
    let (mut worker, watch) = watched(&probes);
    for mib in [200, 20, 80] {
        worker.run(&format!("{verb} {mib}"));
        let kernel_bytes = worker.cgroup.charge_bytes();
        worker.run("free");
        assert!(kernel_bytes >= mib * MIB);
        assert_close(watch.take_peak(), kernel_bytes);
    }
    assert_close(watch.take_peak(), worker.cgroup.charge_bytes());
}

#[test]
fn each_call_has_its_own_peak() {
    assert_each_call_has_its_peak("touch");
}

#[test]
fn growth_by_system_calls_is_seen() {
    assert_each_call_has_its_peak("write");
}

#[test]
fn a_short_spike_is_caught() {
    let Some((probes, _)) = load() else { return };
    let (mut worker, watch) = watched(&probes);
    worker.run("touch 6; free");
    assert!(worker.cgroup.peak_bytes() >= 6 * MIB);
    assert_close(watch.take_peak(), worker.cgroup.peak_bytes());
}

#[test]
fn memory_that_is_kept_counts_in_the_next_peak() {
    let Some((probes, _)) = load() else { return };
    let (mut worker, watch) = watched(&probes);
    worker.run("touch 30");
    watch.take_peak();
    assert_close(watch.take_peak(), worker.cgroup.charge_bytes());
}

#[test]
fn a_warning_comes_once_each_time_it_is_set() {
    let Some((probes, mut events)) = load() else { return };
    let (mut worker, watch) = watched(&probes);
    let near = Event::Near { cgroup_id: worker.cgroup.id() };
    for growth in ["touch 30; free", "write 30; free"] {
        watch.warn_at(Some(20 * MIB));
        worker.run("touch 10; free");
        assert!(!is_readable(&events));
        worker.run(growth);
        assert!(is_readable(&events));
        worker.run(growth);
        assert_eq!(drain(&mut events), [near]);
    }
    watch.warn_at(Some(20 * MIB));
    watch.warn_at(None);
    worker.run("touch 30");
    assert_eq!(drain(&mut events), []);
}

#[test]
fn a_cgroup_is_recorded_only_while_watched_and_only_for_its_watcher() {
    let Some((probes, mut events)) = load() else { return };
    let (neighbour, _) = Probes::load().unwrap();
    let (mut worker, watch) = watched(&probes);
    let neighbours_watch = neighbour.watch(worker.cgroup.id()).unwrap();
    worker.run("touch 10; free");
    watch.warn_at(Some(20 * MIB));
    drop(watch);

    worker.run("touch 64");
    assert_close(neighbours_watch.take_peak(), worker.cgroup.charge_bytes());
    worker.kill();
    assert_eq!(drain(&mut events), []);
    assert_eq!(probes.watch(worker.cgroup.id()).unwrap().take_peak(), 0);
}

#[test]
fn slots_run_out_and_come_back_clean() {
    let Some((probes, _)) = load() else { return };
    let (mut worker, used) = watched(&probes);
    worker.run("touch 10");
    assert!(matches!(probes.watch(worker.cgroup.id()), Err(Error::AlreadyWatched(_))));
    // No cgroup has ids this high.
    let _rest: Vec<Watch> = (1..4096).map(|n| probes.watch(u64::MAX - n).unwrap()).collect();
    assert!(matches!(probes.watch(u64::MAX), Err(Error::Full)));
    drop(used);
    assert_eq!(probes.watch(u64::MAX).unwrap().take_peak(), 0);
}

#[test]
fn loading_without_privilege_says_so() {
    // Capabilities belong to a thread, so the other tests keep theirs.
    let unprivileged = thread::spawn(|| {
        let mut sets = capabilities(None).unwrap();
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets).unwrap();
        Probes::load().err().map(|error| error.to_string())
    });
    assert_eq!(
        unprivileged.join().unwrap().unwrap(),
        "eBPF needs root, or CAP_BPF and CAP_PERFMON"
    );
}
