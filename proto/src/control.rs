//! The link between an agent and the controller. No run sends anything over it.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{NodeId, Plan, PlanId};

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
    pub version: String,
    /// The text of `levada.yaml`. Every agent compiles the same graph from it.
    pub source: String,
    pub folder: PathBuf,
    pub plan: Plan,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToController {
    Hello(Member),
    /// Answers each `ToAgent`, in order.
    Done(Result<(), String>),
    /// A newer plan has replaced this one here, and the last run that began on it has ended.
    Drained(PlanId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// Connect to these peers.
    Members(Vec<Member>),
    /// Be ready for peers' messages about this plan.
    Prepare(Deployment),
    /// Start new runs of its workflow on this plan.
    Activate(PlanId),
    /// No run uses this plan any more.
    Forget(PlanId),
    /// The cluster is set up: report ready.
    Serve,
}
