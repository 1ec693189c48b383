//! Running the host's programs.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, ensure};

const START_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn is_installed(name: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(name).is_file())
}

/// Runs a command, and returns what it printed.
pub(crate) fn run(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output().with_context(|| format!("running {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} ended with {}: {stderr}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// A shell script that runs a server until its stdin closes, and then cleans up. That happens when
/// this is dropped, and equally when the test process is killed.
pub(crate) struct Server(Child);

impl Server {
    /// Starts the script with `shell`, which must end in `sh`. The script finds `dir` in `$1`, and
    /// its output goes to `$1/log`.
    pub(crate) fn start(mut shell: Command, script: &str, dir: &Path) -> anyhow::Result<Server> {
        let log = fs::File::options().create(true).append(true).open(dir.join("log"))?;
        shell.args(["-c", script, "levada-rig"]).arg(dir);
        shell.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
        // Out of reach of Ctrl-C, so that it lives to clean up.
        shell.process_group(0);
        Ok(Server(shell.spawn()?))
    }

    pub(crate) fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Gives the script a line, and waits for `answer` to be in the log once more than it was.
    pub(crate) fn tell(&mut self, line: &str, answer: &str, dir: &Path) -> anyhow::Result<()> {
        let before = fs::read_to_string(dir.join("log"))?.matches(answer).count();
        writeln!(self.0.stdin.as_ref().context("its stdin is closed")?, "{line}")?;
        self.wait_for(dir, |log| (log.matches(answer).count() > before).then_some(()))
    }

    /// Polls until `ready` finds what it wants in the log.
    pub(crate) fn wait_for<T>(
        &mut self,
        dir: &Path,
        ready: impl Fn(&str) -> Option<T>,
    ) -> anyhow::Result<T> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let log = fs::read_to_string(dir.join("log"))?;
            if let Some(found) = ready(&log) {
                return Ok(found);
            }
            let may_yet_start = self.0.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(may_yet_start, "it did not start; its log:\n{log}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // `wait` closes stdin first.
        let _ = self.0.wait();
    }
}
