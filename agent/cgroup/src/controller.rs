//! The kernel's memory controller, which `v1` and `v2` each implement.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::file::ControlFile;

/// Stands in place of a count of hits while the limit is full.
pub(crate) const NOT_LOWERED: u64 = u64::MAX;

/// The operations that differ between the versions. The methods of `Memory` describe them.
pub(crate) trait Controller: Send + Sync {
    fn full_bytes(&self) -> u64;
    fn usage(&self) -> io::Result<u64>;
    fn take_peak(&self) -> io::Result<u64>;
    fn lower(&self, bytes: u64) -> io::Result<()>;
    fn restore(&self) -> io::Result<()>;
    fn take_refused(&self) -> bool;
    fn warning(&self, bytes: u64) -> io::Result<Warning>;
    fn oom_kills(&self) -> io::Result<u64>;
}

/// A warning that an instance's memory is near its lowered limit. It polls as readable once it has
/// fired, and stays so. Removing the cgroup may fire it too.
pub struct Warning {
    pub(crate) fd: OwnedFd,
    /// The file that `fd` watches. It is kept open, since an epoll forgets a file that is closed.
    pub(crate) _watched: Option<ControlFile>,
}

impl AsFd for Warning {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
