//! The files that an instance holds open.

use std::fs;
use std::path::PathBuf;

/// Lists the links in `/proc` to each open file of a process and its descendants. Blocks.
pub fn descriptors(pid: u32) -> Vec<PathBuf> {
    links(pid, &["fd"])
}

/// Lists the entries of these folders of `/proc/PID`, for a process and its descendants. Blocks.
pub(crate) fn links(pid: u32, folders: &[&str]) -> Vec<PathBuf> {
    let list =
        |dir: String| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let (mut found, mut pending) = (Vec::new(), vec![pid.to_string()]);
    while let Some(pid) = pending.pop() {
        found.extend(folders.iter().flat_map(|folder| list(format!("/proc/{pid}/{folder}"))));
        for task in list(format!("/proc/{pid}/task")) {
            let children = fs::read_to_string(task.join("children")).unwrap_or_default();
            pending.extend(children.split_whitespace().map(str::to_owned));
        }
    }
    found
}
