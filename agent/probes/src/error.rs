//! Why the probes cannot load, or cannot watch a cgroup.

use std::{io, iter};

use crate::layout::MAX_WATCHES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("eBPF needs root, or CAP_BPF and CAP_PERFMON")]
    NoPrivilege,
    #[error("the kernel has no BTF at /sys/kernel/btf/vmlinux")]
    NoBtf(#[source] io::Error),
    #[error("the kernel's BTF is in an unknown format")]
    BadBtf,
    #[error("the kernel lacks {0}")]
    Lacks(String),
    #[error("could not {action}: {reason}")]
    Refused { action: &'static str, reason: String },
    #[error("cgroup {0} is already watched")]
    AlreadyWatched(u64),
    #[error("{MAX_WATCHES} cgroups are already watched")]
    Full,
}

impl Error {
    /// Makes an [`Error::Refused`] of the root cause alone, which is what an operator can act on.
    pub(crate) fn refused(action: &'static str, error: impl std::error::Error + 'static) -> Self {
        let error: &dyn std::error::Error = &error;
        let cause = iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Refused { action, reason: cause.to_string() }
    }
}
