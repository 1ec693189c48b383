//! Starting the binary under test, apart from the user's own clusters and settings.

use std::collections::BTreeSet;
use std::env;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;

use crate::child::Child;
use crate::http::{self, Connection};

pub struct Levada {
    binary: PathBuf,
    /// The agent's options, as TOML.
    config: &'static str,
    pub env: Vec<(&'static str, String)>,
}

impl Levada {
    pub fn new(binary: PathBuf) -> Self {
        Self { binary, config: "", env: Vec::new() }
    }

    pub fn configured(&self, config: &'static str) -> Self {
        Self { config, ..Self::new(self.binary.clone()) }
    }

    pub fn command(&self, scratch: &Path) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("XDG_CONFIG_HOME", scratch.join("config"));
        command.env_remove("LEVADA_URL").env_remove("LEVADA_TOKEN");
        command
    }

    /// Does the work on a fresh, ready agent that has those workflows, then stops the agent.
    pub fn with_dev<T>(
        &self,
        workflows: &[&str],
        work: impl FnOnce(&Dev) -> Result<T>,
    ) -> Result<T> {
        let scratch = scratch_on_disk()?;
        let (address, token) = (free_address()?, random_token()?);
        let mut command = self.command(scratch.path());
        command.arg("dev").args(workflows.iter().copied().map(folder).collect::<BTreeSet<_>>());
        let config = scratch.path().join("agent.toml");
        std::fs::write(&config, self.config)?;
        command.arg("--config").arg(config).envs(self.env.iter().cloned());
        command.args(["--listen", &address.to_string()]);
        command.arg("--data-dir").arg(scratch.path().join("data")).env("LEVADA_TOKEN", &token);

        let mut dev = Dev { child: Child::spawn(&mut command)?, address, token };
        let outcome = dev.await_ready().and_then(|()| work(&dev));
        let stopped = dev.child.interrupt().context("stopping `levada dev`");
        outcome.and_then(|value| stopped.map(|()| value)).map_err(|error| {
            anyhow!("{error:#}\nstderr of `levada dev`:\n{}", dev.child.last_words())
        })
    }
}

pub fn folder(workflow: &str) -> PathBuf {
    Path::new(crate::SOURCES).join("workflows").join(workflow)
}

/// A running `levada dev`.
pub struct Dev {
    child: Child,
    address: SocketAddr,
    token: String,
}

impl Dev {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn get(&self, path: &str) -> Result<String> {
        let request = http::get(self.address, path, &self.token);
        Ok(String::from_utf8(Connection::open(self.address)?.exchange(&request)?)?)
    }

    /// The sum of the series that start so, after their `levada_`.
    pub fn metric(&self, start: &str) -> Result<f64> {
        let text = self.get("/metrics")?;
        let samples = text.lines().filter_map(|line| {
            line.strip_prefix("levada_")?.strip_prefix(start)?.rsplit(' ').next()
        });
        Ok(samples.map(str::parse::<f64>).sum::<Result<_, _>>()?)
    }

    fn await_ready(&mut self) -> Result<()> {
        let began = Instant::now();
        while let Err(error) = self.ask_if_ready() {
            if let Some(status) = self.child.wait(Duration::from_millis(20))? {
                bail!("`levada dev` ended before it was ready ({status})");
            }
            ensure!(began.elapsed() < http::PATIENCE, "`levada dev` is not ready: {error:#}");
        }
        Ok(())
    }

    fn ask_if_ready(&self) -> Result<()> {
        let request = http::get(self.address, "/readyz", "");
        Connection::open(self.address)?.exchange(&request).map(drop)
    }
}

/// `/tmp` is often in memory, where durable runs would cost less than they do in use.
pub fn scratch_on_disk() -> Result<TempDir> {
    let parent = env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into());
    TempDir::with_prefix_in("levada-bench-", parent).context("could not make a data directory")
}

/// The agent takes the same port for HTTP and for QUIC.
pub fn free_address() -> Result<SocketAddr> {
    for _ in 0..20 {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        if UdpSocket::bind(address).is_ok() {
            return Ok(address);
        }
    }
    bail!("found no port that is free for both TCP and UDP")
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("could not make a token: {error}"))?;
    Ok(hex::encode(bytes))
}
