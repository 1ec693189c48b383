use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::eventually;

/// A command in the background. Dropping it kills it.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
    /// How much of the log `wait_for` has passed.
    seen: usize,
}

impl Daemon {
    pub fn start(command: &mut Command, dir: &Path) -> Self {
        let log = tempfile::Builder::new().append(true).tempfile_in(dir).unwrap();
        let copy = || log.as_file().try_clone().unwrap();
        Self { child: command.stdout(copy()).stderr(copy()).spawn().unwrap(), log, seen: 0 }
    }

    /// Its stdout and stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    /// Waits for the next line with this text, and gives the rest of that line.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        eventually(text, || {
            let ended = self.child.try_wait().unwrap();
            let log = self.log();
            let found =
                log[self.seen..].split_once(text).and_then(|(_, rest)| rest.split_once('\n'));
            assert!(found.is_some() || ended.is_none(), "it ended before it said {text:?}");
            let (rest, later) = found?;
            self.seen = log.len() - later.len();
            Some(rest.to_owned())
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("its end", || self.child.try_wait().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "it said:\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }
}
