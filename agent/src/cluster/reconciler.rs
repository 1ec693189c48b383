//! Does what the follower decides. Slow work goes on in tasks, so that one deploy holds up no other
//! change.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use levada_dispatch::Version as _;
use levada_proto::ShardId;
use levada_proto::cluster::{Cluster, Stage};
use levada_proto::control::Report;
use levada_proto::{NodeId, Offer, PlanId};
use levada_shard::Balancing;
use levada_workflow::Workflow;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::follower::{Decision, Event, Follower};
use super::join::Saved;
use crate::home::Home;
use crate::peers::Peers;
use crate::shards::{Input, Shards};
use crate::version::Serving;
use crate::versions::Versions;

/// How long a start waits to hear the controller, before it goes by what is on disk.
const CONTROLLER_WAIT: Duration = Duration::from_millis(1500);
/// How long a start or a new plan waits for connections to the other nodes.
const PEER_WAIT: Duration = Duration::from_secs(4);
/// How long a start waits for versions to load. A version whose pack needs an absent controller
/// never loads.
const LOAD_WAIT: Duration = Duration::from_secs(10);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Reconciler {
    pub saved: Option<Saved>,
    pub offer: Arc<Offer>,
    pub versions: Versions,
    pub home: Arc<Home>,
    pub peers: Peers,
    pub shards: Shards,
    /// What the controller last said.
    pub described: watch::Receiver<Option<Arc<Cluster>>>,
    /// The plans that take no new runs, but still have some with their home here.
    pub draining: watch::Receiver<BTreeMap<ShardId, Vec<PlanId>>>,
    /// The description that is in force.
    pub in_force: watch::Sender<Arc<Cluster>>,
    pub serving: watch::Sender<Serving>,
    pub report: watch::Sender<Report>,
}

impl Reconciler {
    /// Follows the controller for ever. `has_saved_cluster` is true if `in_force` was read from
    /// disk.
    pub async fn run(mut self, node: NodeId, has_saved_cluster: bool) -> Infallible {
        let patience = if has_saved_cluster { CONTROLLER_WAIT } else { Duration::MAX };
        _ = timeout(patience, self.described.wait_for(Option::is_some)).await.is_ok();
        let mut follower = Follower::new(node, self.in_force.borrow().clone());
        self.take_description(&mut follower).await;
        let (mut tasks, mut cleanup) = (JoinSet::new(), tokio::time::interval(CLEANUP_INTERVAL));
        tasks.spawn(async { (sleep(LOAD_WAIT).await, Event::LoadWaitOver).1 });
        loop {
            self.reconcile(&mut follower, &mut tasks).await;
            tokio::select! {
                Ok(()) = self.described.changed() => self.take_description(&mut follower).await,
                Ok(()) = self.draining.changed() => {}
                () = self.versions.progress() => {}
                Some(Ok(event)) = tasks.join_next() => follower.handle(event),
                _ = cleanup.tick() => {
                    let pinned = self.home.needed_versions();
                    self.home.count_code(self.versions.remove_unused(follower.cluster(), pinned).await);
                    if !follower.is_saved() {
                        self.save(&mut follower).await;
                    }
                }
            }
        }
    }

    async fn take_description(&mut self, follower: &mut Follower) {
        let Some(cluster) = self.described.borrow_and_update().clone() else { return };
        follower.handle(Event::Described(cluster));
        self.save(follower).await;
    }

    async fn save(&self, follower: &mut Follower) {
        let Some(saved) = &self.saved else { return };
        let outcome = saved.save_cluster(follower.cluster().clone()).await;
        if let Some(error) = outcome.as_ref().err().filter(|_| follower.is_saved()) {
            tracing::error!("{error}");
        }
        follower.handle(Event::Saved(outcome.map_err(|error| error.to_string())));
    }

    async fn reconcile(&mut self, follower: &mut Follower, tasks: &mut JoinSet<Event>) {
        let Decision { catalog, closed, connects, awaits_peers, prepare } =
            follower.decide(|version| self.versions.get(&version.id, Some(version)));
        let (cluster, catalog) = (follower.cluster(), Arc::new(catalog));
        // An instance that the catalog starts on another thread must find its secrets.
        self.in_force.send_replace(cluster.clone());
        // A shard takes its inputs in order, so it has the plans before any run that needs them.
        self.shards.send(Input::Adopt(catalog.clone()));
        for retired in cluster.in_stage(Stage::Retired).filter(|_| cluster.database.is_some()) {
            let is_leaving = |node| cluster.member(node).is_none_or(|member| member.draining);
            if retired.plan.nodes().any(is_leaving) {
                self.shards.tell_engine(levada_engine::Event::Vacate(retired.id));
            }
        }
        self.shards.send(Input::Balancing(match closed {
            None => Balancing::Both,
            Some(_) => Balancing::Outward,
        }));
        self.serving.send_modify(|serving| serving.update(catalog, closed));
        // Runs that are recovered should find their peers.
        if follower.has_booted() {
            self.versions.answer_requests();
        }
        if connects {
            self.peers.set_members(&cluster.members);
        }
        let reach_peers = || {
            let up = cluster.members.iter().filter(|member| member.up).map(|member| member.id);
            timeout(PEER_WAIT, self.peers.clone().reach(up.collect()))
        };
        if awaits_peers {
            let reached = reach_peers();
            tasks.spawn(async { (reached.await, Event::PeersReached).1 });
        }
        for deployed in prepare {
            let (plan, reached, shards) =
                (deployed.deployment.id, reach_peers(), self.shards.clone());
            tasks.spawn(async move {
                Event::Prepared(plan, tokio::join!(reached, shards.warm(deployed)).1)
            });
        }
        // A retired plan counts as drained only by what the shards say after they have the catalog.
        self.shards.query(|_, _| ()).await;
        let draining =
            Vec::from_iter(self.draining.borrow_and_update().values().flatten().copied());
        let report =
            Report { wanted: self.wanted_versions(&draining), ..follower.report(&draining) };
        self.report.send_if_modified(|known| {
            let report = Report { leaving: known.leaving, ..report };
            std::mem::replace(known, report) != *known
        });
    }

    /// Lists the versions that are not deployed, have runs here, and need another node.
    fn wanted_versions(&self, draining: &[PlanId]) -> Vec<(String, String)> {
        let wanted = self.versions.loaded().filter(|version| {
            let Workflow { name, functions, .. } = &*version.workflow;
            draining.contains(&version.plan_at_home())
                && functions.iter().any(|function| !self.offer.meets(name, &function.needs))
        });
        wanted.map(|version| (version.workflow.name.clone(), version.loaded.id.clone())).collect()
    }
}
