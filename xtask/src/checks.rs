//! `cargo xtask test`: every check in turn, up to the first that fails.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::command::{Run, on_path};
use crate::protoc::Protoc;
use crate::python::{self, Venv};
use crate::workspace::Workspace;
use crate::{apt, bench, conda, layers, nextest, probes, vm};

const CLIPPY: &str = "clippy --workspace --all-targets --locked -- -D warnings";

/// How many seeds each seeded test gets under `--quick`.
const QUICK_SEEDS: &str = "20";

pub fn run_all() -> Result<()> {
    let checks = Checks::new()?;
    let workspace = &checks.workspace;
    let is_ci = std::env::var_os("CI").is_some();

    checks.check_source()?;
    let mut path = checks.venv.search_path()?;
    // Installing mostly waits for the network and the disk, so the compiler works meanwhile.
    let uv = thread::scope(|scope| {
        let installing = scope.spawn(|| {
            ensure_test_programs()?;
            conda::S3_SERVER.add(workspace, &mut path)?;
            if is_ci {
                vm::ensure_guest(workspace)?;
                bench::ensure_peers(workspace)?;
            }
            // uv stays off the PATH, so that the other tests use pip.
            Venv::ensure(workspace, "uv", python::OLDEST_FOR_TOOLS).map(|uv| uv.program("uv"))
        });
        checks.cargo(CLIPPY).run()?;
        // The probes' toolchain takes minutes to set up, and few changes touch them.
        if is_ci {
            probes::lint()?;
            probes::check()?;
        }
        installing.join().expect("installing panicked")
    })?;

    checks.check_python()?;
    if is_ci || on_path("tsc") {
        workspace.command("tsc").args(["--project", "agent/page/jsconfig.json"]).run()?;
    }
    checks.nextest()?.env("LEVADA_TEST_UV", uv).env("PATH", &path).run()?;
    // nextest runs no doc tests.
    checks.cargo("test --workspace --locked --doc").run()?;
    if is_ci {
        vm::run(workspace, &[vm::Kernel::V6_1], &[])?;
        // The same features as the tests, so that little is built again.
        checks.cargo("build --workspace --all-targets --locked").run()?;
        bench::check_results(workspace)?;
    }
    Ok(())
}

/// Runs the checks that suit every edit. They need none of the system's test programs.
pub fn run_quick() -> Result<()> {
    let checks = Checks::new()?;
    checks.check_source()?;
    // Python's tests mostly wait, and one changed crate keeps only one core busy.
    thread::scope(|scope| {
        let python = scope.spawn(|| checks.check_python());
        checks.cargo(CLIPPY).run()?;
        checks.cargo("test --workspace --locked --no-run --quiet").run()?;
        python.join().expect("checking Python panicked")
    })?;
    let mut tests = checks.nextest()?;
    tests.args(["--profile=quick", "--status-level=slow"]).env("SEEDS", QUICK_SEEDS);
    tests.env("PATH", checks.venv.search_path()?).run()
}

/// The tools that the checks run.
struct Checks {
    workspace: Workspace,
    venv: Venv,
    protoc: Protoc,
}

impl Checks {
    fn new() -> Result<Self> {
        let workspace = Workspace::locate()?;
        let venv = Venv::ensure(&workspace, "test", python::OLDEST_FOR_TOOLS)?;
        let protoc = Protoc::ensure(&workspace)?;
        ensure_cargo_tools(&workspace)?;
        Ok(Self { workspace, venv, protoc })
    }

    fn cargo(&self, args: &str) -> Command {
        let mut cargo = self.workspace.cargo();
        cargo.args(args.split(' ')).env("PROTOC", self.protoc.path());
        cargo
    }

    fn nextest(&self) -> Result<Command> {
        let mut nextest = nextest::command(&self.workspace)?;
        nextest.env("PROTOC", self.protoc.path());
        Ok(nextest)
    }

    /// Checks what needs no build of the Rust source.
    fn check_source(&self) -> Result<()> {
        self.cargo("fmt --all --check").run()?;
        layers::check(&self.workspace)
    }

    fn check_python(&self) -> Result<()> {
        let path = self.venv.search_path()?;
        let tool = |name: &str| {
            let mut command = self.workspace.command(self.venv.program(name));
            command.env("PATH", &path);
            command
        };
        tool("ruff").arg("check").run()?;
        tool("ruff").args(["format", "--check"]).run()?;
        for source in python_sources(self.workspace.root())? {
            tool("mypy").arg("--strict").arg(source).run()?;
        }
        tool("pytest").arg("sdk/python/tests").run()
    }
}

/// Installs rustfmt and clippy. rustup's minimal profile, usual in containers, has neither.
fn ensure_cargo_tools(workspace: &Workspace) -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !workspace.cargo().args([subcommand, "--version"]).succeeds() {
            let added =
                workspace.command("rustup").args(["component", "add", component]).run_to_stderr();
            added.with_context(|| format!("install {component}"))?;
        }
    }
    Ok(())
}

pub fn ensure_test_programs() -> Result<()> {
    if !apt::is_root() {
        eprintln!("not root: the tests of containers and networks will skip");
        return Ok(());
    }
    // Going by program, not package, leaves Docker's own build of containerd in place.
    let missing = |names: &[&'static str]| -> Vec<&str> {
        names.iter().copied().filter(|name| !on_path(name)).collect()
    };
    let advice = |names: &[&str]| format!("install {} for the tests", names.join(", "));
    let mut programs = missing(&["runc", "mmdebstrap", "ffmpeg", "jq", "iptables", "slirp4netns"]);
    let packaged =
        [("ip", "iproute2"), ("chromedriver", "chromium-driver"), ("tsc", "node-typescript")];
    programs.extend(packaged.iter().filter(|(program, _)| !on_path(program)).map(|pair| pair.1));
    if !programs.is_empty() {
        apt::install(&programs).with_context(|| advice(&programs))?;
    }
    let mut services = missing(&["containerd", "docker-registry", "prometheus"]);
    services.extend((!on_path("nft")).then_some("nftables"));
    services.extend((!has_postgres()).then_some("postgresql"));
    if !services.is_empty() {
        apt::install_dormant(&services).with_context(|| advice(&services))?;
    }
    Ok(())
}

/// Returns true if Debian's PostgreSQL server is installed, whose programs are not on the `PATH`.
fn has_postgres() -> bool {
    let releases = entries(Path::new("/usr/lib/postgresql")).unwrap_or_default();
    releases.iter().any(|release| release.join("bin/initdb").exists())
}

/// Returns one folder for each run of mypy, since workflow folders may use the same module names.
fn python_sources(root: &Path) -> Result<Vec<PathBuf>> {
    let mut sources: Vec<PathBuf> =
        ["sdk/python", "bench/peers", "bench/plots", "workflow/import/python"]
            .map(PathBuf::from)
            .into();
    for parent in ["examples", "bench/workflows"] {
        for folder in entries(&root.join(parent))? {
            // mypy fails on a folder with nothing to check, such as a workflow of `command`s.
            if folder.is_dir() && holds_python(&folder)? {
                sources.push(folder.strip_prefix(root)?.into());
            }
        }
    }
    Ok(sources)
}

fn holds_python(folder: &Path) -> Result<bool> {
    for path in entries(folder)? {
        let is_python = path.extension().is_some_and(|extension| extension == "py");
        if is_python || (path.is_dir() && holds_python(&path)?) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).with_context(|| format!("listing {}", folder.display()))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
