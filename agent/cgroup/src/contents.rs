//! What a cgroup's folder holds: processes, and further cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};

pub(crate) fn members(dir: &Path) -> Vec<Pid> {
    let text = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

pub(crate) fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.map(|entry| entry.path()).collect()
}

/// Lists the processes of a cgroup and of all below it.
pub(crate) fn processes(dir: &Path) -> Vec<Pid> {
    let below = children(dir).into_iter().flat_map(|child| processes(&child));
    members(dir).into_iter().chain(below).collect()
}

/// Sends a signal to the processes of a cgroup and of all below it.
pub(crate) fn signal(dir: &Path, signal: Signal) {
    processes(dir).into_iter().for_each(|pid| _ = kill_process(pid, signal));
}
