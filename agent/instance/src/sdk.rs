//! The Python SDK, which is part of the agent's binary.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The SDK's files as paths and contents, listed by `build.rs`.
const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/sdk_files.rs"));

/// Writes the SDK where any user can read it, as containers run as another user.
pub fn unpack(dir: &Path) -> io::Result<()> {
    for folder in [dir, &dir.join("levada")] {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    for (name, contents) in FILES {
        fs::write(dir.join(name), contents)?;
        fs::set_permissions(dir.join(name), Permissions::from_mode(0o644))?;
    }
    Ok(())
}
