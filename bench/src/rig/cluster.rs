//! A controller and its agents, as daemons.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use levada_system::random_hex;
use serde_json::Value;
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
        let request = self.api.post("/v1/tokens", r#"{"role":"join"}"#);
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

    /// Starts one agent on loopback, with its runs in that database.
    pub fn with_database(levada: &Levada, url: &str) -> Result<Self> {
        let address = free_address()?;
        let flags = ["--listen", &address.to_string(), "--database", url];
        let controller = Daemon::controller(levada, &Machine::HOST, address.port(), &flags)?;
        let (scratch, address) = (scratch_on_disk()?, free_address()?);
        let mut command = levada.agent_command("agent", scratch.path())?;
        command.args(["--listen", &address.to_string(), "--runtime", "process"]);
        command.args(["--join", &controller.join_token()?]);
        let agent =
            Daemon::start(&mut command, Api { address, ..controller.api.clone() }, scratch)?;
        Ok(Self { agents: vec![agent], controller, levada: levada.clone() })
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
