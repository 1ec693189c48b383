//! Follows the controller: makes what it describes ready on this node, and reports back.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use levada_proto::control::{Cluster, Deployment, Member, Report, Stage};
use levada_proto::{PlanId, link};
use levada_workflow::{FILE_NAME, Workflow};
use quinn::{Endpoint, RecvStream, SendStream};
use tokio::sync::watch;

use crate::catalog::{Catalog, CatalogView, Deployed, Version};
use crate::instances::Site;
use crate::metrics::{Meters, Metrics};
use crate::peers::Peers;
use crate::scheduler;
use crate::store::Store;

/// How long a new plan waits for connections to the other nodes.
const REACH_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Follower {
    pub site: Arc<Site>,
    pub versions_dir: PathBuf,
    pub store: Arc<Store>,
    pub metrics: Arc<Metrics>,
    pub peers: Peers,
    pub scheduler: scheduler::Handle,
    pub catalog: CatalogView,
    pub drained: watch::Receiver<Vec<PlanId>>,
    pub last_version: u32,
}

impl Follower {
    pub async fn follow(
        mut self,
        endpoint: Endpoint,
        controller: SocketAddr,
        member: Member,
    ) -> io::Result<Infallible> {
        let connection = link::connect(&endpoint, controller, link::CONTROLLER_NAME).await?;
        let (mut send, receive) = connection.open_bi().await?;
        link::write_frame(&mut send, &member).await?;
        let (applied, report) = watch::channel(Report::default());
        let (drained, sent) = (self.drained.clone(), self.metrics.controller_messages.clone());
        tokio::select! {
            broken = self.apply_all(receive, applied) => broken,
            broken = report_all(send, report, drained, sent) => broken,
        }
    }

    async fn apply_all(
        &mut self,
        mut stream: RecvStream,
        applied: watch::Sender<Report>,
    ) -> io::Result<Infallible> {
        loop {
            let cluster = link::read_frame(&mut stream).await?;
            applied.send_replace(self.apply(cluster).await);
        }
    }

    async fn apply(&mut self, cluster: Cluster) -> Report {
        self.peers.set_members(&cluster.members);
        let before = self.catalog.borrow().clone();
        let mut plans = BTreeMap::new();
        let mut refused = Vec::new();
        for deployment in cluster.deployments {
            let (id, stage) = (deployment.id, deployment.stage);
            let deployed = match before.plans.get(&id) {
                Some(known) => Ok(Deployed { stage, ..known.clone() }),
                None => self.prepare(deployment, &before, &cluster.members).await,
            };
            match deployed {
                Ok(deployed) => _ = plans.insert(id, deployed),
                Err(cause) => refused.push((id, cause)),
            }
        }
        let in_use: Vec<u32> = plans.values().map(|plan| plan.version.number).collect();
        let active = plans.values().filter(|plan| plan.stage == Stage::Active);
        let active =
            active.map(|plan| (plan.version.workflow.name.clone(), plan.clone())).collect();
        let (ready, members, tokens) = (cluster.serving, cluster.members, cluster.tokens);
        self.scheduler.adopt(Catalog { ready, members, tokens, plans, active }).await;
        for plan in before.plans.values().filter(|plan| !in_use.contains(&plan.version.number)) {
            _ = tokio::fs::remove_dir_all(self.copy_of(plan.version.number)).await;
        }
        Report { revision: cluster.revision, refused, drained: Vec::new() }
    }

    async fn prepare(
        &mut self,
        Deployment { id, stage, workflow, version, source, folder, plan }: Deployment,
        catalog: &Catalog,
        members: &[Member],
    ) -> Result<Deployed, String> {
        let reached = self.peers.reach(members.iter().map(|member| member.id));
        tokio::time::timeout(REACH_TIMEOUT, reached)
            .await
            .map_err(|_| "it cannot reach its peers")?;
        let known = catalog.plans.values().map(|plan| &plan.version);
        let known =
            known.into_iter().find(|known| known.id == version && known.workflow.name == workflow);
        let version = match known {
            Some(known) => known.clone(),
            None => Arc::new(self.load(version, source, &folder).await?),
        };
        Ok(Deployed { id, stage, version, plan: Arc::new(plan) })
    }

    async fn load(&mut self, id: String, source: String, folder: &Path) -> Result<Version, String> {
        let compile = move || Workflow::parse(&source, FILE_NAME.as_ref());
        let workflow =
            tokio::task::spawn_blocking(compile).await.map_err(|error| error.to_string())?;
        let workflow = Arc::new(workflow.map_err(|error| error.to_string())?);
        self.last_version += 1;
        let number = self.last_version;
        let staged = self.site.runtime.stage(folder, &self.copy_of(number)).await;
        Ok(Version {
            number,
            id,
            folder: staged.map_err(|error| error.to_string())?,
            buffers: self.store.new_pool(),
            meters: Meters::new(&self.metrics, &workflow),
            workflow,
        })
    }

    fn copy_of(&self, version: u32) -> PathBuf {
        self.versions_dir.join(version.to_string())
    }
}

async fn report_all(
    mut stream: SendStream,
    mut applied: watch::Receiver<Report>,
    mut drained: watch::Receiver<Vec<PlanId>>,
    sent: prometheus::IntCounter,
) -> io::Result<Infallible> {
    loop {
        let changed = tokio::select! {
            changed = applied.changed() => changed,
            changed = drained.changed() => changed,
        };
        changed.map_err(io::Error::other)?;
        let drained = drained.borrow_and_update().clone();
        let report = Report { drained, ..applied.borrow_and_update().clone() };
        sent.inc();
        link::write_frame(&mut stream, &report).await?;
    }
}
