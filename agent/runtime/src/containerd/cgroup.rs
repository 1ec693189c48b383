//! A container's cgroups, as the host sees them. They are named after the container.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use walkdir::WalkDir;

pub(super) const ROOT: &str = "/sys/fs/cgroup";

/// Finds the cgroups of these containers, in every hierarchy. Blocks.
pub(super) fn find(ids: &HashSet<String>) -> Vec<PathBuf> {
    let dirs = WalkDir::new(ROOT).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    dirs.flatten()
        .filter(|dir| dir.file_name().to_str().is_some_and(|name| ids.contains(name)))
        .map(|dir| dir.into_path())
        .collect()
}

/// Kills the members, and tries to remove the cgroup. Returns true if it is gone, which it cannot
/// be until they have ended.
pub(super) fn try_remove(cgroup: &Path) -> bool {
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        let _ = kill_process(pid, Signal::KILL);
    }
    fs::remove_dir(cgroup).is_ok() || !cgroup.exists()
}
