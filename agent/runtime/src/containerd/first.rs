//! A container's first process, which can be watched and killed while containerd is away.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A pidfd of the process. Its pid may be used again as soon as the shim has reaped it.
pub(super) struct FirstProcess(AsyncFd<OwnedFd>);

impl FirstProcess {
    /// Opens the process. Needs Linux 5.3.
    pub(super) fn open(pid: u32) -> io::Result<FirstProcess> {
        let pid = pid.try_into().ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
        let descriptor = pidfd_open(pid, PidfdFlags::empty())?;
        #[allow(deprecated, reason = "its flaw is with types that may swap their descriptor")]
        AsyncFd::with_interest(descriptor, Interest::READABLE).map(FirstProcess)
    }

    pub(super) fn kill(&self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }

    /// Waits for the process to end. The rest of its pid namespace has ended by then.
    pub(super) async fn ended(&self) {
        let _ = self.0.readable().await;
    }
}
