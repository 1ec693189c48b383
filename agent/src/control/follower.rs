//! Makes the cluster that the controller describes true on this node, and reports how far that is.
//! Slow work goes on in tasks, so that one deploy holds up no other change.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_proto::cluster::{Cluster, Stage};
use levada_proto::control::Report;
use levada_proto::{NodeId, PlanId};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::versions::Load;
use super::{Saved, Versions};
use crate::catalog::{Catalog, Deployed};
use crate::home::Home;
use crate::peers::Peers;
use crate::scheduler;

/// How long a start waits to hear the controller, before it goes by what is on disk.
const CONTROLLER_WAIT: Duration = Duration::from_millis(1500);
/// How long a start or a new plan waits for connections to the other nodes.
const PEER_WAIT: Duration = Duration::from_secs(4);
/// How long a start waits for versions to load. One whose pack needs an absent controller never does.
const LOAD_WAIT: Duration = Duration::from_secs(10);
const TIDY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Follower {
    pub node: NodeId,
    pub saved: Option<Saved>,
    pub versions: Versions,
    pub home: Arc<Home>,
    pub peers: Peers,
    pub scheduler: scheduler::Handle,
    /// What the controller last said.
    pub heard: watch::Receiver<Option<Arc<Cluster>>>,
    /// What is in force.
    pub in_force: watch::Sender<Arc<Cluster>>,
    /// Plans that take no new runs, but still have some with their home here.
    pub draining: watch::Receiver<Vec<PlanId>>,
    pub report: watch::Sender<Report>,
}

#[derive(Default)]
struct Progress {
    cluster: Arc<Cluster>,
    /// Why `cluster` is not on disk.
    unsaved: Option<String>,
    boot: Boot,
    /// None while it is under way.
    prepared: BTreeMap<PlanId, Option<Result<(), String>>>,
    tasks: JoinSet<Done>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Boot {
    #[default]
    Loading,
    Dialling,
    Done,
}

enum Done {
    Dialled,
    Prepared(PlanId, Result<(), String>),
}

impl Follower {
    pub async fn follow(mut self, from_disk: Option<Cluster>) -> Infallible {
        let patience = if from_disk.is_some() { CONTROLLER_WAIT } else { Duration::MAX };
        _ = timeout(patience, self.heard.wait_for(Option::is_some)).await.is_ok();
        let mut progress =
            Progress { cluster: Arc::new(from_disk.unwrap_or_default()), ..Progress::default() };
        self.take_news(&mut progress).await;
        let mut tidying = tokio::time::interval(TIDY_INTERVAL);
        let began = Instant::now();
        loop {
            self.reconcile(&mut progress, began.elapsed() < LOAD_WAIT).await;
            tokio::select! {
                Ok(()) = self.heard.changed() => self.take_news(&mut progress).await,
                Ok(()) = self.draining.changed() => {}
                () = self.versions.progress() => {}
                Some(Ok(done)) = progress.tasks.join_next() => match done {
                    Done::Dialled => progress.boot = Boot::Done,
                    Done::Prepared(id, outcome) => _ = progress.prepared.entry(id).and_modify(|slot| *slot = Some(outcome)),
                },
                _ = tidying.tick() => {
                    self.versions.tidy(&progress.cluster, self.home.needed_versions()).await;
                    if progress.unsaved.is_some() {
                        self.save(&mut progress).await;
                    }
                }
            }
        }
    }

    async fn take_news(&mut self, progress: &mut Progress) {
        let Some(cluster) = self.heard.borrow_and_update().clone() else { return };
        progress.cluster = cluster;
        self.save(progress).await;
    }

    async fn save(&self, progress: &mut Progress) {
        let Some(saved) = &self.saved else { return };
        let unsaved =
            saved.save_cluster(progress.cluster.clone()).await.err().map(|error| error.to_string());
        if let Some(error) = unsaved.as_ref().filter(|_| progress.unsaved.is_none()) {
            tracing::error!("{error}");
        }
        progress.unsaved = unsaved;
    }

