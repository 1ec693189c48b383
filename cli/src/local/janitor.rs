//! A small process that outlives a local cluster, however that ends, and clears it away.
//!
//! It waits on a pipe that the parent and every agent hold open.

use std::fs::DirBuilder;
use std::io::{self, PipeWriter};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use levada_runtime::Options;
use tokio::process::{Child, Command};

use crate::signals::Signals;

pub(super) struct Janitor {
    child: Child,
    leash: PipeWriter,
}

impl Janitor {
    /// Starts the janitor, and only then makes `work_dir`, so that it is sure to be removed.
    pub fn start(work_dir: &Path, runtime: &Options) -> Result<Self> {
        let (theirs, leash) = io::pipe()?;
        let child = Command::new(std::env::current_exe()?)
            .arg("janitor")
            .arg(serde_json::to_string(&(work_dir, runtime))?)
            .stdin(theirs)
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start the janitor")?;
        let parent = work_dir.parent().map_or(Ok(()), std::fs::create_dir_all);
        let made = parent.and_then(|()| DirBuilder::new().mode(0o700).create(work_dir));
        made.with_context(|| format!("cannot make {}", work_dir.display()))?;
        Ok(Self { child, leash })
    }

    /// Returns a writer of the janitor's pipe. The janitor waits while any writer is open.
    pub fn leash(&self) -> io::Result<PipeWriter> {
        self.leash.try_clone()
    }

    pub async fn finish(mut self) {
        drop(self.leash);
        _ = self.child.wait().await;
    }
}

/// Runs the janitor, in the child process.
pub async fn main(duties: &str) -> Result<()> {
    // Catch signals, so that `pkill levada` does not stop the janitor before its work is done.
    let _caught = Signals::catch()?;
    let (work_dir, runtime): (PathBuf, Options) = serde_json::from_str(duties)?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let swept = match levada_runtime::sweep(&runtime).await {
        // The agents have reported this error already, and have started nothing.
        Err(levada_runtime::Error::Connect { .. }) => Ok(()),
        swept => swept,
    };
    _ = levada_system::remove_work_dir(&work_dir);
    Ok(swept?)
}
