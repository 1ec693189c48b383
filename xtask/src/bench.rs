//! `cargo xtask bench`: installs the peers, and starts `levada-bench`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};

use crate::command::Run;
use crate::protoc::Protoc;
use crate::python::{self, Venv};
use crate::workspace::Workspace;
use crate::{build_release, checks, conda};

pub fn run(options: &[OsString]) -> Result<()> {
    let workspace = Workspace::locate()?;
    checks::ensure_test_programs()?;
    let (path, protoc) = (ensure_peers(&workspace)?, Protoc::ensure(&workspace)?);
    // Built apart, so that the benchmark's crate features stay out of the binary it measures.
    build_release(&workspace, &protoc, "levada")?;
    let mut run = workspace.command(build_release(&workspace, &protoc, "levada-bench")?);
    Err(run.args(options).env("PATH", path).announce().exec())
        .context("could not start levada-bench")
}

/// Checks the benchmarks' results with the debug builds, whose times mean nothing.
pub fn check_results(workspace: &Workspace) -> Result<()> {
    let mut run = workspace.command(workspace.release().with_file_name("debug/levada-bench"));
    run.arg("--quick").env("PATH", ensure_peers(workspace)?).run()
}

/// Installs the systems that Levada is compared with, and returns a `PATH` that has them.
pub fn ensure_peers(workspace: &Workspace) -> Result<OsString> {
    let mut path = Venv::ensure(workspace, "bench", python::OLDEST_FOR_TOOLS)?.search_path()?;
    conda::S3_SERVER.add(workspace, &mut path)?;
    conda::TEMPORAL.add(workspace, &mut path)?;
    Ok(path)
}
