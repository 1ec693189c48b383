//! `cargo xtask dist` makes what users install, and `test-dist` installs it as they do.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::command::{Run, on_path};
use crate::protoc::Protoc;
use crate::python::{self, Venv};
use crate::workspace::Workspace;
use crate::{apt, build_release, checks, vm};

const FRESH_ROOT: &str = include_str!("fresh-root.sh");
const UNITS: &str = include_str!("units.sh");

pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    let binary = build_release(workspace, &Protoc::ensure(workspace)?, "levada")?;
    package(workspace, &binary, workspace.target().join("dist"))
}

pub fn package(workspace: &Workspace, binary: &Path, out: PathBuf) -> Result<PathBuf> {
    if !on_path("dpkg-shlibdeps") {
        apt::install(&["dpkg-dev"]).context("the .deb is made with dpkg's tools")?;
    }
    let python = Venv::ensure(workspace, "uv", python::OLDEST_FOR_TOOLS)?.program("python3");
    workspace
        .command("bash")
        .arg("packaging/build.sh")
        .args([binary, &python, &out])
        .run_to_stderr()?;
    Ok(out)
}

pub fn test(options: &[OsString]) -> Result<()> {
    ensure!(apt::is_root(), "test-dist needs root, to make a fresh system and a guest");
    let workspace = Workspace::locate()?;
    checks::ensure_test_programs()?;
    let all = ["root", "units", "git"].map(OsString::from);
    for check in if options.is_empty() { &all[..] } else { options } {
        match check.to_str() {
            Some("root") => in_a_fresh_root(&build(&workspace)?)?,
            Some("units") => vm::run_under_systemd(&workspace, &build(&workspace)?, UNITS)?,
            Some("git") => from_git(&workspace)?,
            _ => bail!("test-dist has the checks root, units and git"),
        }
    }
    Ok(())
}

pub fn in_a_fresh_root(dist: &Path) -> Result<()> {
    // The host's own release, since the binary is linked against its C library.
    const RECIPE: &str = r#". /etc/os-release
mirror=$(apt-get indextargets --format '$(REPO_URI)' \
    "Origin: ${NAME%% *}" "Release: $VERSION_CODENAME" 'Component: main' | head -n 1)
components=main; [ "$ID" != ubuntu ] || components='main universe'
exec unshare --mount mmdebstrap --variant=apt --format=null --customize-hook='cp -r "$DIST" "$1/dist"' \
    --customize-hook='chroot "$1" env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive sh -c "$CHECK"' \
    "$VERSION_CODENAME" /dev/null "deb $mirror $VERSION_CODENAME $components""#;
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"eval "$RECIPE""#]).env("RECIPE", RECIPE).env("CHECK", FRESH_ROOT);
    shell.env("DIST", dist).run().context("installing in a fresh root")
}

/// Builds what is committed, outside the checkout and with none of its build products.
fn from_git(workspace: &Workspace) -> Result<()> {
    let prefix = std::env::temp_dir().join(format!("levada-install-{}", std::process::id()));
    fs::create_dir(&prefix)?;
    fs::create_dir(prefix.join("texts"))?;
    fs::write(prefix.join("texts/hamlet.txt"), "to be or not to be")?;
    let mut cargo = workspace.cargo();
    cargo.current_dir(&prefix).env("PROTOC", Protoc::ensure(workspace)?.path());
    cargo.args(["install", "--locked", "--root", ".", "levada", "--git"]);
    let mut run = Command::new(prefix.join("bin/levada"));
    run.arg("run").arg(workspace.root().join("examples/wordcount"));
    run.current_dir(&prefix).args(["--file", "books=texts"]);
    let installed = cargo.arg(format!("file://{}", workspace.root().display())).run();
    let output = installed.and_then(|()| Ok(run.announce().output()?));
    fs::remove_dir_all(&prefix)?;
    let output = output?;
    ensure!(output.stdout.starts_with(br#"{"words":6,"distinct":4"#), "it gave {output:?}");
    Ok(())
}
