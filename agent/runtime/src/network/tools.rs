//! The host's programs that set up networks.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::python::find_in;

/// Says where the programs that a container's network needs are, or which one is missing.
pub fn check_network_tools() -> io::Result<String> {
    Ok(format!("with {} and {}", find("ip")?.display(), find("nft")?.display()))
}

fn find(program: &str) -> io::Result<PathBuf> {
    // Often only root's own PATH has these folders.
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    let missing = || io::Error::new(io::ErrorKind::NotFound, format!("there is no `{program}`"));
    find_in(&path, program).ok_or_else(missing)
}

/// Runs a command line in this thread's network namespace, and returns what it printed. Blocks.
pub(super) fn run(line: &str, input: &str) -> io::Result<String> {
    let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = Command::new(find(program)?);
    command.args(arguments.split_whitespace());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    // If it has stopped reading, its status says why.
    _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("`{line}` failed: {}", said.trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
