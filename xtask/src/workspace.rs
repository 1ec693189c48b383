//! Where the repository and its build folder are, and commands that run there.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub struct Workspace {
    root: PathBuf,
    target: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent")?;
        // This binary is `TARGET/debug/xtask` wherever cargo's settings have put TARGET.
        let binary = env::current_exe()?;
        let target = binary.ancestors().nth(2).context("start xtask with `cargo xtask`")?;
        Ok(Self { root: root.into(), target: target.into() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn target(&self) -> &Path {
        &self.target
    }

    pub fn tools(&self) -> PathBuf {
        self.target.join("tools")
    }

    pub fn release(&self) -> PathBuf {
        self.target.join("release")
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root);
        command
    }

    pub fn cargo(&self) -> Command {
        self.cargo_tool(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
    }

    /// Returns a command for cargo, or for a program that runs it.
    pub fn cargo_tool(&self, program: impl AsRef<OsStr>) -> Command {
        let mut cargo = self.command(program);
        // `cargo run` describes xtask in these. Some build scripts watch them, and would run
        // again on every switch between `cargo xtask` and plain `cargo`.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(&name);
            }
        }
        cargo
    }
}
