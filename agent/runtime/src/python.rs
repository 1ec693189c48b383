//! Finds the host's own programs, and runs its Python.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Stdio;

use rustix::fs::{Access, access};
use tokio::process::Command;

use crate::Error;

pub fn find_on_path(name: &str) -> Option<PathBuf> {
    find_in(&env::var_os("PATH")?, name)
}

pub(crate) fn find_in(search_path: &OsStr, name: &str) -> Option<PathBuf> {
    env::split_paths(search_path)
        .filter_map(|dir| std::path::absolute(dir.join(name)).ok())
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// Runs a line of code in the host's Python, and returns what it prints.
pub async fn ask_python(code: &str) -> Result<String, Error> {
    let python = find_on_path("python3").ok_or(Error::FindPython)?;
    let output = Command::new(&python)
        .args(["-c", code])
        .current_dir("/")
        .stdin(Stdio::null())
        .output()
        .await;
    let failed =
        |cause: String| Error::Spawn { program: python.clone(), folder: "/".into(), cause };
    match output.map_err(|error| failed(error.to_string()))? {
        output if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).trim().into())
        }
        output => Err(failed(String::from_utf8_lossy(&output.stderr).trim().into())),
    }
}
