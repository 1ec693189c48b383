//! Internal to Levada: `cargo xtask` sets a machine up, then runs the demo, the tests or the
//! benchmarks. Its own messages go to stderr, so stdout holds only what was asked for.

mod apt;
mod bench;
mod checks;
mod command;
mod conda;
mod dist;
mod fuzz;
mod layers;
mod nextest;
mod probes;
mod protoc;
mod python;
mod vm;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::command::Run;
use crate::protoc::Protoc;
use crate::workspace::Workspace;

const USAGE: &str = "\
usage: cargo xtask TASK

  demo [FOLDER]              count the words of a folder of texts on a three-node cluster
  test [--quick]             check formatting, lints and types, then run every test, or the quick ones
  layers                     check that no modules of the agent or the controller import each other
  dist                       make the .deb, the tarball and the Python wheel, in target/dist
  test-dist [root|units|git]...
                             install them in a fresh root and under systemd, and install from git
  sim [COUNT [FIRST]]        simulate a failing cluster with that many seeds, by default 100,000
  probes [--check]           rebuild the eBPF object, or check that it matches its source
  test-vm [--kernel 6.1|6.12]... [FILTER...]
                             run the tests of memory and cgroups on cgroup v2, under QEMU
  fuzz [TARGET] [SECONDS]    feed random input to one decoder, or to each in turn
  bench [ROW...] [--quick] [--compare PATH]
                             measure Levada beside its peers, or beside another build

Each task first installs what it lacks: system packages with apt-get, the rest in target/tools.";

fn main() -> ExitCode {
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let task = args.first().and_then(|task| task.to_str());
    let outcome = match (task, args.get(1..).unwrap_or_default()) {
        (Some("help" | "-h" | "--help"), _) => {
            println!("{USAGE}");
            Ok(())
        }
        (Some("demo"), []) => demo(None),
        (Some("demo"), [texts]) => demo(Some(Path::new(texts))),
        (Some("test"), []) => checks::run_all(),
        (Some("test"), [flag]) if flag == "--quick" => checks::run_quick(),
        (Some("layers"), []) => Workspace::locate().and_then(|at| layers::check(&at)),
        (Some("dist"), []) => Workspace::locate().and_then(|at| dist::build(&at)).map(drop),
        (Some("test-dist"), options) => dist::test(options),
        (Some("sim"), seeds @ ([] | [_] | [_, _])) => simulate(seeds),
        (Some("probes"), []) => probes::rebuild(),
        (Some("probes"), [flag]) if flag == "--check" => probes::check(),
        (Some("test-vm"), options) => vm::run_from_options(options),
        (Some("fuzz"), options) => fuzz::run(options),
        (Some("bench"), options) => bench::run(options),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn demo(texts: Option<&Path>) -> Result<()> {
    let mut books = OsString::from("books=");
    match texts {
        Some(texts) => {
            ensure!(texts.is_dir(), "{} is not a folder", texts.display());
            // The name is relative to the caller's folder, but the demo runs in the root.
            books.push(texts.canonicalize()?);
        }
        None => books.push("examples/wordcount/texts"),
    }
    let workspace = Workspace::locate()?;
    python::ensure_interpreter(python::OLDEST_FOR_SDK)?;
    let levada = build_release(&workspace, &Protoc::ensure(&workspace)?, "levada")?;
    let mut run = workspace.command(levada);
    run.args(["run", "examples/wordcount", "--nodes", "3", "--file"]).arg(books);
    Err(run.announce().exec()).context("could not start levada")
}

fn simulate(seeds: &[OsString]) -> Result<()> {
    let mut cargo = Workspace::locate()?.cargo();
    cargo
        .args(["run", "--profile", "checked", "--locked", "--package", "levada-sim", "--"])
        .args(seeds)
        .run()
}

/// Builds a package and returns the path of its binary, which has the same name.
fn build_release(workspace: &Workspace, protoc: &Protoc, package: &str) -> Result<PathBuf> {
    let mut cargo = workspace.cargo();
    cargo.args(["build", "--release", "--locked", "--package", package]);
    cargo.env("PROTOC", protoc.path()).run_to_stderr()?;
    Ok(workspace.release().join(package))
}
