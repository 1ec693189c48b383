//! A memory cgroup of the test's own, v1 or v2, removed when dropped.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

pub struct Cgroup {
    folder: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (parent, is_v1) = parent();
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let folder = parent.join(format!("levada-probes-{}-{count}", std::process::id()));
        fs::create_dir(&folder).unwrap();
        Self { folder, is_v1 }
    }

    pub fn id(&self) -> u64 {
        fs::metadata(&self.folder).unwrap().ino()
    }

    pub fn procs(&self) -> PathBuf {
        self.folder.join("cgroup.procs")
    }

    pub fn charge_bytes(&self) -> u64 {
        read_number(&self.file("memory.usage_in_bytes", "memory.current"))
    }

    pub fn peak_bytes(&self) -> u64 {
        read_number(&self.file("memory.max_usage_in_bytes", "memory.peak"))
    }

    fn file(&self, v1: &str, v2: &str) -> PathBuf {
        self.folder.join(if self.is_v1 { v1 } else { v2 })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let removed = fs::remove_dir(&self.folder);
        assert!(removed.is_ok() || std::thread::panicking(), "{removed:?}");
    }
}

fn read_number(file: &Path) -> u64 {
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

fn parent() -> (PathBuf, bool) {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = |marker| memberships.lines().find_map(|line| Some(line.split_once(marker)?.1));
    if let Some(path) = own(":memory:/") {
        return (Path::new("/sys/fs/cgroup/memory").join(path), true);
    }
    // On v2 only the root may both hold processes and give its children a controller.
    let own = Path::new("/sys/fs/cgroup").join(own("0::/").unwrap());
    let _ = fs::write(own.join("cgroup.subtree_control"), "+memory");
    let gives_memory = |folder: &&Path| {
        let controllers = fs::read_to_string(folder.join("cgroup.subtree_control"));
        controllers.is_ok_and(|controllers| controllers.contains("memory"))
    };
    (own.ancestors().find(gives_memory).expect("no cgroup has the memory controller").into(), false)
}
