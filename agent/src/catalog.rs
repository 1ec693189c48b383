//! The workflows that are in force on this node. A snapshot never changes; the
//! scheduler publishes a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use levada_proto::cluster::Deployment;
use levada_proto::{NodeId, PlanId};
use levada_workflow::Workflow;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::memory::Footprint;
use crate::metrics::Meters;
use crate::store;

/// One version of a workflow, ready to run here. Its plans share its instances and buffers.
pub(crate) struct Version {
    /// Unique in this process.
    pub number: u32,
    pub id: String,
    pub workflow: Arc<Workflow>,
    /// The instances' working directory.
    pub folder: PathBuf,
    pub buffers: store::Pool,
    pub meters: Meters,
    /// By function.
    pub footprints: Vec<Mutex<Footprint>>,
    /// Where its requirements are installed, by image.
    pub packages: Mutex<BTreeMap<Option<String>, Arc<OnceCell<PathBuf>>>>,
}

#[derive(Clone)]
pub(crate) struct Deployed {
    pub deployment: Arc<Deployment>,
    pub version: Arc<Version>,
}

impl Deployed {
    /// The functions that its plan puts on this node.
    pub fn functions_on(&self, node: NodeId) -> BTreeSet<usize> {
        let groups = self.deployment.plan.groups.iter().filter(|group| group.nodes.contains(&node));
        let steps: BTreeSet<&String> = groups.flat_map(|group| &group.steps).collect();
        let calls = self.version.workflow.graph.calls();
        calls.filter(|(op, _)| steps.contains(&op.label)).map(|(_, call)| call.function).collect()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Catalog {
    /// Why the agent takes no runs.
    pub closed: Option<&'static str>,
    pub plans: BTreeMap<PlanId, Deployed>,
    /// By workflow.
    pub active: BTreeMap<String, Deployed>,
}

impl Catalog {
    pub const STARTING: Option<&str> = Some("the agent is starting");
    pub const STOPPING: &str = "the agent is stopping";
}

pub(crate) type CatalogView = tokio::sync::watch::Receiver<Arc<Catalog>>;
