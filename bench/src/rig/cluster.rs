//! A controller and its agents, as daemons.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use levada_system::random_hex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Api, Child, Levada, Machine, Network, free_address, scratch_on_disk};

pub struct Daemon {
    pub api: Api,
    pub child: Child,
    scratch: TempDir,
}

impl Daemon {
    /// `flags` must have it listen at that port of its machine's loopback.
    pub fn controller(
        levada: &Levada,
        machine: &Machine,
        port: u16,
        flags: &[&str],
    ) -> Result<Self> {
        let scratch = scratch_on_disk()?;
        let mut command = levada.command(scratch.path());
        command.args(["controller", "--data-dir"]).arg(scratch.path().join("data")).args(flags);
        let token = random_hex(24);
        let api =
            Api { address: (Ipv4Addr::LOCALHOST, port).into(), token, machine: machine.clone() };
        Self::start(command.env("LEVADA_TOKEN", &api.token), api, scratch)
    }

    pub fn join_token(&self) -> Result<String> {
        self.token("join")
    }

    /// Kills it as a power cut would, and deletes its data.
    pub fn kill(self) -> Result<()> {
        let pid = Pid::from_raw(self.child.id().try_into()?).context("it has an id")?;
        Ok(kill_process(pid, Signal::KILL)?)
    }

    fn token(&self, role: &str) -> Result<String> {
        let request = self.api.post("/v1/tokens", &json!({"role": role}).to_string());
        let made: Value = serde_json::from_slice(&self.api.connect()?.exchange(&request)?)?;
        Ok(made["token"].as_str().context("no token came")?.into())
    }

    fn start(command: &mut Command, api: Api, scratch: TempDir) -> Result<Self> {
        let mut child = api.machine.inside(|| Child::spawn(command))?;
        api.await_ready(&mut child, "/readyz")?;
        Ok(Self { api, child, scratch })
    }
}

pub struct Cluster {
    pub agents: Vec<Daemon>,
    controller: Daemon,
    levada: Levada,
}

impl Cluster {
    /// Starts an agent on each of the network's nodes.
    /// Unless it `is_measured`, the controller has no metrics, so plans never change.
    pub fn start(levada: &Levada, network: &Network, port: u16, is_measured: bool) -> Result<Self> {
        let listen = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).to_string();
        let hub = Network::HUB.to_string();
        let mut flags = vec!["--listen", &listen, "--advertise", &hub];
        if !is_measured {
            flags.extend(["--prometheus", "http://127.0.0.1:9090"]);
        }
        let controller = Daemon::controller(levada, &network.hub, port, &flags)?;
        let join = controller.join_token()?;
        let agent = |(machine, address): &(Machine, Ipv4Addr)| {
            let (scratch, address) = (scratch_on_disk()?, address.to_string());
            let mut command = levada.agent_command("agent", scratch.path())?;
            command.args(["--listen", &listen, "--advertise", &address, "--name", &address]);
            command.args(["--runtime", "process", "--join", &join]);
            let api = Api { machine: machine.clone(), ..controller.api.clone() };
            Daemon::start(&mut command, api, scratch)
        };
        let agents = network.nodes.iter().map(agent).collect::<Result<_>>()?;
        Ok(Self { agents, controller, levada: levada.clone() })
    }

    /// Starts that many agents on loopback, with their runs in that database.
    pub fn with_database(levada: &Levada, url: &str, agents: usize) -> Result<Self> {
        let address = free_address()?;
        let flags = ["--listen", &address.to_string(), "--database", url];
        let controller = Daemon::controller(levada, &Machine::HOST, address.port(), &flags)?;
        let join = controller.join_token()?;
        let agent = |_| {
            let (scratch, address) = (scratch_on_disk()?, free_address()?);
            let mut command = levada.agent_command("agent", scratch.path())?;
            command.args([
                "--listen",
                &address.to_string(),
                "--runtime",
                "process",
                "--join",
                &join,
            ]);
            Daemon::start(&mut command, Api { address, ..controller.api.clone() }, scratch)
        };
        let agents = (0..agents).map(agent).collect::<Result<_>>()?;
        Ok(Self { agents, controller, levada: levada.clone() })
    }

    /// Starts a further controller, which later requests go to, and returns the former one.
    pub fn replace_controller(&mut self) -> Result<Daemon> {
        let (scratch, address) = (scratch_on_disk()?, free_address()?);
        let mut command = self.levada.command(scratch.path());
        command.args(["controller", "--data-dir"]).arg(scratch.path().join("data"));
        command.args([
            "--listen",
            &address.to_string(),
            "--join",
            &self.controller.token("controller")?,
        ]);
        let mut next =
            Daemon::start(&mut command, Api { address, ..self.controller.api.clone() }, scratch)?;
        while !self.api().get("/v1/nodes")?.contains(&address.to_string()) {
            ensure!(
                next.child.wait(Duration::from_millis(50))?.is_none(),
                "{}",
                next.child.last_words()
            );
        }
        Ok(std::mem::replace(&mut self.controller, next))
    }

    /// The agent that takes the runs.
    pub fn api(&self) -> &Api {
        &self.agents[0].api
    }

    pub fn deploy(&self, folder: impl AsRef<Path>) -> Result<()> {
        let Daemon { api, scratch, .. } = &self.controller;
        self.levada.deploy(api, scratch.path(), folder.as_ref())
    }

    pub fn delete(&self, workflow: &str) -> Result<()> {
        let api = &self.controller.api;
        let request =
            api.request("DELETE", &format!("/v1/workflows/{workflow}"), "text/plain", &[]);
        api.connect()?.exchange(&request).map(drop)
    }

    pub fn plan(&self, workflow: &str) -> Result<Value> {
        self.api().json(&format!("/v1/workflows/{workflow}/plan"))
    }

    /// Summed over the agents.
    pub fn metric_with(&self, start: &str, label: &str) -> Result<f64> {
        self.agents.iter().map(|agent| agent.api.metric_with(start, label)).sum()
    }
}
