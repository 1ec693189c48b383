//! Whether a v2 cgroup is Levada's to divide, and dividing it.
//!
//! Except for the root, a cgroup cannot both hold processes and limit the memory of its children.
//! So its processes first move to a leaf, and instances become that leaf's siblings.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use crate::contents::members;
use crate::file::{failed, set};

const LEAF: &str = "levada-self";
/// The CPU share of Levada's own processes. It equals that of all the instances that a core can
/// have, so that they cannot starve their agent.
const LEAF_CPU: f64 = 32.0;
const MAX_PASSES: usize = 16;

/// Returns the cgroup that Levada was started in, even if its processes have since moved to the
/// leaf.
pub(crate) fn origin(own: &Path) -> &Path {
    own.parent().filter(|_| own.ends_with(LEAF)).unwrap_or(own)
}

/// Fails unless Levada may divide this cgroup. Changes nothing.
pub(crate) fn check(dir: &Path) -> io::Result<()> {
    let refuse = |why| Err(io::Error::other(format!("the cgroup {} {why}", dir.display())));
    if !offers(dir, "memory") {
        return refuse("has no memory controller");
    }
    if is_root(dir) || is_delegated(dir) || dir.join(LEAF).exists() {
        return Ok(());
    }
    // Being able to write is not enough: root can anywhere, and a user in a terminal's scope.
    if dir.extension().is_some_and(|kind| kind == "scope" || kind == "service" || kind == "slice") {
        return match systemd_says_delegated(dir) {
            true => Ok(()),
            false => refuse("belongs to systemd, which has not delegated it"),
        };
    }
    if members(dir).into_iter().any(is_another_program) {
        return refuse("is shared with other programs");
    }
    Ok(())
}

/// Lets the children of `dir` have limits. Any number of processes may do this at once.
pub(crate) fn divide(dir: &Path) -> io::Result<()> {
    let mut passes = 1;
    while let Err(error) = enable(dir, "memory") {
        if error.kind() != io::ErrorKind::ResourceBusy || passes == MAX_PASSES {
            return Err(error);
        }
        // Again if need be, since a process may fork before it is moved.
        move_to_leaf(dir)?;
        passes += 1;
    }
    // Optional: it may not be delegated, and real-time processes can keep it from being enabled.
    let _ = enable(dir, "cpu").and_then(|()| crate::v2::share_cpu(&dir.join(LEAF), LEAF_CPU));
    Ok(())
}

pub(crate) fn offers(dir: &Path, controller: &str) -> bool {
    lists(&dir.join("cgroup.controllers"), controller)
}

fn enable(dir: &Path, controller: &str) -> io::Result<()> {
    if lists(&dir.join("cgroup.subtree_control"), controller) {
        return Ok(());
    }
    set(dir, "cgroup.subtree_control", format!("+{controller}"))
}

fn lists(file: &Path, controller: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|it| it == controller))
}

fn move_to_leaf(dir: &Path) -> io::Result<()> {
    let leaf = dir.join(LEAF);
    fs::create_dir_all(&leaf).map_err(failed("make", &leaf))?;
    for pid in members(dir) {
        // It may have ended. If it stays, enabling fails and says so.
        let _ = set(&leaf, "cgroup.procs", pid);
    }
    Ok(())
}

/// Returns true for the host's root. The root of a cgroup namespace is an ordinary cgroup.
fn is_root(dir: &Path) -> bool {
    !dir.join("cgroup.type").exists()
}

/// Returns true if systemd has marked this as the cgroup of a unit with `Delegate=yes`.
fn is_delegated(dir: &Path) -> bool {
    ["user.delegate", "trusted.delegate"].into_iter().any(|name| {
        let mut value = [0; 1];
        rustix::fs::getxattr(dir, name, &mut value).is_ok() && value == *b"1"
    })
}

/// Asks systemd, which before version 251 did not mark a delegated cgroup so that all can read it.
fn systemd_says_delegated(dir: &Path) -> bool {
    let answer = Command::new("systemctl").args(question(dir)).stdin(Stdio::null()).output();
    answer.is_ok_and(|answer| answer.stdout.trim_ascii() == b"yes")
}

/// Returns the arguments that ask the manager of this cgroup's unit whether it is delegated.
fn question(dir: &Path) -> Vec<&OsStr> {
    let is_users =
        dir.parent().into_iter().flatten().any(|above| above.as_bytes().starts_with(b"user@"));
    let manager = if is_users { "--user" } else { "--system" };
    let options = [manager, "show", "--property=Delegate", "--value", "--"].map(OsStr::new);
    options.into_iter().chain(dir.file_name()).collect()
}

fn is_another_program(pid: rustix::process::Pid) -> bool {
    let program = |link: &str| fs::metadata(link).map(|file| (file.dev(), file.ino()));
    match program(&format!("/proc/{pid}/exe")) {
        Ok(theirs) => program("/proc/self/exe").ok() != Some(theirs),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_below_a_users_manager_is_asked_of_that_manager() {
        let ask = |dir: &str| question(Path::new(dir)).join(OsStr::new(" "));
        assert_eq!(
            ask("/sys/fs/cgroup/system.slice/levada-agent.service"),
            "--system show --property=Delegate --value -- levada-agent.service"
        );
        assert_eq!(
            ask("/sys/fs/cgroup/user.slice/user-7.slice/user@7.service/app.slice/run-r1.scope"),
            "--user show --property=Delegate --value -- run-r1.scope"
        );
    }
}
