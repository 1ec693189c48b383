use std::process::{Child, Command, Stdio};

use super::{User, eventually};

/// A network namespace, which ends with this process at the latest.
pub struct Machine(Child);

impl Machine {
    pub fn new() -> Self {
        let holder =
            Command::new("unshare").args(["--net", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
        let namespace =
            |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        eventually("a namespace", || {
            (namespace(&holder.id().to_string()) != namespace("thread-self")).then_some(())
        });
        Self(holder)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn shell(&self, user: &User, line: &str) -> Command {
        let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_levada")).parent().unwrap();
        let mut command = user.command("nsenter");
        command.args(["--net", "--target", &self.0.id().to_string(), "sh", "-ec", line]);
        command.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
        command
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}
