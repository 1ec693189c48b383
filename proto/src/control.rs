//! The link between an agent and the controller. No run sends anything over it.
//!
//! The controller says what should be, never what to do: it sends the whole [`Cluster`] after each
//! change, and each agent answers with a [`Report`] once it has caught up.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{NodeId, Plan, PlanId, TokenHash};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cluster {
    /// Rises with each change.
    pub revision: u64,
    /// Whether agents should report ready.
    pub serving: bool,
    pub members: Vec<Member>,
    pub tokens: Vec<TokenHash>,
    pub deployments: Vec<Deployment>,
}

/// The first thing that an agent sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    /// Both the HTTP and the QUIC address.
    pub address: SocketAddr,
}

/// A version of a workflow with its plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deployment {
    pub id: PlanId,
    pub stage: Stage,
    pub workflow: String,
    pub version: String,
    /// The text of `levada.yaml`. Every agent compiles the same graph from it.
    pub source: String,
    pub folder: PathBuf,
    pub plan: Plan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Agents get ready for peers' messages about it.
    Preparing,
    /// It takes its workflow's new runs.
    Active,
    /// Its last runs are ending.
    Retired,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Of the newest `Cluster` that is in force here.
    pub revision: u64,
    /// Deployments that this agent cannot run, and why.
    pub refused: Vec<(PlanId, String)>,
    /// Retired deployments of which this agent is home to no run.
    pub drained: Vec<PlanId>,
}

/// What a node can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// Instances.
    pub slots: u32,
    pub cores: u32,
    /// For the `memory` of its instances.
    pub memory_bytes: u64,
    /// For values in the store.
    pub quota_bytes: u64,
}
