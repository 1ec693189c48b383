//! The workflows that are in force on a node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use levada_dispatch::Version;
use levada_proto::cluster::{Deployment, Stage};
use levada_proto::{NodeId, PlanId};

/// A deployment whose version is loaded here.
pub struct Deployed<V> {
    pub deployment: Arc<Deployment>,
    pub version: Arc<V>,
}

impl<V> Clone for Deployed<V> {
    fn clone(&self) -> Self {
        Self { deployment: self.deployment.clone(), version: self.version.clone() }
    }
}

impl<V: Version> Deployed<V> {
    /// Returns the functions that its plan puts on that node.
    pub(crate) fn functions_on(&self, node: NodeId) -> BTreeSet<usize> {
        let groups = self.deployment.plan.groups.iter().filter(|group| group.nodes.contains(&node));
        let steps: BTreeSet<&String> = groups.flat_map(|group| &group.steps).collect();
        let calls = self.version.workflow().graph.calls();
        calls.filter(|(op, _)| steps.contains(&op.label)).map(|(_, call)| call.function).collect()
    }
}

/// A snapshot of all that is deployed and loaded. A change makes a new one.
pub struct Catalog<V> {
    pub plans: BTreeMap<PlanId, Deployed<V>>,
    /// For each workflow, the deployment that takes its new runs.
    pub active: BTreeMap<String, Deployed<V>>,
}

impl<V> FromIterator<Deployed<V>> for Catalog<V> {
    fn from_iter<I: IntoIterator<Item = Deployed<V>>>(all: I) -> Self {
        let mut catalog = Self::default();
        for deployed in all {
            if deployed.deployment.stage == Stage::Active {
                catalog.active.insert(deployed.deployment.workflow.clone(), deployed.clone());
            }
            catalog.plans.insert(deployed.deployment.id, deployed);
        }
        catalog
    }
}

impl<V> Default for Catalog<V> {
    fn default() -> Self {
        Self { plans: BTreeMap::new(), active: BTreeMap::new() }
    }
}
