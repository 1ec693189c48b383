//! Finds the folders of a process's cgroups.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::file::failed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    V1,
    V2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Folders {
    pub(crate) version: Version,
    pub(crate) memory: PathBuf,
    /// The same as `memory` on v2, and where v1 has both in one hierarchy.
    pub(crate) cpu: Option<PathBuf>,
}

impl Folders {
    /// Finds the folders of `process`, which is a pid or `self`.
    pub(crate) fn of(process: impl Display) -> io::Result<Folders> {
        let read = |path: &str| {
            let bytes = fs::read(path).map_err(failed("read", Path::new(path)))?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let memberships = read(&format!("/proc/{process}/cgroup"))?;
        Folders::among(&memberships, &read("/proc/self/mountinfo")?)
            .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "no memory cgroup is mounted"))
    }

    fn among(memberships: &str, mounts: &str) -> Option<Folders> {
        let find = |controller| folder(controller, memberships, mounts);
        match find(Some("memory")) {
            Some(memory) => Some(Folders { version: Version::V1, memory, cpu: find(Some("cpu")) }),
            None => find(None).map(|dir| Folders {
                version: Version::V2,
                cpu: Some(dir.clone()),
                memory: dir,
            }),
        }
    }

    /// Lists each folder once.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.memory].into_iter().chain(self.cpu.iter().filter(|cpu| **cpu != self.memory))
    }

    pub(crate) fn child(&self, name: &str) -> Folders {
        let cpu = self.cpu.as_ref().map(|dir| dir.join(name));
        Folders { version: self.version, memory: self.memory.join(name), cpu }
    }
}

/// Finds the cgroup's folder in the v1 hierarchy of `controller`, or with `None` in v2's.
fn folder(controller: Option<&str>, memberships: &str, mounts: &str) -> Option<PathBuf> {
    let lists = |list: &str, name: &str| list.split(',').any(|item| item == name);
    let path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers, controller.unwrap_or("")).then_some(Path::new(path))
    })?;
    // A cgroup outside this cgroup namespace.
    if path.starts_with("/..") {
        return None;
    }
    // From the last, since a later mount hides an earlier one.
    mounts.lines().rev().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let is_wanted = match (controller, filesystem.split_once(' ')?) {
            (Some(name), ("cgroup", rest)) => lists(rest.rsplit(' ').next()?, name),
            (None, ("cgroup2", _)) => true,
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3).map(unescape);
        let (root, point) = is_wanted.then(|| fields.next().zip(fields.next()))??;
        // A container may have only its own part of the hierarchy mounted.
        Some(Path::new(&point).iter().chain(path.strip_prefix(root).ok()?).collect())
    })
}

fn unescape(field: &str) -> String {
    field.replace("\\040", " ").replace("\\134", "\\")
}

#[cfg(test)]
mod tests {
    use super::{Folders, Version};

    const HYBRID: &str = "1 0 0:1 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
2 0 0:2 / /cg/cpuset rw - cgroup cgroup rw,cpuset
3 0 0:3 /box /cg/memory rw shared:1 - cgroup cgroup rw,memory
4 0 0:4 / /cg/unified rw - cgroup2 cgroup2 rw";

    #[test]
    fn v1_is_found_beside_v2_and_below_a_mounted_part() {
        let found = Folders::among("3:cpuset:/x\n2:memory:/box/a\n1:cpu,cpuacct:/\n0::/b", HYBRID);
        let (memory, cpu) = ("/cg/memory/a".into(), Some("/cg/cpu,cpuacct".into()));
        assert_eq!(found, Some(Folders { version: Version::V1, memory, cpu }));
    }

    #[test]
    fn v2_has_one_folder() {
        let mounts = "4 0 0:4 / /c\\040g rw - cgroup2 none rw,nsdelegate";
        let found = Folders::among("0::/a:b.service\n", mounts).unwrap();
        assert_eq!(found.version, Version::V2);
        assert_eq!(found.iter().collect::<Vec<_>>(), ["/c g/a:b.service"]);
        assert_eq!(Folders::among("0::/../other\n", mounts), None);
        assert_eq!(Folders::among("0::/\n", ""), None);
    }
}
