//! Sends signals to an instance's processes, from any thread.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};

/// An instance's first process, which leads the group of its others.
pub struct Signaller {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Signaller {
    pub(crate) fn open(pid: u32) -> Option<Self> {
        let pid = Pid::from_raw(pid.try_into().ok()?)?;
        Some(Self { pid, pidfd: pidfd_open(pid, PidfdFlags::empty()).ok()? })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    pub fn terminate(&self) {
        self.send(Signal::TERM);
    }

    pub fn kill(&self) {
        self.send(Signal::KILL);
        _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Returns true once the first process has ended. Blocks for up to `patience`.
    pub(crate) fn has_ended(&self, patience: Duration) -> bool {
        let patience = Timespec::try_from(patience).ok();
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], patience.as_ref()) == Ok(1)
    }

    fn send(&self, signal: Signal) {
        // Once the process has ended, its id may come to name another group.
        if !self.has_ended(Duration::ZERO) && kill_process_group(self.pid, signal).is_err() {
            _ = pidfd_send_signal(&self.pidfd, signal);
        }
    }
}
