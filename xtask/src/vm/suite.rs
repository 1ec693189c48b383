//! Building the test binaries, and choosing among their tests.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::Run;
use crate::protoc::Protoc;
use crate::workspace::Workspace;

/// The quickest test that uses the rig's image, which the rig builds on first use.
const RIG_TEST: &str = "rig::a_killed_test_takes_its_rig_with_it";

pub struct Suite {
    binaries: Vec<Binary>,
    /// The tests to run, by their binary's place in `binaries`.
    chosen: Vec<(usize, Vec<String>)>,
}

pub struct Binary {
    pub path: PathBuf,
    /// Its package's folder, where cargo would run it.
    pub folder: PathBuf,
    package: String,
    target: String,
    holds_tests: bool,
}

impl Suite {
    pub fn build(workspace: &Workspace, filters: &[String]) -> Result<Self> {
        let mut cargo = workspace.cargo();
        // The whole workspace, as in `cargo xtask test`: fewer packages would mean other features.
        cargo.args(["test", "--workspace", "--locked", "--no-run"]);
        cargo.arg("--message-format=json-render-diagnostics");
        let messages = output(cargo.env("PROTOC", Protoc::ensure(workspace)?.path()).announce())?;
        let binaries: Vec<_> = messages.lines().filter_map(Binary::from_message).collect();

        let mut chosen = Vec::new();
        for (index, binary) in binaries.iter().enumerate() {
            let Some(prefix) = binary.default_prefix() else { continue };
            let mut names = binary.tests()?;
            names.retain(|name| match filters {
                [] => name.starts_with(prefix),
                _ => filters.iter().any(|filter| name.contains(filter)),
            });
            if !names.is_empty() {
                chosen.push((index, names));
            }
        }
        ensure!(
            !chosen.is_empty(),
            "no test of levada-cgroup, levada-probes, runtime or e2e was selected"
        );
        Ok(Self { binaries, chosen })
    }

    pub fn chosen(&self) -> impl Iterator<Item = (&Binary, &[String])> {
        self.chosen.iter().map(|(index, names)| (&self.binaries[*index], &names[..]))
    }

    pub fn count(&self) -> usize {
        self.chosen().map(|(_, names)| names.len()).sum()
    }

    /// Lists the programs that tests may start, such as `levada`.
    pub fn programs(&self) -> impl Iterator<Item = &Path> {
        let is_tested = |binary: &&Binary| self.chosen().any(|it| it.0.package == binary.package);
        let programs = self.binaries.iter().filter(|binary| !binary.holds_tests);
        programs.filter(is_tested).map(|binary| binary.path.as_path())
    }

    /// Builds the rig's image on the host, since the guest has no network to build it with.
    pub fn ensure_rig_image(&self, workspace: &Workspace) -> Result<()> {
        let mut binaries = self.binaries.iter();
        let binary = binaries.find(|binary| binary.holds_tests && binary.target == "runtime");
        let mut test = workspace.command(&binary.context("no test target `runtime`")?.path);
        let report = test.args(["--exact", RIG_TEST]).env("CI", "true").announce().output()?;
        let report = String::from_utf8_lossy(&report.stdout);
        ensure!(report.contains("ok. 1 passed"), "could not build the rig's image:{report}");
        Ok(())
    }
}

impl Binary {
    fn from_message(line: &str) -> Option<Self> {
        let message: Value = serde_json::from_str(line).ok()?;
        let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
        // An id ends in `#NAME@VERSION`, or in `#VERSION` if the folder has the package's name.
        let package = match message["package_id"].as_str()?.rsplit_once('#')?.1.split_once('@') {
            Some((name, _)) => name,
            None => folder.file_name()?.to_str()?,
        };
        Some(Self {
            path: message["executable"].as_str()?.into(),
            folder: folder.into(),
            package: package.into(),
            target: message["target"]["name"].as_str()?.into(),
            holds_tests: message["profile"]["test"].as_bool()?,
        })
    }

    /// Returns the prefix of its default tests' names, or `None` if it is not for the guest at all.
    fn default_prefix(&self) -> Option<&'static str> {
        match (self.package.as_str(), self.target.as_str()) {
            _ if !self.holds_tests => None,
            ("levada-cgroup" | "levada-probes", _) => Some(""),
            ("levada", "e2e") | ("levada-runtime", "runtime") => Some("memory::"),
            _ => None,
        }
    }

    /// Lists its tests, except the ignored ones, which would count as chosen and never run.
    fn tests(&self) -> Result<Vec<String>> {
        let list = |more: &[&str]| -> Result<Vec<String>> {
            let text = output(Command::new(&self.path).arg("--list").args(more))?;
            let names = text.lines().filter_map(|line| line.strip_suffix(": test"));
            Ok(names.map(String::from).collect())
        };
        let ignored = list(&["--ignored"])?;
        Ok(list(&[])?.into_iter().filter(|name| !ignored.contains(name)).collect())
    }
}

fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("could not start {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
