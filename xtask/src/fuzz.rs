//! `cargo xtask fuzz`: running the targets of `fuzz/` under libFuzzer.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::apt;
use crate::command::{Run, on_path};
use crate::workspace::Workspace;

const CARGO_FUZZ: &str = "0.13.2";
const DEFAULT_SECONDS: u32 = 120;

pub fn run(options: &[OsString]) -> Result<()> {
    let workspace = Workspace::locate()?;
    let known = targets(workspace.root())?;
    let (mut chosen, mut seconds) = (Vec::new(), DEFAULT_SECONDS);
    for option in options.iter().map(|option| option.to_string_lossy().into_owned()) {
        if let Ok(number @ 1..) = option.parse() {
            seconds = number;
        } else {
            ensure!(known.contains(&option), "the targets are {}, not {option}", known.join(", "));
            chosen.push(option);
        }
    }
    let cargo_fuzz = ensure_tools(&workspace)?;
    let targets = if chosen.is_empty() { known } else { chosen };
    targets.iter().try_for_each(|target| fuzz(&workspace, &cargo_fuzz, target, seconds))
}

fn fuzz(workspace: &Workspace, cargo_fuzz: &Path, target: &str, seconds: u32) -> Result<()> {
    let output = workspace.target().join("fuzz");
    let corpus = output.join("corpus").join(target);
    fs::create_dir_all(&corpus)?;
    for (number, seed) in seeds(workspace, target)?.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed)?;
    }
    let mut fuzz = workspace.command(cargo_fuzz);
    // The decoders are safe Rust, so a sanitizer would only slow them down.
    fuzz.args(["run", "--sanitizer", "none", "--codegen-units", "16", "--target-dir"]).arg(output);
    fuzz.arg(target).arg(corpus).args(["--", "-timeout=30", "-print_final_stats=1"]);
    fuzz.arg(format!("-max_total_time={seconds}")).env("RUSTC_BOOTSTRAP", "1").run()
}

fn targets(root: &Path) -> Result<Vec<String>> {
    let name = |file: &PathBuf| Some(file.file_stem()?.to_str()?.to_owned());
    Ok(files(&root.join("fuzz/targets"))?.iter().filter_map(name).collect())
}

/// Returns valid inputs, for the formats that chance would take long to find.
fn seeds(workspace: &Workspace, target: &str) -> Result<Vec<Vec<u8>>> {
    match target {
        "workflow" => workflow_seeds(&workspace.root().join("workflow/tests/language")),
        "pack" => ["gnu", "pax", "ustar"].iter().map(|format| tar(workspace, format)).collect(),
        _ => Ok(Vec::new()),
    }
}

/// Returns the cases of the language's own tests.
fn workflow_seeds(tests: &Path) -> Result<Vec<Vec<u8>>> {
    let mut seeds = Vec::new();
    for file in files(&tests.join("mistakes"))?.into_iter().chain([tests.join("graphs.txt")]) {
        let text = fs::read_to_string(file)?;
        let cases = text.split("=== ").filter_map(|case| case.split_once('\n'));
        seeds.extend(cases.map(|(_, source)| source.into()));
    }
    let expressions = fs::read_to_string(tests.join("expressions.txt"))?;
    for (code, _) in expressions.lines().filter_map(|row| row.split_once(" => ")) {
        seeds.push(format!("name: t\nsteps: []\noutput: |-\n  ${{ {code} }}").into());
    }
    Ok(seeds)
}

fn tar(workspace: &Workspace, format: &str) -> Result<Vec<u8>> {
    let mut tar = workspace.command("tar");
    tar.args(["--create", "--blocking-factor=1", "--format", format, "cli/template"]);
    // Too long for a plain header, so that each format shows how it writes such a name.
    tar.arg(format!("--transform=s/^cli/{}/", "é".repeat(60)));
    let output = tar.output().context("could not start tar")?;
    ensure!(output.status.success(), "tar failed ({})", output.status);
    Ok(output.stdout)
}

fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(folder).with_context(|| format!("listing {}", folder.display()))?;
    let mut files = listing.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn ensure_tools(workspace: &Workspace) -> Result<PathBuf> {
    if !on_path("c++") {
        apt::install(&["g++"]).context("install a C++ compiler, for libFuzzer")?;
    }
    let root = workspace.tools().join(format!("cargo-fuzz-{CARGO_FUZZ}"));
    let program = root.join("bin/cargo-fuzz");
    if !Command::new(&program).arg("--version").succeeds() {
        let mut cargo = workspace.cargo();
        cargo.args(["install", "--debug", "--locked", "--force"]);
        cargo.arg(format!("cargo-fuzz@{CARGO_FUZZ}")).arg("--root").arg(root).run_to_stderr()?;
    }
    Ok(program)
}
