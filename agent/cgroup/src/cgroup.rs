//! Makes, fills and removes a cgroup of Levada's own.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, mem, thread};

use rustix::process::Signal;

use crate::contents::{children, signal};
use crate::file::{failed, set};
use crate::hierarchy::{Folders, Version};
use crate::{Memory, v1, v2};

const REMOVE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a drop waits. It is short, since a drop may be on an event loop. What outlasts it is
/// left to `sweep`.
const DROP_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_millis(50);

/// The cgroup of one instance; on v1, one in each hierarchy.
pub struct Cgroup {
    owned: OwnedFolders,
    memory: Arc<Memory>,
}

/// A cgroup's folders, which are removed when this is dropped.
struct OwnedFolders(Vec<PathBuf>);

impl Drop for OwnedFolders {
    fn drop(&mut self) {
        let _ = remove_all(&self.0, DROP_TIMEOUT);
    }
}

impl Cgroup {
    pub(crate) fn create(folders: Folders, memory_bytes: u64, cpu: f64) -> io::Result<Cgroup> {
        let mut owned = OwnedFolders(Vec::new());
        for dir in folders.iter() {
            fs::create_dir(dir).map_err(failed("make", dir))?;
            owned.0.push(dir.clone());
        }
        match folders.version {
            Version::V1 => {
                v1::limit_memory(&folders.memory, memory_bytes)?;
                folders.cpu.iter().try_for_each(|dir| v1::share_cpu(dir, cpu))?;
            }
            Version::V2 => {
                v2::limit_memory(&folders.memory, memory_bytes)?;
                v2::share_cpu(&folders.memory, cpu)?;
            }
        }
        Ok(Cgroup { owned, memory: Arc::new(Memory::open(folders.version, &folders.memory)?) })
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Moves a process in, without the memory and the children that it has already. Blocks.
    pub fn add(&self, pid: u32) -> io::Result<()> {
        let (memory, others) = self.owned.0.split_first().expect("`create` made it first");
        set(memory, "cgroup.procs", pid)?;
        // v1's `cpu` turns a real-time process away, to which a share would mean nothing anyway.
        others.iter().for_each(|dir| _ = set(dir, "cgroup.procs", pid));
        Ok(())
    }

    /// Signals every member, and does not wait.
    pub fn kill(&self) {
        self.owned.0.iter().for_each(|dir| kill(dir));
    }

    /// Kills every member, waits for them, and removes the cgroup. Blocks.
    pub fn remove(mut self) -> io::Result<()> {
        remove_all(&mem::take(&mut self.owned.0), REMOVE_TIMEOUT)
    }
}

/// Makes a cgroup and removes it, since a security module may forbid what the mode allows.
pub(crate) fn probe(dir: &Path) -> io::Result<()> {
    fs::create_dir(dir).map_err(failed("make", dir))?;
    fs::remove_dir(dir).map_err(failed("remove", dir))
}

pub(crate) fn remove_all(dirs: &[PathBuf], timeout: Duration) -> io::Result<()> {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_micros(500);
    loop {
        // In every pass, since a member may fork between being listed and being killed.
        dirs.iter().for_each(|dir| kill(dir));
        match dirs.iter().map(|dir| remove(dir)).fold(Ok(()), Result::and) {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
            result => return result,
        }
        thread::sleep(pause);
        pause = MAX_PAUSE.min(pause * 2);
    }
}

/// Removes a cgroup, with any that the instance made below it.
fn remove(dir: &Path) -> io::Result<()> {
    children(dir).iter().try_for_each(|child| remove(child))?;
    match fs::remove_dir(dir) {
        Err(error) if dir.exists() => Err(failed("remove", dir)(error)),
        _ => Ok(()),
    }
}

fn kill(dir: &Path) {
    // Only v2 has it, from Linux 5.14.
    if set(dir, "cgroup.kill", 1).is_err() {
        signal(dir, Signal::KILL);
    }
}
