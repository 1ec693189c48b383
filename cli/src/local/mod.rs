//! The private cluster of `run` and `dev`: a controller in this process, and agents as children.

pub mod agent;
pub mod janitor;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent::Agent;
use anyhow::{Context, Result};
use janitor::Janitor;
use levada_agent::Mode;
use levada_controller::{ADMIN_TOKEN_FILE, Controller, Tuning};
use levada_runtime::Kind;
use levada_system::stored;

use crate::commands::settings_in;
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
    /// A TOML file as for `levada agent`, from which the agents take their slots, threads, memory, store, history and traces
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    /// Plain processes, for code that you trust
    Process,
    /// Containers
    Containerd,
}

impl Runtime {
    pub fn options(self, owner: String) -> levada_runtime::Options {
        let kind = match self {
            Self::Process => Kind::Process,
            Self::Containerd => Kind::Containerd,
        };
        levada_runtime::Options::from_env(kind, owner)
    }
}

/// What a local cluster puts on disk.
#[derive(Clone, Copy)]
pub enum Persistence<'a> {
    Nothing,
    /// Its runs, until it stops.
    Runs,
    /// Everything, in this folder, from one start to the next.
    In(&'a Path),
}

pub struct LocalCluster {
    pub controller: Controller,
    agents: Vec<Agent>,
    janitor: Janitor,
}

impl LocalCluster {
    /// Starts the controller and the agents. The first agent listens on `listen`.
    pub async fn start(
        arguments: &ClusterArguments,
        listen: SocketAddr,
        keeps: Persistence<'_>,
        token: &str,
    ) -> Result<Self> {
        let data_dir = if let Persistence::In(dir) = keeps { Some(dir) } else { None };
        let (mut allowance, runs) = settings_in(arguments.config.as_deref())?;
        allowance.package_cache = package_cache().filter(|_| data_dir.is_none());
        let owner = format!("levada-{}", levada_system::random_hex(6));
        let work_dir =
            std::path::absolute(data_dir.map_or_else(std::env::temp_dir, Into::into))?.join(&owner);
        let runtime = arguments.runtime.options(owner);
        let janitor = Janitor::start(&work_dir, &runtime)?;
        let controller = Controller::start(levada_controller::Options {
            is_local: true,
            data_dir: data_dir.unwrap_or(&work_dir).to_owned(),
            durable: data_dir.is_some(),
            listen: SocketAddr::new(listen.ip(), 0),
            advertise: None,
            admin_token: Some(token.to_owned()),
            prometheus: None,
            certificate: None,
            tuning: Tuning::default(),
        })
        .await?;
        let agents =
            controller.enrol(arguments.nodes, token).await?.into_iter().map(|membership| {
                let (node, name) = (membership.node.0, membership.name.clone());
                let mut allowance = allowance.clone();
                // The agents share a machine, and a device must have one owner.
                allowance.equipment.devices.retain(|_, _| node == 0);
                let options = levada_agent::Options {
                    mode: Mode::Local(membership),
                    data_dir: work_dir.join(node.to_string()),
                    kept_dir: match keeps {
                        Persistence::Nothing => None,
                        Persistence::Runs => Some(work_dir.join(node.to_string())),
                        Persistence::In(_) => Some(work_dir.with_file_name(&name)),
                    },
                    listen: if node == 0 { listen } else { SocketAddr::new(listen.ip(), 0) },
                    advertise: None,
                    allowance,
                    runs: runs.clone(),
                    certificate: None,
                    runtime: runtime.clone(),
                };
                Agent::start(name, &options, janitor.leash()?).context("cannot start an agent")
            });
        Ok(Self { agents: agents.collect::<Result<_>>()?, controller, janitor })
    }

    /// Waits until an agent ends by itself, and returns that as an error.
    pub async fn failure(&mut self) -> anyhow::Error {
        let ends = self.agents.iter_mut().map(|agent| Box::pin(agent.failure()));
        futures_util::future::select_all(ends).await.0
    }

    /// Stops the cluster, and returns when nothing of it is left. A signal cuts each wait short.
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

fn package_cache() -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("levada/packages"))
}

/// Returns the token of a `dev` that has a data folder. The first start makes it.
pub fn kept_token(data_dir: &Path) -> Result<String> {
    let path = data_dir.join(ADMIN_TOKEN_FILE);
    let _lock = stored::lock(data_dir)?;
    if !path.exists() {
        stored::replace(&path, format!("{}\n", levada_system::random_hex(24)).as_bytes())?;
    }
    Ok(std::fs::read_to_string(&path).map_err(stored::at("read", &path))?.trim().to_owned())
}

/// Parses `--listen`, which must be a loopback address.
pub fn loopback(text: &str) -> Result<SocketAddr, String> {
    let mut addresses = std::net::ToSocketAddrs::to_socket_addrs(text)
        .map_err(|error| format!("{error}; write it like 127.0.0.1:7400"))?;
    let address = addresses.find(|address| address.ip().is_loopback());
    address.ok_or_else(|| "it serves plain HTTP, so the address must be a loopback one".to_owned())
}
