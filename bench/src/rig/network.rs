//! Network namespaces on a bridge, which reach nothing else.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// A namespace, which ends when nothing uses it; or the host's own.
#[derive(Clone)]
pub struct Machine(Option<Arc<File>>);

impl Machine {
    pub const HOST: Self = Self(None);

    fn new() -> Result<Self> {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-ec", "ip link set lo up; echo up; read -r _"]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let said = BufReader::new(holder.stdout.take().context("no stdout")?).lines().next();
        let namespace = File::open(format!("/proc/{}/ns/net", holder.id()));
        holder.wait()?;
        ensure!(said.is_some(), "cannot make a network namespace");
        Ok(Self(Some(namespace?.into())))
    }

    /// The sockets and processes that the work makes stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(namespace) = &self.0 else { return work() };
        let enter =
            || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
        std::thread::scope(|scope| {
            scope.spawn(|| enter().map_err(Into::into).and_then(|()| work())).join()
        })
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn shell(&self, line: &str) -> Result<()> {
        let ended = self.inside(|| Ok(Command::new("sh").args(["-ec", line]).output()?))?;
        ensure!(ended.status.success(), "`{line}`: {}", String::from_utf8_lossy(&ended.stderr));
        Ok(())
    }
}

/// Three nodes, and a hub for the controller and S3.
pub struct Network {
    pub hub: Machine,
    pub nodes: Vec<(Machine, Ipv4Addr)>,
}

impl Network {
    pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 100);

    pub fn new() -> Result<Self> {
        let (hub, mut nodes) = (Machine::new()?, Vec::new());
        hub.shell(&format!(
            "ip link add hub up type bridge; ip addr add {}/24 dev hub",
            Self::HUB
        ))?;
        for number in 1..=3 {
            let (node, address) = (Machine::new()?, Ipv4Addr::new(10, 0, 0, number));
            let descriptor = node.0.as_ref().context("it is the host")?.as_raw_fd();
            let namespace = format!("/proc/{}/fd/{descriptor}", std::process::id());
            hub.shell(&format!(
                "ip link add v{number} up master hub type veth peer name eth0 netns {namespace}"
            ))?;
            node.shell(&format!("ip link set eth0 up; ip addr add {address}/24 dev eth0"))?;
            nodes.push((node, address));
        }
        Ok(Self { hub, nodes })
    }

    /// Holds each node's link to that many MB a second, each way.
    pub fn hold_links(&self, megabytes: u32) -> Result<()> {
        let hold = |device: &str| {
            format!(
                "tc qdisc replace dev {device} root tbf rate {megabytes}mbps burst 256kb latency 50ms"
            )
        };
        for ((node, _), number) in self.nodes.iter().zip(1..) {
            node.shell(&hold("eth0"))?;
            self.hub.shell(&hold(&format!("v{number}")))?;
        }
        Ok(())
    }
}
