//! What is built once and kept: QEMU, the kernels and the root file system.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Kernel;
use crate::apt;
use crate::command::{Run, on_path};

const SCRIPT: &str = include_str!("guest.sh");
const INIT: &str = include_str!("init.sh");
const DEBIAN_KEYS: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Guest {
    folder: PathBuf,
}

impl Guest {
    /// Builds `PARENT/guest`, unless it is up to date.
    pub fn ensure(parent: &Path) -> Result<Self> {
        ensure!(on_path("apt-get"), "the guest is built with apt, so it needs Debian or Ubuntu");
        if !on_path("mke2fs") {
            apt::install(&["e2fsprogs"])?;
        }
        let folder = parent.join("guest");
        let mut recipe = DefaultHasher::new();
        (SCRIPT, INIT, fs::read("/etc/os-release")?).hash(&mut recipe);
        let stamp = folder.join(format!("built-{:016x}", recipe.finish()));
        if stamp.exists() {
            return Ok(Self { folder });
        }

        if !Path::new(DEBIAN_KEYS).exists() {
            apt::install(&["debian-archive-keyring"])?;
        }
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder)?;
        fs::write(folder.join("guest.sh"), SCRIPT)?;
        fs::write(folder.join("init"), INIT)?;
        let mut shell = Command::new("sh");
        shell.current_dir(&folder).arg("guest.sh").args(Kernel::ALL.map(|it| it.to_string()));
        shell.run_to_stderr().context("building the guest")?;
        fs::write(stamp, "")?;
        Ok(Self { folder })
    }

    pub fn kernel(&self, kernel: Kernel) -> PathBuf {
        self.folder.join(format!("vmlinuz-{kernel}"))
    }

    pub fn root_image(&self) -> PathBuf {
        self.folder.join("root.img")
    }

    /// Returns the folder in which QEMU's packages are unpacked, with all that they depend on.
    pub fn qemu_tree(&self) -> PathBuf {
        self.folder.join("qemu")
    }
}
