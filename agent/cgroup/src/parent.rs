//! The cgroup that Levada was started in, below which it makes those of instances.

use std::io;
use std::time::Duration;

use rustix::fs::{Access, AtFlags, CWD, accessat};

use crate::cgroup::{self, Cgroup};
use crate::contents;
use crate::delegation;
use crate::file::failed;
use crate::hierarchy::{Folders, Version};

const SWEEP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Parent(Folders);

impl Parent {
    /// Makes it ready for children, or says why it cannot have any and what to do. Blocks.
    ///
    /// On v2 this may move the processes of Levada's cgroup to a child of it.
    pub fn prepare() -> Result<Parent, String> {
        let folders = usable()?;
        if folders.version == Version::V2 {
            delegation::divide(&folders.memory).map_err(|error| advise(Version::V2, error))?;
        }
        Ok(Parent(folders))
    }

    /// Says which limits would be enforced, or fails as [`Parent::prepare`] does. Leaves nothing
    /// changed.
    pub fn describe() -> Result<String, String> {
        let folders = usable()?;
        let probe = folders.child(&name("", "probe"));
        cgroup::probe(&probe.memory).map_err(|error| advise(folders.version, error))?;
        let (version, has_cpu) = match folders.version {
            Version::V1 => (1, folders.cpu.is_some()),
            Version::V2 => (2, delegation::offers(&folders.memory, "cpu")),
        };
        let what = if has_cpu { "`memory` and `cpu` are" } else { "`memory`, but not `cpu`, is" };
        Ok(format!("{what} enforced by cgroup v{version}, below {}", folders.memory.display()))
    }

    /// Makes an empty cgroup with these limits, which [`sweep`] finds by `owner`. Blocks.
    pub fn create(
        &self,
        owner: &str,
        instance: &str,
        memory_bytes: u64,
        cpu: f64,
    ) -> io::Result<Cgroup> {
        Cgroup::create(self.0.child(&name(owner, instance)), memory_bytes, cpu)
    }
}

/// Kills and removes the cgroups that `owner` made below this process's own. Blocks.
pub fn sweep(owner: &str) -> io::Result<()> {
    let Ok(folders) = origin() else { return Ok(()) };
    let prefix = prefix(owner);
    let found: Vec<_> = (folders.iter().flat_map(|dir| contents::children(dir)))
        .filter(|dir| dir.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&prefix)))
        .collect();
    cgroup::remove_all(&found, SWEEP_TIMEOUT)
}

fn origin() -> io::Result<Folders> {
    let mut folders = Folders::of("self")?;
    if folders.version == Version::V2 {
        folders.memory = delegation::origin(&folders.memory).to_owned();
        folders.cpu = Some(folders.memory.clone());
    }
    Ok(folders)
}

fn usable() -> Result<Folders, String> {
    let mut folders =
        origin().map_err(|error| format!("{error}; mount cgroups at /sys/fs/cgroup"))?;
    let may_write = |dir: &_| {
        accessat(CWD, dir, Access::WRITE_OK, AtFlags::EACCESS).map_err(failed("write to", dir))
    };
    may_write(&folders.memory).map_err(|error| advise(folders.version, error))?;
    match folders.version {
        Version::V1 => folders.cpu = folders.cpu.filter(|dir| may_write(dir).is_ok()),
        Version::V2 => {
            delegation::check(&folders.memory).map_err(|error| advise(Version::V2, error))?;
        }
    }
    Ok(folders)
}

fn advise(version: Version, error: io::Error) -> String {
    let advice = match (error.kind(), version) {
        (io::ErrorKind::ReadOnlyFilesystem, _) => "mount /sys/fs/cgroup writable",
        (_, Version::V1) => "run Levada as root",
        (_, Version::V2) => {
            "give Levada a cgroup of its own, with `Delegate=yes` in its unit or with \
             `systemd-run --user --scope -p Delegate=yes levada ...` (as root, without `--user`)"
        }
    };
    format!("{error}; {advice}")
}

/// No word has a dot, so one owner's prefix never begins another's.
fn prefix(owner: &str) -> String {
    format!("levada.{}.", word(owner))
}

fn name(owner: &str, instance: &str) -> String {
    format!("{}{:.48}.{:016x}", prefix(owner), word(instance), fastrand::u64(..))
}

fn word(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}
