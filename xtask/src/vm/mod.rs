//! `cargo xtask test-vm`: the tests that depend on the kernel, on cgroup v2 under QEMU.

mod disk;
mod guest;
mod qemu;
mod suite;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};

use self::disk::{Disk, Init};
use self::guest::Guest;
use self::suite::Suite;
use crate::workspace::Workspace;
use crate::{apt, checks};

#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    V6_1,
    V6_12,
}

impl Kernel {
    const ALL: [Self; 2] = [Self::V6_1, Self::V6_12];
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        })
    }
}

pub fn run_from_options(options: &[OsString]) -> Result<()> {
    let (mut kernels, mut filters) = (Vec::new(), Vec::new());
    let mut options = options.iter().map(|option| option.to_string_lossy());
    while let Some(option) = options.next() {
        if option == "--kernel" {
            let series = options.next().unwrap_or_default();
            let kernel = Kernel::ALL.into_iter().find(|kernel| kernel.to_string() == series);
            kernels.push(kernel.context("--kernel takes 6.1 or 6.12")?);
        } else if option.starts_with('-') {
            bail!("test-vm has no option `{option}`; see `cargo xtask help`");
        } else {
            filters.push(option.into_owned());
        }
    }
    let kernels = if kernels.is_empty() { &Kernel::ALL[..] } else { &kernels };
    run(&Workspace::locate()?, kernels, &filters)
}

/// Runs the tests whose names hold one of `filters`, or without any the default ones.
pub fn run(workspace: &Workspace, kernels: &[Kernel], filters: &[String]) -> Result<()> {
    let suite = prepare(workspace, filters)?;
    eprintln!("the guest has {} test(s) to run", suite.count());
    boot_each(workspace, kernels, |folder| Disk::for_suite(workspace, &suite, folder))
}

/// Runs a script as a service. It finds the packages in `$DIST`, and the rig's image in
/// `$REGISTRY`.
pub fn run_under_systemd(workspace: &Workspace, dist: &Path, script: &str) -> Result<()> {
    prepare(workspace, &[])?;
    let rig = workspace.target().join("rig");
    let [dist_word, rig_word] = [dist, &rig].map(disk::quote);
    let script = format!(
        "DIST=/disk/host{dist_word}\nREGISTRY=$(ls -dt /disk/host{rig_word}/registry-* | head -n 1)\n{script}"
    );
    let paths = [dist.to_owned(), rig];
    boot_each(workspace, &[Kernel::V6_1], |folder| {
        Disk::build(folder, &paths, &script, Init::Systemd)
    })
}

fn prepare(workspace: &Workspace, filters: &[String]) -> Result<Suite> {
    ensure!(env::consts::ARCH == "x86_64", "the guest is x86-64, and runs this host's binaries");
    ensure!(apt::is_root(), "test-vm needs root, to build the guest and the containers' image");
    let suite = Suite::build(workspace, filters)?;
    checks::ensure_test_programs()?;
    suite.ensure_rig_image(workspace)?;
    Ok(suite)
}

/// Builds the guest, which is the part of the set-up that needs no test binary.
pub fn ensure_guest(workspace: &Workspace) -> Result<()> {
    let (folder, _lock) = lock_folder(workspace)?;
    Guest::ensure(&folder).map(drop)
}

fn lock_folder(workspace: &Workspace) -> Result<(PathBuf, File)> {
    let folder = workspace.target().join("vm");
    fs::create_dir_all(&folder)?;
    let lock = File::create(folder.join("lock"))?;
    if lock.try_lock().is_err() {
        eprintln!("waiting for another test-vm to end");
        lock.lock()?;
    }
    Ok((folder, lock))
}

fn boot_each(
    workspace: &Workspace,
    kernels: &[Kernel],
    make_disk: impl FnOnce(&Path) -> Result<Disk>,
) -> Result<()> {
    let limit = qemu::time_limit()?;
    let (folder, _lock) = lock_folder(workspace)?;
    let guest = Guest::ensure(&folder)?;
    let disk = make_disk(&folder)?;

    let mut failed = Vec::new();
    for &kernel in kernels {
        let start = Instant::now();
        eprintln!("Linux {kernel}: booting");
        let outcome = qemu::boot(&guest, kernel, &disk, &folder, limit);
        let seconds = start.elapsed().as_secs();
        match outcome {
            Ok(()) => eprintln!("Linux {kernel}: passed in {seconds} s"),
            Err(error) => {
                eprintln!("Linux {kernel}: failed after {seconds} s: {error:#}");
                failed.push(kernel.to_string());
            }
        }
    }
    ensure!(failed.is_empty(), "the guest failed on Linux {}", failed.join(" and "));
    Ok(())
}
