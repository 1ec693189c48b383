//! The workflows and tokens that are in force on this node. A snapshot never changes; the
//! scheduler publishes a new one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use levada_proto::control::{Member, Stage};
use levada_proto::{Plan, PlanId, TokenHash};
use levada_workflow::Workflow;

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
}

#[derive(Clone)]
pub(crate) struct Deployed {
    pub id: PlanId,
    pub stage: Stage,
    pub version: Arc<Version>,
    pub plan: Arc<Plan>,
}

#[derive(Default)]
pub(crate) struct Catalog {
    pub ready: bool,
    pub members: Vec<Member>,
    pub tokens: Vec<TokenHash>,
    pub plans: BTreeMap<PlanId, Deployed>,
    /// By workflow.
    pub active: BTreeMap<String, Deployed>,
}

pub(crate) type CatalogView = tokio::sync::watch::Receiver<Arc<Catalog>>;
