//! The controller: knows the members, and gives each workflow a plan. It is in no run's path.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod authority;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;

use authority::Authority;
use levada_partition::{Node, Partitioner};
use levada_proto::control::{Cluster, Deployment, Member, Report, Stage};
use levada_proto::link::{self, Identity};
use levada_proto::{NodeId, PlanId, TokenHash};
use levada_workflow::Workflow;
use quinn::{Endpoint, Incoming, RecvStream, SendStream};
use tokio::sync::watch;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start the controller: {0}")]
    Start(#[from] io::Error),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("node {} cannot run it: {cause}", node.0)]
    Refused { node: NodeId, cause: String },
}

pub struct Controller {
    authority: Authority,
    address: SocketAddr,
    cluster: watch::Sender<Cluster>,
    /// The latest from each agent that is connected.
    reports: watch::Sender<BTreeMap<NodeId, Report>>,
}

impl Controller {
    pub fn start(listen: SocketAddr, admin: TokenHash) -> Result<Arc<Self>, Error> {
        let authority = Authority::generate()?;
        let identity = authority.issue(link::CONTROLLER_NAME)?;
        let endpoint = link::endpoint(UdpSocket::bind(listen)?, &identity)?;
        let controller = Arc::new(Self {
            authority,
            address: endpoint.local_addr()?,
            cluster: watch::Sender::new(Cluster { tokens: vec![admin], ..Cluster::default() }),
            reports: watch::Sender::default(),
        });
        tokio::spawn(controller.clone().accept_all(endpoint));
        Ok(controller)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn enrol(&self, node: NodeId) -> Result<Identity, Error> {
        Ok(self.authority.issue(&link::node_name(node))?)
    }

    /// Waits for that many, and gives them in the order of their ids.
    pub async fn members(&self, count: usize) -> Vec<Member> {
        _ = self.cluster.subscribe().wait_for(|cluster| cluster.members.len() >= count).await;
        self.cluster.borrow().members.clone()
    }

    /// Has the agents report ready.
    pub async fn open(&self) {
        self.publish(|cluster| cluster.serving = true).await;
    }

    /// Makes a version ready on every node, and then gives it all new runs.
    pub async fn deploy(
        &self,
        workflow: &Workflow,
        version: String,
        folder: PathBuf,
    ) -> Result<(), Error> {
        let mut id = PlanId(0);
        self.publish(|cluster| {
            id = PlanId(cluster.revision);
            let nodes = cluster.members.iter().map(|member| Node {
                id: member.id,
                capacity: Default::default(),
                busy: 0.0,
            });
            let nodes: Vec<Node> = nodes.collect();
            cluster.deployments.push(Deployment {
                id,
                stage: Stage::Preparing,
                workflow: workflow.name.clone(),
                version,
                source: workflow.source.clone(),
                folder,
                plan: Partitioner::new(workflow, &Default::default(), &nodes).by_hash(),
            });
        })
        .await;
        let refusal = self.reports.borrow().iter().find_map(|(&node, report)| {
            let (_, cause) = report.refused.iter().find(|(plan, _)| *plan == id)?;
            Some(Error::Refused { node, cause: cause.clone() })
        });
        if let Some(refusal) = refusal {
            self.publish(|cluster| cluster.deployments.retain(|other| other.id != id)).await;
            return Err(refusal);
        }
        self.publish(|cluster| {
            for deployment in cluster.deployments.iter_mut().filter(|d| d.workflow == workflow.name)
            {
                deployment.stage = if deployment.id == id { Stage::Active } else { Stage::Retired };
            }
        })
        .await;
        Ok(())
    }

    /// Returns once every connected agent has the change in force.
    async fn publish(&self, change: impl FnOnce(&mut Cluster)) {
        let revision = self.change(change);
        let applied =
            |reports: &BTreeMap<_, Report>| reports.values().all(|r| r.revision >= revision);
        _ = self.reports.subscribe().wait_for(applied).await;
    }

    fn change(&self, change: impl FnOnce(&mut Cluster)) -> u64 {
        self.cluster.send_modify(|cluster| {
            cluster.revision += 1;
            change(cluster);
        });
        self.cluster.borrow().revision
    }

    async fn accept_all(self: Arc<Self>, endpoint: Endpoint) {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(self.clone().lead(incoming));
        }
    }

    async fn lead(self: Arc<Self>, incoming: Incoming) -> io::Result<Infallible> {
        let connection = incoming.await?;
        let (send, mut receive) = connection.accept_bi().await?;
        let member: Member = link::read_frame(&mut receive).await?;
        let node = member.id;
        if !link::is_node(&connection, node) {
            return Err(io::Error::other("its certificate names another node"));
        }
        self.reports.send_modify(|reports| _ = reports.insert(node, Report::default()));
        self.change(|cluster| {
            cluster.members.retain(|other| other.id != node);
            cluster.members.push(member);
            cluster.members.sort_by_key(|member| member.id);
        });
        let broken = tokio::select! {
            broken = self.describe_all(send) => broken,
            broken = self.hear_all(node, receive) => broken,
        };
        self.reports.send_modify(|reports| _ = reports.remove(&node));
        broken
    }

    async fn describe_all(&self, mut stream: SendStream) -> io::Result<Infallible> {
        let mut changes = self.cluster.subscribe();
        loop {
            let cluster = changes.borrow_and_update().clone();
            link::write_frame(&mut stream, &cluster).await?;
            changes.changed().await.map_err(io::Error::other)?;
        }
    }

    async fn hear_all(&self, node: NodeId, mut stream: RecvStream) -> io::Result<Infallible> {
        loop {
            let report: Report = link::read_frame(&mut stream).await?;
            let mut drained = report.drained.clone();
            self.reports.send_modify(|reports| {
                reports.insert(node, report);
                drained.retain(|plan| reports.values().all(|other| other.drained.contains(plan)));
            });
            if self.cluster.borrow().deployments.iter().any(|known| drained.contains(&known.id)) {
                self.change(|cluster| cluster.deployments.retain(|old| !drained.contains(&old.id)));
            }
        }
    }
}
