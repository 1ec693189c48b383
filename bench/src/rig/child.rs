//! A child process that is never waited for without a limit, and never left running.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

const GRACE: Duration = Duration::from_secs(20);
const SHOWN_LINES: usize = 30;

pub struct Child {
    process: process::Child,
    pidfd: OwnedFd,
    // Files, because a pipe that nobody reads would stall the child.
    stdout: File,
    stderr: File,
}

impl Child {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let program = command.get_program().display().to_string();
        let mut process = command.spawn().with_context(|| format!("could not start {program}"))?;
        match pidfd_open(Pid::from_child(&process), PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Self { process, pidfd, stdout, stderr }),
            Err(error) => {
                process.kill()?;
                Err(error).context("the benchmark needs pidfd_open (Linux 5.3)")
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Returns the moment that it exits, or with `None` at the limit.
    pub fn wait(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let limit = limit.try_into()?;
        retry_on_intr(|| poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&limit)))?;
        Ok(self.process.try_wait()?)
    }

    /// Stops it as Ctrl-C would. It is an error if that is not enough.
    pub fn interrupt(&mut self) -> Result<()> {
        if self.process.try_wait()?.is_none() {
            pidfd_send_signal(&self.pidfd, Signal::INT)?;
            if self.wait(GRACE)?.is_none() {
                self.process.kill()?;
                self.process.wait()?;
                bail!("killed, as it was still running {GRACE:?} after SIGINT");
            }
        }
        Ok(())
    }

    pub fn stdout(&self) -> Result<String> {
        contents(&self.stdout)
    }

    /// The end of its stderr, for error messages.
    pub fn last_words(&self) -> String {
        let text = contents(&self.stderr).unwrap_or_default();
        let lines: Vec<&str> = text.lines().collect();
        lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.interrupt();
    }
}

/// Reads by position, since the child shares the file's offset.
fn contents(file: &File) -> Result<String> {
    let mut bytes = vec![0; usize::try_from(file.metadata()?.len())?];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
