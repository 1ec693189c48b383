//! An agent as a child process. It reads its options from stdin, and stops when that closes, so it
//! ends however its parent does.

use std::io::{self, IsTerminal, PipeWriter, Write};
use std::process::Stdio;

use anyhow::{Result, anyhow};
use levada_agent::Options;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;

use crate::progress;

pub(super) struct Agent {
    name: String,
    child: Child,
    stdin: PipeWriter,
    relay: Option<JoinHandle<()>>,
}

impl Agent {
    pub fn start(name: String, options: &Options, leash: PipeWriter) -> Result<Self> {
        let (theirs, mut stdin) = io::pipe()?;
        let mut child = Command::new(std::env::current_exe()?)
            .arg("local-agent")
            .stdin(theirs)
            .stdout(leash)
            // On a terminal, what it prints must go above the line of progress.
            .stderr(if io::stderr().is_terminal() { Stdio::piped() } else { Stdio::inherit() })
            // Its own process group keeps Ctrl-C from it, so that the parent stops things in order.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        stdin.write_all((serde_json::to_string(options)? + "\n").as_bytes())?;
        let relay = child.stderr.take().map(|stderr| tokio::spawn(relay(stderr)));
        Ok(Self { name, child, stdin, relay })
    }

    pub async fn failure(&mut self) -> anyhow::Error {
        match self.child.wait().await {
            Ok(status) => anyhow!("the agent {} stopped ({status})", self.name),
            Err(error) => error.into(),
        }
    }

    pub async fn stop(mut self) {
        drop(self.stdin);
        _ = self.child.wait().await;
        if let Some(relay) = self.relay {
            _ = relay.await;
        }
    }
}

async fn relay(stderr: ChildStderr) {
    let (mut stderr, mut lines) = (BufReader::new(stderr), Vec::new());
    while let Ok(1..) = stderr.read_until(b'\n', &mut lines).await {
        if !stderr.buffer().contains(&b'\n') {
            progress::write(&std::mem::take(&mut lines));
        }
    }
}

/// Runs the agent, in the child process.
pub fn main() -> Result<()> {
    let mut options = String::new();
    io::stdin().read_line(&mut options)?;
    let (open, mut closed) = tokio::sync::oneshot::channel::<()>();
    std::thread::spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        drop(open);
    });
    Ok(levada_agent::run(serde_json::from_str(&options)?, async || _ = (&mut closed).await)?)
}
