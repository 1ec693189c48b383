//! The Python interpreter, and virtual environments made from `xtask/requirements`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::apt;
use crate::command::Run;
use crate::workspace::Workspace;

/// The N of Python 3.N.
#[derive(Clone, Copy)]
pub struct Minor(u32);

pub const OLDEST_FOR_SDK: Minor = Minor(9);
pub const OLDEST_FOR_TOOLS: Minor = Minor(10);

pub fn ensure_interpreter(Minor(oldest): Minor) -> Result<()> {
    // `python3-minimal` has the program but only part of the standard library.
    if !evaluates("import asyncio, ctypes, json") {
        apt::install(&["python3"])
            .with_context(|| format!("install Python 3.{oldest} or later as `python3`"))?;
    }
    ensure!(
        evaluates(&format!("import sys; sys.exit(sys.version_info < (3, {oldest}))")),
        "`python3` is too old: put Python 3.{oldest} or later first on PATH"
    );
    Ok(())
}

fn evaluates(code: &str) -> bool {
    Command::new("python3").args(["-c", code]).succeeds()
}

pub struct Venv {
    folder: PathBuf,
}

impl Venv {
    /// Makes `target/tools/NAME` from `xtask/requirements/NAME.txt`, unless it is up to date.
    pub fn ensure(workspace: &Workspace, name: &str, oldest: Minor) -> Result<Self> {
        let venv = Self { folder: workspace.tools().join(name) };
        let requirements = format!("xtask/requirements/{name}.txt");
        let pins = fs::read_to_string(workspace.root().join(&requirements))
            .with_context(|| format!("could not read {requirements}"))?;
        // Its scripts hold their own path, so an environment that has moved is stale too.
        let wanted = format!("# {}\n{pins}", venv.folder.display());
        let stamp = venv.folder.join("installed.txt");
        let python = venv.program("python3");
        if python.exists() && fs::read_to_string(&stamp).is_ok_and(|found| found == wanted) {
            return Ok(venv);
        }

        ensure_interpreter(oldest)?;
        if !evaluates("import ensurepip, venv") {
            apt::install(&["python3-venv"])
                .context("install Python's `venv` module (on Debian, python3-venv)")?;
        }
        Command::new("python3")
            .args(["-m", "venv", "--clear"])
            .arg(&venv.folder)
            .run_to_stderr()?;
        let mut pip = workspace.command(python);
        pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
        pip.args(["--prefer-binary", "--requirement", &requirements]).run_to_stderr()?;
        fs::write(stamp, wanted)?;
        Ok(venv)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.folder.join("bin").join(name)
    }

    /// Returns `PATH` with this environment first.
    pub fn search_path(&self) -> Result<OsString> {
        let rest = env::var_os("PATH").unwrap_or_default();
        Ok(env::join_paths([self.folder.join("bin")].into_iter().chain(env::split_paths(&rest)))?)
    }
}
