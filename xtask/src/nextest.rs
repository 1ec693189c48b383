//! Finding or getting `cargo nextest`, which runs the tests as `.config/nextest.toml` says.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::command::{Run, on_path};
use crate::conda;
use crate::workspace::Workspace;

const VERSION: &str = "0.9.132";
const SLOTS_A_CORE: usize = 2;

/// Returns the command that runs the workspace's tests. Installs nextest if it is missing or too
/// old.
pub fn command(workspace: &Workspace) -> Result<Command> {
    let prefix = workspace.tools().join(format!("nextest-{VERSION}"));
    let own = prefix.join("bin/cargo-nextest");
    let is_usable = |program: &&Path| {
        workspace.cargo_tool(program).args(["nextest", "show-config", "version"]).succeeds()
    };
    let found = [&own, Path::new("cargo-nextest")].into_iter().find(is_usable);
    if found.is_none() {
        install(workspace, &prefix)?;
    }
    let slots = SLOTS_A_CORE * thread::available_parallelism().map_or(1, usize::from);
    let mut nextest = workspace.cargo_tool(found.unwrap_or(&own));
    nextest.args(["nextest", "run", "--workspace", "--locked", &format!("--test-threads={slots}")]);
    Ok(nextest)
}

fn install(workspace: &Workspace, prefix: &Path) -> Result<()> {
    // conda-forge has it built, which saves minutes.
    if on_path("micromamba") {
        match conda::install(workspace, &format!("cargo-nextest={VERSION}"), prefix) {
            Ok(()) => return Ok(()),
            Err(error) => eprintln!("{error:#}; building it instead"),
        }
    }
    let mut cargo = workspace.cargo();
    cargo.args(["install", "--debug", "--locked", "--force", &format!("cargo-nextest@{VERSION}")]);
    cargo.arg("--root").arg(prefix).run_to_stderr()
}