    async fn reconcile(&mut self, progress: &mut Progress, waits_for_loads: bool) {
        let cluster = progress.cluster.clone();
        let mut catalog = Catalog::default();
        let (mut is_loading, mut preparing) = (false, Vec::new());
        for deployment in &cluster.deployments {
            match (
                self.versions.get(&deployment.version.id, Some(&deployment.version)),
                deployment.stage,
            ) {
                (Load::Done(version), stage) => {
                    let deployed = Deployed { deployment: deployment.clone(), version };
                    preparing.extend((stage == Stage::Preparing).then(|| deployed.clone()));
                    catalog.active.extend(
                        (stage == Stage::Active)
                            .then(|| (deployment.workflow.clone(), deployed.clone())),
                    );
                    catalog.plans.insert(deployment.id, deployed);
                }
                (Load::Failed { cause, .. }, Stage::Preparing) => {
                    _ = progress.prepared.insert(deployment.id, Some(Err(cause)))
                }
                (Load::UnderWay, Stage::Active | Stage::Retired) => is_loading = waits_for_loads,
                _ => {}
            }
        }
        catalog.closed = match cluster.member(self.node) {
            _ if progress.boot != Boot::Done || cluster.closed => Catalog::STARTING,
            Some(member) if !member.draining => None,
            _ => Some("this node is draining; use another"),
        };
        self.scheduler.adopt(catalog).await;
        self.in_force.send_replace(cluster.clone());
        // Runs that are recovered should find their peers.
        if progress.boot == Boot::Done {
            self.versions.answer();
        }

        // Peers may speak of any plan once they are connected, so that waits until plans are loaded.
        if progress.boot != Boot::Loading || !is_loading {
            self.peers.set_members(&cluster.members);
        }
        let up: Vec<NodeId> =
            cluster.members.iter().filter(|member| member.up).map(|member| member.id).collect();
        let reach = || timeout(PEER_WAIT, self.peers.clone().reach(up.clone()));
        if progress.boot == Boot::Loading && !is_loading {
            progress.boot = Boot::Dialling;
            let reached = reach();
            progress.tasks.spawn(async { (reached.await, Done::Dialled).1 });
        }
        progress.prepared.retain(|id, _| {
            cluster.in_stage(Stage::Preparing).any(|deployment| deployment.id == *id)
        });
        for deployed in preparing.into_iter().filter(|_| progress.boot == Boot::Done) {
            let id = deployed.deployment.id;
            progress.prepared.entry(id).or_insert_with(|| {
                let (reached, scheduler) = (reach(), self.scheduler.clone());
                // A full disk stops new versions, but must not stop work from moving off this node.
                let unsaved =
                    progress.unsaved.clone().filter(|_| deployed.deployment.revision == 1);
                progress.tasks.spawn(async move {
                    let (_, warmed) = tokio::join!(reached, scheduler.warm(deployed));
                    Done::Prepared(id, unsaved.map_or(warmed, Err))
                });
                None
            });
        }
        self.send_report(progress);
    }

    fn send_report(&mut self, Progress { cluster, boot, prepared, unsaved, .. }: &Progress) {
        let draining = self.draining.borrow_and_update();
        let retired = cluster.in_stage(Stage::Retired).map(|deployment| deployment.id);
        let report = Report {
            leaving: self.report.borrow().leaving,
            revision: cluster.revision,
            unsaved: unsaved.clone(),
            booted: *boot == Boot::Done,
            draining: cluster.member(self.node).is_some_and(|member| member.draining),
            prepared: prepared
                .iter()
                .filter_map(|(id, outcome)| Some((*id, outcome.clone()?)))
                .collect(),
            drained: retired.filter(|id| !draining.contains(id)).collect(),
            ..Report::default()
        };
        self.report.send_if_modified(|known| std::mem::replace(known, report) != *known);
    }
}
