//! What the host has of a rig's containers, whatever containerd believes.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Lists the processes in the mount namespace of `shell`, except that shell and containerd.
pub(crate) fn processes(shell: u32) -> Vec<String> {
    let namespace = |process: &Path| fs::read_link(process.join("ns/mnt")).ok();
    let shell = PathBuf::from(format!("/proc/{shell}"));
    let ours = namespace(&shell).expect("the rig's shell has ended");
    let describe = |process: PathBuf| {
        let command = fs::read_to_string(process.join("cmdline")).ok()?.replace('\0', " ");
        let is_helper = !command.is_empty() && !command.starts_with("containerd ");
        is_helper.then(|| format!("process {command}"))
    };
    children(Path::new("/proc"))
        .filter(|process| *process != shell && namespace(process).as_ref() == Some(&ours))
        .filter_map(describe)
        .collect()
}

/// Lists the mounts below `dir` that `shell` sees.
pub(crate) fn mounts(shell: u32, dir: &Path) -> Vec<String> {
    let table = fs::read_to_string(format!("/proc/{shell}/mounts")).expect("cannot read mounts");
    let points = table.lines().filter_map(|line| line.split(' ').nth(1));
    let below = |point: &&str| Path::new(point).parent().is_some_and(|up| up.starts_with(dir));
    points.filter(below).map(|point| format!("mount {point}")).collect()
}

/// Lists the cgroups of every container whose shim has written to containerd's log.
pub(crate) fn cgroups(log: &str) -> Vec<String> {
    let bundles = log.split("/io.containerd.runtime.v2.task/levada/").skip(1);
    let ids: HashSet<_> =
        bundles.filter_map(|rest| rest.split([' ', '/', '"', ':', '\n']).next()).collect();
    let (mut found, mut unseen) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(dir) = unseen.pop() {
        if dir.file_name().and_then(|name| name.to_str()).is_some_and(|name| ids.contains(name)) {
            found.push(format!("cgroup {}", dir.display()));
        }
        unseen.extend(children(&dir));
    }
    found
}

/// Lists the folders in `dir`, without links to folders.
fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|dir| dir.path())
}
