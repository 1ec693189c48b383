//! Decides what this node must do to match the cluster that the controller describes, and reports
//! how far it has got. It has no I/O or clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use levada_proto::cluster::{self, Cluster, Stage};
use levada_proto::control::Report;
use levada_proto::{NodeId, PlanId};
use levada_shard::{Catalog, Deployed};

use crate::version::Closed;
use crate::versions::Load;

pub(super) struct Follower {
    node: NodeId,
    cluster: Arc<Cluster>,
    /// The error, if `cluster` could not be saved to disk.
    unsaved: Option<String>,
    boot: Boot,
    /// For each new plan, whether it is ready here. None while that is being found out.
    prepared: BTreeMap<PlanId, Option<Result<(), String>>>,
}

/// How far the agent's start has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Boot {
    /// Versions are loading, and are worth waiting for.
    Loading,
    /// The versions have loaded, or are no longer waited for.
    Loaded,
    Dialling,
    Done,
}

pub(super) enum Event {
    /// The controller has described the cluster anew.
    Described(Arc<Cluster>),
    /// The description was written to disk, or could not be.
    Saved(Result<(), String>),
    /// The start has waited long enough for versions to load.
    LoadWaitOver,
    /// Answers `Decision::awaits_peers`.
    PeersReached,
    /// Answers an entry of `Decision::prepare`.
    Prepared(PlanId, Result<(), String>),
}

/// What the reconciler must do now.
pub(super) struct Decision<V> {
    /// The catalog to put in force.
    pub catalog: Catalog<V>,
    pub closed: Option<Closed>,
    /// True if peers may connect. They may then speak of any plan, so plans are loaded first.
    pub connects: bool,
    /// True once, when the start should wait a little for connections to the peers that are up.
    pub awaits_peers: bool,
    /// The new plans whose instances must now be warmed.
    pub prepare: Vec<Deployed<V>>,
}

impl Follower {
    pub fn new(node: NodeId, cluster: Arc<Cluster>) -> Self {
        Self { node, cluster, unsaved: None, boot: Boot::Loading, prepared: BTreeMap::new() }
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }

    pub fn is_saved(&self) -> bool {
        self.unsaved.is_none()
    }

    pub fn has_booted(&self) -> bool {
        self.boot == Boot::Done
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Described(cluster) => self.cluster = cluster,
            Event::Saved(outcome) => self.unsaved = outcome.err(),
            Event::LoadWaitOver if self.boot == Boot::Loading => self.boot = Boot::Loaded,
            Event::LoadWaitOver => {}
            Event::PeersReached => self.boot = Boot::Done,
            Event::Prepared(plan, outcome) => {
                self.prepared.entry(plan).and_modify(|known| *known = Some(outcome));
            }
        }
    }

    /// Decides what to do now. `load` begins to load a version, or says how far its loading has
    /// got.
    pub fn decide<V>(&mut self, mut load: impl FnMut(&cluster::Version) -> Load<V>) -> Decision<V> {
        let cluster = self.cluster.clone();
        self.prepared.retain(|id, _| cluster.in_stage(Stage::Preparing).any(|new| new.id == *id));
        let (mut loaded, mut prepare, mut is_loading) = (Vec::new(), Vec::new(), false);
        for deployment in &cluster.deployments {
            let is_new = deployment.stage == Stage::Preparing;
            match load(&deployment.version) {
                Load::Done(version) => {
                    let deployed = Deployed { deployment: deployment.clone(), version };
                    if is_new && self.begin_preparing(&deployed) {
                        prepare.push(deployed.clone());
                    }
                    loaded.push(deployed);
                }
                Load::Failed { cause, .. } if is_new => {
                    self.prepared.insert(deployment.id, Some(Err(cause)));
                }
                Load::Failed { .. } => {}
                Load::UnderWay => is_loading |= !is_new,
            }
        }
        let awaits_peers = self.boot == Boot::Loaded || self.boot == Boot::Loading && !is_loading;
        if awaits_peers {
            self.boot = Boot::Dialling;
        }
        let closed = match cluster.member(self.node) {
            _ if !self.has_booted() || cluster.closed => Some(Closed::Starting),
            Some(member) if !member.draining => None,
            _ => Some(Closed::Draining),
        };
        let connects = self.boot != Boot::Loading;
        Decision { catalog: loaded.into_iter().collect(), closed, connects, awaits_peers, prepare }
    }

    /// Marks a new plan as being prepared. Returns true if its instances must now be warmed.
    fn begin_preparing<V>(&mut self, Deployed { deployment, .. }: &Deployed<V>) -> bool {
        if !self.has_booted() || self.prepared.contains_key(&deployment.id) {
            return false;
        }
        // A full disk stops new versions, but must not stop work from moving off this node.
        let refusal = self.unsaved.clone().filter(|_| deployment.revision == 1);
        self.prepared.entry(deployment.id).or_insert(refusal.map(Err)).is_none()
    }

    /// Makes the report. `draining` lists the plans that still have runs with their home here.
    pub fn report(&self, draining: &[PlanId]) -> Report {
        let retired = self.cluster.in_stage(Stage::Retired).map(|deployment| deployment.id);
        let prepared = self.prepared.iter().filter_map(|(id, known)| Some((*id, known.clone()?)));
        Report {
            revision: self.cluster.revision,
            unsaved: self.unsaved.clone(),
            booted: self.has_booted(),
            draining: self.cluster.member(self.node).is_some_and(|member| member.draining),
            prepared: prepared.collect(),
            drained: retired.filter(|id| !draining.contains(id)).collect(),
            ..Report::default()
        }
    }
}

#[cfg(test)]
mod tests;
