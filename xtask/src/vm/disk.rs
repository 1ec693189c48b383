//! The guest's second disk, made for each run: the tests, what they read, and room for `/tmp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::suite::Suite;
use crate::command::Run;
use crate::workspace::Workspace;

/// The image's size. It is sparse, so only what is written takes room.
const SIZE: &str = "16G";

/// The variable that names another build of `levada` for the end-to-end tests, by a full path
/// within the repository.
const OTHER_BINARY: &str = "LEVADA_TEST_BINARY";

/// The guest's default for `JUMPS`. It is small, since each jump takes seconds under emulation.
const EMULATED_JUMPS: &str = "6";

/// A disk image, which is deleted when this is dropped.
pub struct Disk {
    folder: PathBuf,
}

pub enum Init {
    Shell,
    Systemd,
}

impl Disk {
    pub fn for_suite(workspace: &Workspace, suite: &Suite, parent: &Path) -> Result<Self> {
        let (root, target) = (workspace.root(), workspace.target());
        let mut paths = sources(workspace)?;
        paths.push(target.join("rig"));
        paths.extend(suite.chosen().map(|(binary, _)| binary.path.clone()));
        paths.extend(suite.programs().map(PathBuf::from));
        paths.extend(env::var_os(OTHER_BINARY).map(PathBuf::from));
        let mounts = [root.to_owned(), target.to_owned()];
        Self::build(parent, &paths, &script(workspace, suite, &mounts), Init::Shell)
    }

    /// Builds a disk with which the guest sees each of `paths` below `/disk/host`, and runs
    /// `script`.
    pub fn build(parent: &Path, paths: &[PathBuf], script: &str, init: Init) -> Result<Self> {
        let disk = Self { folder: parent.join("disk") };
        let _ = fs::remove_dir_all(&disk.folder);
        let tree = disk.folder.join("tree");
        for path in paths {
            let copy = tree.join("host").join(path.strip_prefix("/")?);
            mirror(path, &copy).with_context(|| format!("copying {}", path.display()))?;
        }
        fs::write(tree.join("tests.sh"), script)?;
        if let Init::Systemd = init {
            fs::write(tree.join("wants-systemd"), "")?;
        }

        let mut format = Command::new("mke2fs");
        format.args(["-q", "-t", "ext4", "-O", "^has_journal", "-d"]).arg(&tree);
        format.arg(disk.image()).arg(SIZE).run_to_stderr()?;
        Ok(disk)
    }

    pub fn image(&self) -> PathBuf {
        self.folder.join("disk.img")
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Lists the repository's files, committed or not, except the ignored ones.
fn sources(workspace: &Workspace) -> Result<Vec<PathBuf>> {
    let mut git = workspace.command("git");
    // Root may be testing another user's checkout, whose code it already runs.
    git.arg("-c").arg(format!("safe.directory={}", workspace.root().display()));
    git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    let listing = git.output().context("could not start git")?;
    ensure!(listing.status.success(), "git: {}", String::from_utf8_lossy(&listing.stderr));
    let names = listing.stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let paths = names.map(|name| workspace.root().join(OsStr::from_bytes(name)));
    Ok(paths.filter(|path| path.exists()).collect())
}

fn mirror(from: &Path, to: &Path) -> Result<()> {
    // Copying onto a hard link would empty the original.
    if to.symlink_metadata().is_ok() {
        return Ok(());
    }
    fs::create_dir_all(to.parent().context("it has no parent")?)?;
    if from.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            mirror(&from.join(&name), &to.join(&name))?;
        }
    } else if from.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if fs::hard_link(from, to).is_err() {
        fs::copy(from, to)?;
    }
    Ok(())
}

/// Returns a script that puts `mounts` at the paths that were compiled into the binaries, and runs
/// every binary.
fn script(workspace: &Workspace, suite: &Suite, mounts: &[PathBuf]) -> String {
    let mut lines = vec!["set -e".to_owned(), "status=0".to_owned()];
    for folder in mounts.iter().map(quote) {
        lines.push(format!("mkdir -p {folder}; mount --bind /disk/host{folder} {folder}"));
    }
    let target = quote(workspace.target());
    lines.push(format!("mkdir -p {target}/tmp; export CARGO_TARGET_DIR={target}"));
    for name in ["RUST_BACKTRACE", OTHER_BINARY] {
        lines.extend(env::var_os(name).map(|value| format!("export {name}={}", quote(value))));
    }
    let jumps = env::var_os("JUMPS").unwrap_or(EMULATED_JUMPS.into());
    lines.push(format!("export JUMPS={}", quote(jumps)));
    for (binary, names) in suite.chosen() {
        let (path, folder) = (quote(&binary.path), quote(&binary.folder));
        let names = names.iter().map(quote).collect::<Vec<_>>().join(" ");
        lines.push(format!("echo Running {path}; cd {folder}; export CARGO_MANIFEST_DIR={folder}"));
        // One at a time: emulation is slow, and these tests measure memory.
        lines.push(format!("{path} --test-threads 1 --nocapture --exact {names} || status=1"));
    }
    lines.push("exit $status\n".to_owned());
    lines.join("\n")
}

pub fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
