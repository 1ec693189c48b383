//! The private cluster of `run` and `dev`: a controller in this process, and agents as children.

pub mod agent;
pub mod folder;
pub mod janitor;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use agent::Agent;
use anyhow::{Context, Result};
use janitor::Janitor;
use levada_controller::Controller;
use levada_proto::{NodeId, TokenHash};
use levada_runtime::Kind;

use crate::signals::Signals;

pub const ANY_PORT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

/// How long agents have to end their instances before they are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct ClusterArguments {
    /// How many agents to start
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    nodes: u16,
    /// What functions run in
    #[arg(long, value_enum, default_value_t = Runtime::Process)]
    runtime: Runtime,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Runtime {
    /// Plain processes, for code that you trust
    Process,
    /// Containers
    Containerd,
}

pub struct LocalCluster {
    pub controller: Arc<Controller>,
    agents: Vec<Agent>,
    janitor: Janitor,
}

impl LocalCluster {
    /// The first agent listens on `listen`. All files go in a new folder in `data_dir`.
    pub fn start(
        arguments: &ClusterArguments,
        listen: SocketAddr,
        data_dir: Option<&Path>,
        token: &str,
    ) -> Result<Self> {
        let kind = match arguments.runtime {
            Runtime::Process => Kind::Process,
            Runtime::Containerd => Kind::Containerd,
        };
        let owner = format!("levada-{}", &new_token()?[..12]);
        let work_dir =
            std::path::absolute(data_dir.map_or_else(std::env::temp_dir, Into::into))?.join(&owner);
        let runtime = levada_runtime::Options::from_env(kind, owner);
        let janitor = Janitor::start(&work_dir, &runtime)?;
        let controller = Controller::start(ANY_PORT, TokenHash::of(token.as_bytes()))?;
        let agents = (0..arguments.nodes).map(NodeId).map(|node| {
            let options = levada_agent::Options {
                node,
                identity: controller.enrol(node)?,
                controller: controller.address(),
                listen: if node.0 == 0 { listen } else { SocketAddr::new(listen.ip(), 0) },
                work_dir: work_dir.join(node.0.to_string()),
                runtime: runtime.clone(),
            };
            Agent::start(&options, janitor.leash()?).context("cannot start an agent")
        });
        Ok(Self { agents: agents.collect::<Result<_>>()?, controller, janitor })
    }

    pub fn nodes(&self) -> usize {
        self.agents.len()
    }

    /// Returns if an agent ends by itself.
    pub async fn failure(&mut self) -> anyhow::Error {
        let ends = self.agents.iter_mut().map(|agent| Box::pin(agent.failure()));
        futures_util::future::select_all(ends).await.0
    }

    /// Returns when nothing of the cluster is left. A signal makes it less patient.
    pub async fn stop(self, signals: &mut Signals) {
        let stopped = futures_util::future::join_all(self.agents.into_iter().map(Agent::stop));
        tokio::select! {
            _ = tokio::time::timeout(STOP_TIMEOUT, stopped) => {}
            _ = signals.next() => {}
        }
        tokio::select! {
            () = self.janitor.finish() => {}
            _ = signals.next() => {}
        }
    }
}

pub fn new_token() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes)
        .map_err(|error| anyhow::anyhow!("cannot get random bytes: {error}"))?;
    Ok(hex::encode(bytes))
}

/// Reads `--listen`.
pub fn loopback(text: &str) -> Result<SocketAddr, String> {
    let mut addresses = std::net::ToSocketAddrs::to_socket_addrs(text)
        .map_err(|error| format!("{error}; write it like 127.0.0.1:7400"))?;
    let address = addresses.find(|address| address.ip().is_loopback());
    address.ok_or_else(|| "it serves plain HTTP, so the address must be a loopback one".to_owned())
}
