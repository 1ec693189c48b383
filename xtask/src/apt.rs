//! Installing system packages without asking any question.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, on_path};

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

pub fn install(packages: &[&str]) -> Result<()> {
    ensure!(on_path("apt-get"), "this system has no apt-get");
    ensure!(
        is_root() || Command::new("sudo").args(["-n", "true"]).succeeds(),
        "apt-get needs root, or sudo that asks for no password (run `sudo -v` first)"
    );
    static UPDATE: Once = Once::new();
    UPDATE.call_once(|| {
        // One broken source fails the update, though the others may have all that is needed.
        if let Err(error) = apt_get().arg("update").run_to_stderr() {
            eprintln!("warning: {error:#}");
        }
    });
    let options = ["install", "--yes", "--no-install-recommends", "--no-remove"];
    apt_get().args(options).args(packages).run_to_stderr()
}

/// As root, installs packages whose services, of the same names, must not start now or at boot.
pub fn install_dormant(services: &[&str]) -> Result<()> {
    let _hold = ServiceHold::place()?;
    install(services)?;
    if on_path("systemctl") {
        Command::new("systemctl").arg("disable").args(services).run_to_stderr()?;
    }
    Ok(())
}

fn apt_get() -> Command {
    // sudo drops the caller's variables, so they go through `env`.
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command.args(["-n", "env"]);
    }
    command.args(["DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1"]);
    // A machine that has just booted is often busy with its own upgrades.
    command.args(["apt-get", "--quiet", "-o", "DPkg::Lock::Timeout=300"]);
    command
}

/// A guard that keeps Debian's packages from starting their services.
struct ServiceHold;

impl ServiceHold {
    const POLICY: &str = "/usr/sbin/policy-rc.d";

    /// Places the hold. Returns `None` if the host has a policy of its own, which is not ours to
    /// replace.
    fn place() -> Result<Option<Self>> {
        let opened = OpenOptions::new().write(true).create_new(true).mode(0o755).open(Self::POLICY);
        let mut file = match opened {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            opened => opened.with_context(|| format!("could not create {}", Self::POLICY))?,
        };
        let hold = Self;
        // The policy is tied to this process, so that a file left by Ctrl-C forbids nothing.
        let pid = std::process::id();
        write!(file, "#!/bin/sh\ngrep -qsx xtask /proc/{pid}/comm && exit 101\nexit 0\n")?;
        Ok(Some(hold))
    }
}

impl Drop for ServiceHold {
    fn drop(&mut self) {
        let _ = fs::remove_file(Self::POLICY);
    }
}
