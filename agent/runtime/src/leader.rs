//! The first process of an instance: the agent's own child, or a template's.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use tokio::process::{Child, Command};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::template::Fork;
use crate::{Exit, read_only};

pub(crate) enum Leader {
    Child { child: Child, ended: Signal },
    Fork(Fork),
}

impl Leader {
    pub fn spawn(command: &mut Command, read_only: Option<&Path>) -> io::Result<Self> {
        let ended = signal(SignalKind::child())?;
        Ok(Self::Child { child: read_only::spawn(command, read_only)?, ended })
    }

    /// Returns its pid, or `None` once it has been reaped.
    pub fn pid(&self) -> Option<Pid> {
        match self {
            Self::Child { child, .. } => Pid::from_raw(child.id()?.try_into().ok()?),
            Self::Fork(fork) => fork.pid(),
        }
    }

    /// Waits for it to exit, and does not reap it.
    pub async fn exited(&mut self) -> Exit {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = match (self.pid(), self) {
            (None, _) => None,
            (_, Self::Fork(fork)) => fork.exited().await.map(|end| (end.code(), end.signal())),
            (Some(pid), Self::Child { ended, .. }) => loop {
                match waitid(WaitId::Pid(pid), peek) {
                    Ok(Some(end)) => break Some((end.exit_status(), end.terminating_signal())),
                    Ok(None) => ended.recv().await,
                    Err(_) => break None,
                };
            },
        };
        let (code, signal) = status.unwrap_or_default();
        code.map(Exit::Code).or(signal.map(Exit::Signal)).unwrap_or(Exit::Unknown)
    }

    pub fn kill(&mut self) {
        match self {
            Self::Child { child, .. } => _ = child.start_kill(),
            Self::Fork(fork) => fork.kill(),
        }
    }

    pub async fn wait(&mut self) -> io::Result<()> {
        match self {
            Self::Child { child, .. } => _ = child.wait().await?,
            Self::Fork(fork) => _ = fork.exited().await,
        }
        Ok(())
    }
}
