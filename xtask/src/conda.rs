//! Programs that Debian lacks, from conda-forge.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use crate::command::{Run, on_path};
use crate::workspace::Workspace;

pub struct Program {
    name: &'static str,
    package: &'static str,
}

pub const S3_SERVER: Program = Program { name: "minio", package: "minio-server" };
pub const TEMPORAL: Program = Program { name: "temporal", package: "temporalio-cli=1.7.0" };

impl Program {
    /// Installs the program if it is missing, and adds it to that search path.
    pub fn add(&self, workspace: &Workspace, path: &mut OsString) -> Result<()> {
        let Self { name, package } = self;
        let prefix = workspace.tools().join(name);
        if !on_path(name) && !prefix.join("bin").join(name).exists() {
            if !on_path("micromamba") {
                eprintln!(
                    "neither {name} nor micromamba is installed: what needs {name} will skip"
                );
                return Ok(());
            }
            install(workspace, package, &prefix)?;
        }
        path.push(":");
        path.push(prefix.join("bin"));
        Ok(())
    }
}

/// Installs a package with micromamba, so that its programs are in `prefix/bin`.
pub fn install(workspace: &Workspace, package: &str, prefix: &Path) -> Result<()> {
    let mut create = workspace.command("micromamba");
    create
        .args(["create", "-y", "-q", "-c", "conda-forge", package, "-p"])
        .arg(prefix)
        .run_to_stderr()
}
