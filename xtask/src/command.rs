//! Running other programs, with errors that name the command.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Shows the command on stderr.
    fn announce(&mut self) -> &mut Self;
    /// Runs the command to its end, and fails if it did.
    fn run(&mut self) -> Result<()>;
    /// Runs the command with its output on stderr, where that of set-up work belongs.
    fn run_to_stderr(&mut self) -> Result<()>;
    /// Runs the command silently, and returns true if it succeeded.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn announce(&mut self) -> &mut Self {
        eprintln!("$ {}", describe(self));
        self
    }

    fn run(&mut self) -> Result<()> {
        let status = self.announce().stdin(Stdio::null()).status();
        let status = status.with_context(|| format!("could not start `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn run_to_stderr(&mut self) -> Result<()> {
        self.stdout(io::stderr()).run()
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

pub fn on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
