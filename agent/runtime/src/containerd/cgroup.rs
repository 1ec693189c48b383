//! A container's cgroups, as the host sees them. They are named after the container.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use walkdir::WalkDir;

pub(super) const ROOT: &str = "/sys/fs/cgroup";

/// The kernel's count of a container's processes that it killed for want of memory.
///
/// containerd's own event may come after the exit, or never. The count rises before the kill, and
/// stays until the task is deleted.
pub(super) struct OomKills(PathBuf);

impl OomKills {
    /// `pid` is a living process of the container `id`.
    pub(super) fn find(id: &str, pid: u32) -> Option<OomKills> {
        OomKills::among(id, &fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?)
    }

    fn among(id: &str, memberships: &str) -> Option<OomKills> {
        let path_after = |controller| {
            let (_, path) = memberships.lines().find_map(|line| line.split_once(controller))?;
            path.ends_with(id).then_some(path)
        };
        let v1 =
            path_after(":memory:").map(|path| format!("{ROOT}/memory{path}/memory.oom_control"));
        let v2 = || path_after("0::").map(|path| format!("{ROOT}{path}/memory.events"));
        Some(OomKills(v1.or_else(v2)?.into()))
    }

    pub(super) fn any(&self) -> bool {
        let counters = fs::read_to_string(&self.0).unwrap_or_default();
        counters.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }
}

/// The cgroups of these containers, in every hierarchy. Blocks.
pub(super) fn find(ids: &HashSet<String>) -> Vec<PathBuf> {
    let dirs = WalkDir::new(ROOT).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    dirs.flatten()
        .filter(|dir| dir.file_name().to_str().is_some_and(|name| ids.contains(name)))
        .map(|dir| dir.into_path())
        .collect()
}

/// Kills the members. True if the cgroup is gone, which it cannot be until they have ended.
pub(super) fn try_remove(cgroup: &Path) -> bool {
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        let _ = kill_process(pid, Signal::KILL);
    }
    fs::remove_dir(cgroup).is_ok() || !cgroup.exists()
}

#[cfg(test)]
mod tests {
    use super::OomKills;

    #[test]
    fn the_count_is_found_in_either_version() {
        let file = |text| OomKills::among("box", text).map(|kills| kills.0.display().to_string());
        let hybrid = file("5:pids:/box\n4:memory:/a/box\n0::/box\n");
        assert_eq!(hybrid.unwrap(), "/sys/fs/cgroup/memory/a/box/memory.oom_control");
        assert_eq!(file("0::/a/box\n").unwrap(), "/sys/fs/cgroup/a/box/memory.events");
        assert_eq!(file("0::/another\n"), None);
    }
}
