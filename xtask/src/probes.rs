//! `cargo xtask probes`: building `agent-ebpf` into the object that the agent embeds.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::command::{Run, on_path};
use crate::workspace::Workspace;

/// The pinned Rust version. Another compiler or linker gives other bytes. The linker uses the
/// compiler's own LLVM.
const RUST: &str = "1.95.0";
const LLVM: &str = "22";
const LINKER: &str = "0.13.0";

const SOURCE: &str = "agent-ebpf";
const OBJECT: &str = "agent/probes/probes.bpf.o";
const TARGET: &str = "bpfel-unknown-none";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub fn rebuild() -> Result<()> {
    let workspace = Workspace::locate()?;
    let object = Toolchain::ensure(&workspace)?.build()?;
    fs::write(workspace.root().join(OBJECT), object).with_context(|| format!("writing {OBJECT}"))
}

pub fn check() -> Result<()> {
    let workspace = Workspace::locate()?;
    let built = Toolchain::ensure(&workspace)?.build()?;
    ensure!(
        fs::read(workspace.root().join(OBJECT)).is_ok_and(|committed| committed == built),
        "{OBJECT} does not match {SOURCE}: run `cargo xtask probes` and commit the result"
    );
    Ok(())
}

pub fn lint() -> Result<()> {
    let workspace = Workspace::locate()?;
    workspace.cargo().current_dir(workspace.root().join(SOURCE)).args(["fmt", "--check"]).run()?;
    Toolchain::ensure(&workspace)?.cargo("clippy").args(["--", "-D", "warnings"]).run()
}

struct Toolchain<'a> {
    workspace: &'a Workspace,
    /// The source of `core`, which Rust does not ship compiled for BPF.
    library: PathBuf,
    linker: PathBuf,
}

impl<'a> Toolchain<'a> {
    fn ensure(workspace: &'a Workspace) -> Result<Self> {
        let version = ask_rustc(workspace, "--version")?;
        ensure!(
            version.split(' ').nth(1) == Some(RUST),
            "the probes are built with Rust {RUST}, not {version}: run `cargo +{RUST} xtask`"
        );
        let sysroot = PathBuf::from(ask_rustc(workspace, "--print=sysroot")?);
        let library = ensure_library(workspace, &sysroot)?;
        Ok(Self { workspace, library, linker: ensure_linker(workspace, &sysroot)? })
    }

    fn build(&self) -> Result<Vec<u8>> {
        self.cargo("build").run_to_stderr()?;
        let object = self.output().join(TARGET).join("release/probes");
        fs::read(&object).with_context(|| format!("reading {}", object.display()))
    }

    fn output(&self) -> PathBuf {
        self.workspace.tools().join("probes")
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = self.workspace.cargo();
        cargo.current_dir(self.workspace.root().join(SOURCE));
        cargo.args([subcommand, "--release", "--locked", "--target", TARGET, "-Zbuild-std=core"]);
        cargo.env("CARGO_TARGET_DIR", self.output());
        cargo.env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", &self.linker);
        // This form outranks any flags of the caller's. Atomics need v3.
        cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=v3");
        cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        cargo
    }
}

fn ask_rustc(workspace: &Workspace, question: &str) -> Result<String> {
    let mut rustc = workspace.command(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    let output = rustc.arg(question).output().context("could not start rustc")?;
    ensure!(output.status.success(), "`rustc {question}` failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

fn ensure_library(workspace: &Workspace, sysroot: &Path) -> Result<PathBuf> {
    let prefix = workspace.tools().join(format!("rust-src-{RUST}"));
    let places = [sysroot.join(LIBRARY), prefix.join(LIBRARY)];
    let find = || places.iter().find(|place| place.join("Cargo.lock").is_file()).cloned();
    if let Some(found) = find() {
        return Ok(found);
    }
    if on_path("micromamba") {
        let mut create = workspace.command("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
        if let Err(error) = create.arg(&prefix).arg(format!("rust-src={RUST}")).run_to_stderr() {
            eprintln!("{error:#}; trying rustup");
        }
    }
    if find().is_none() {
        let added =
            workspace.command("rustup").args(["component", "add", "rust-src"]).run_to_stderr();
        added.context("could not get Rust's source: install rustup or micromamba")?;
    }
    find().context("rust-src was installed, but not for this compiler")
}

fn ensure_linker(workspace: &Workspace, sysroot: &Path) -> Result<PathBuf> {
    let root = workspace.tools().join(format!("bpf-linker-{LINKER}"));
    let linker = root.join("bin/bpf-linker");
    if Command::new(&linker).arg("--version").succeeds() {
        return Ok(linker);
    }

    let soname = format!("libLLVM.so.{LLVM}");
    let mut libraries = fs::read_dir(sysroot.join("lib"))?.flatten();
    let llvm = libraries.find(|entry| entry.file_name().to_string_lossy().starts_with(&soname));
    let llvm = llvm.with_context(|| format!("this Rust has no {soname}: use rustup's"))?;
    // The linker's build looks for LLVM under its plain name, which Rust does not ship.
    let prefix = workspace.tools().join("llvm");
    let _ = fs::remove_dir_all(&prefix);
    fs::create_dir_all(prefix.join("lib"))?;
    for name in [llvm.file_name(), "libLLVM.so".into()] {
        symlink(llvm.path(), prefix.join("lib").join(name))?;
    }

    let mut cargo = workspace.cargo();
    cargo.args(["install", "--debug", "--locked", "--force", &format!("bpf-linker@{LINKER}")]);
    cargo.args(["--no-default-features", "--features", &format!("llvm-{LLVM}"), "--root"]);
    cargo.arg(&root).env("LLVM_PREFIX", prefix).run_to_stderr()?;
    Ok(linker)
}
