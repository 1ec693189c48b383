//! Shims and cgroups that containerd has lost track of.
//!
//! containerd cancels a request when its client dies. Cut short while it creates or deletes a task,
//! it may forget the task's shim without stopping it, and no request reaches that shim again.

use std::collections::HashSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::ensure;
use rustix::process::{Pid, Signal, kill_process};

use super::cgroup;

/// How long containerd gets to stop a shim by itself, which also removes the shim's files.
const GRACE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);

/// Ends what the host still has of these containers, whose tasks have been deleted. Blocks.
pub(super) fn clear(ids: &HashSet<String>) -> anyhow::Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let began = Instant::now();
    // End the helpers first, since a runc at work would make the cgroups again.
    while let helpers @ [first, ..] = &helpers(ids)[..] {
        ensure!(began.elapsed() < TIMEOUT, "process {} does not end", first.pid);
        if began.elapsed() > GRACE {
            for shim in helpers.iter().filter(|helper| helper.role == Role::Shim) {
                let _ = kill_process(shim.pid, Signal::KILL);
            }
        }
        thread::sleep(POLL);
    }
    for cgroup in cgroup::find(ids) {
        while !cgroup::try_remove(&cgroup) {
            ensure!(began.elapsed() < TIMEOUT, "cannot remove {}", cgroup.display());
            thread::sleep(POLL);
        }
    }
    Ok(())
}

/// A process that containerd runs for a container.
struct Helper {
    pid: Pid,
    role: Role,
}

#[derive(Debug, PartialEq)]
enum Role {
    /// A shim, which stays until it is stopped.
    Shim,
    /// A command, which ends by itself and may be cleaning up.
    Command,
}

fn helpers(ids: &HashSet<String>) -> Vec<Helper> {
    let helper = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let role = role(&fs::read_to_string(entry.path().join("cmdline")).ok()?, ids)?;
        Some(Helper { pid, role })
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(helper).collect()
}

/// Says what a process does for these containers, if anything. An id ends in 64 random bits, so no
/// other owner's shim has it.
fn role(command_line: &str, ids: &HashSet<String>) -> Option<Role> {
    let mut args = command_line.split_terminator('\0');
    let program = args.next()?.rsplit('/').next()?;
    let role = match (program, args.clone().next_back()?) {
        ("runc", _) | ("containerd-shim-runc-v2", "start" | "delete") => Role::Command,
        ("containerd-shim-runc-v2", _) => Role::Shim,
        _ => return None,
    };
    args.any(|arg| ids.contains(arg)).then_some(role)
}

#[cfg(test)]
mod tests {
    use super::{Role, role};

    #[test]
    fn only_the_shims_of_the_given_containers_may_be_killed() {
        let ids = ["ours".to_owned()].into();
        for (line, expected) in [
            ("/bin/containerd-shim-runc-v2 -id ours -address /socket ", Some(Role::Shim)),
            ("/bin/containerd-shim-runc-v2 -id ours delete ", Some(Role::Command)),
            ("runc create ours ", Some(Role::Command)),
            ("/bin/containerd-shim-runc-v2 -id ours-2 -address /socket ", None),
            ("grep containerd-shim-runc-v2 -id ours ", None),
            ("", None),
        ] {
            assert_eq!(role(&line.replace(' ', "\0"), &ids), expected, "{line}");
        }
    }
}
