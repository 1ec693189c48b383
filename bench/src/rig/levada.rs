//! Starting the binary under test, apart from the user's own clusters and settings.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use levada_rig::Containerd;
use levada_system::random_hex;

use super::{Api, Child, Machine, Process, folder, scratch_on_disk};

#[derive(Clone)]
pub struct Levada {
    binary: PathBuf,
    /// The agent's options, as TOML.
    config: String,
    dev_flags: Vec<&'static str>,
    env: Vec<(&'static str, OsString)>,
}

impl Levada {
    pub fn new(binary: &Path) -> Result<Self> {
        let binary = binary.canonicalize().with_context(|| format!("{}", binary.display()))?;
        Ok(Self { binary, config: String::new(), dev_flags: Vec::new(), env: Vec::new() })
    }

    pub fn configured(&self, config: impl Into<String>) -> Self {
        Self { config: config.into(), ..self.clone() }
    }

    pub fn with_env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    pub fn on_two_nodes(&self) -> Self {
        Self { dev_flags: vec!["--nodes", "2"], ..self.clone() }
    }

    pub fn in_containers(&self, containerd: &Containerd) -> Self {
        Self { dev_flags: vec!["--runtime", "containerd"], ..self.clone() }
            .with_env("CONTAINERD_ADDRESS", containerd.address())
            .with_env("LEVADA_IMAGE", containerd.image())
    }

    pub fn command(&self, scratch: &Path) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("XDG_CONFIG_HOME", scratch.join("config")).envs(self.env.iter().cloned());
        command.env_remove("LEVADA_URL").env_remove("LEVADA_TOKEN");
        command
    }

    pub(super) fn deploy(&self, api: &Api, scratch: &Path, folder: &Path) -> Result<()> {
        let mut deploy = self.command(scratch);
        deploy.arg("deploy").arg(folder).env("LEVADA_TOKEN", &api.token);
        deploy.env("LEVADA_URL", format!("http://{}", api.address));
        let ended = api.machine.inside(|| Ok(deploy.output()?))?;
        ensure!(ended.status.success(), "deploy: {}", String::from_utf8_lossy(&ended.stderr));
        Ok(())
    }

    /// `dev` or `agent`, with its options and its data in `scratch`.
    pub(super) fn agent_command(&self, name: &str, scratch: &Path) -> Result<Command> {
        let (mut command, config) = (self.command(scratch), scratch.join("agent.toml"));
        std::fs::write(&config, &self.config)?;
        command.args([name, "--config"]).arg(config).arg("--data-dir").arg(scratch.join("data"));
        Ok(command)
    }

    /// Does the work on a fresh, ready agent that has those workflows, then stops the agent.
    pub fn with_dev<T>(
        &self,
        workflows: &[&str],
        work: impl FnOnce(&Dev) -> Result<T>,
    ) -> Result<T> {
        let scratch = scratch_on_disk()?;
        let api = Api { address: free_address()?, token: random_hex(24), machine: Machine::HOST };
        let mut command = self.agent_command("dev", scratch.path())?;
        command.args(workflows.iter().copied().map(folder).collect::<BTreeSet<_>>());
        command.args(&self.dev_flags).args(["--listen", &api.address.to_string()]);
        let mut child = Child::spawn(command.env("LEVADA_TOKEN", &api.token))?;
        api.await_ready(&mut child, "/readyz").context("`levada dev`")?;

        let outcome = work(&Dev {
            api,
            id: child.id(),
            levada: self.clone(),
            scratch: scratch.path().into(),
        });
        let stopped = child.interrupt().context("stopping `levada dev`");
        outcome
            .and_then(|value| stopped.map(|()| value))
            .map_err(|error| anyhow!("{error:#}\nstderr of `levada dev`:\n{}", child.last_words()))
    }
}

/// A running `levada dev`.
pub struct Dev {
    pub api: Api,
    id: u32,
    levada: Levada,
    scratch: PathBuf,
}

impl Dev {
    pub fn deploy(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.levada.deploy(&self.api, &self.scratch, folder.as_ref())
    }

    pub fn agent(&self) -> Result<Process> {
        Process::child_of(self.id, "local-agent").context("`levada dev` has no agent")
    }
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
