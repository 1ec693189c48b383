//! The ways to read an instance's memory, from the best to the last resort.

use std::sync::Arc;

use levada_cgroup::Memory;
use levada_probes::Watch;

pub(crate) enum Source {
    Probes(Watch, Arc<Memory>),
    Cgroup(Arc<Memory>),
    Procfs(Option<u32>),
}

impl Source {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Probes(..) => "ebpf",
            Self::Cgroup(_) => "cgroup",
            Self::Procfs(_) => "procfs",
        }
    }

    pub fn cgroup(&self) -> Option<&Arc<Memory>> {
        match self {
            Self::Probes(_, cgroup) | Self::Cgroup(cgroup) => Some(cgroup),
            Self::Procfs(_) => None,
        }
    }

    /// Returns the peak since this was last asked.
    pub fn take_peak(&self) -> Option<u64> {
        match self {
            Self::Probes(watch, cgroup) => {
                Some(watch.take_peak()).filter(|peak| *peak > 0).or_else(|| cgroup.usage().ok())
            }
            Self::Cgroup(cgroup) => cgroup.take_peak().ok(),
            Self::Procfs(pid) => {
                let peak = status_bytes((*pid)?, "VmHWM:");
                // Starts the kernel's high-water mark afresh.
                _ = std::fs::write(format!("/proc/{}/clear_refs", (*pid)?), "5");
                peak
            }
        }
    }

    pub fn usage(&self) -> Option<u64> {
        match self {
            Self::Procfs(pid) => status_bytes((*pid)?, "VmRSS:"),
            _ => self.cgroup()?.usage().ok(),
        }
    }

    pub fn warn_at(&self, bytes: Option<u64>) {
        if let Self::Probes(watch, _) = self {
            watch.warn_at(bytes);
        }
    }
}

fn status_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib: u64 = status.split_once(field)?.1.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}
