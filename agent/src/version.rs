//! The versions of workflows that are loaded on this node, and which of them are in force.

use std::fmt;
use std::sync::Arc;

use levada_instance::LoadedVersion;
use levada_proto::PlanId;
use levada_workflow::Workflow;
use tokio::sync::watch;

use crate::observe::VersionMetrics;

/// One version of a workflow, ready to run here. Its plans share its instances and buffers.
pub(crate) struct Version {
    /// A number that no other version in this process has.
    pub number: u32,
    pub workflow: Arc<Workflow>,
    pub loaded: Arc<LoadedVersion>,
    pub metrics: VersionMetrics,
}

impl levada_dispatch::Version for Version {
    fn number(&self) -> u32 {
        self.number
    }

    fn plan_at_home(&self) -> PlanId {
        PlanId::at_home(&self.loaded.id)
    }

    fn workflow(&self) -> &Arc<Workflow> {
        &self.workflow
    }

    fn can_pipeline(&self, function: usize) -> bool {
        levada_instance::can_pipeline(&self.workflow.functions[function])
    }
}

pub(crate) type Catalog = levada_shard::Catalog<Version>;
pub(crate) type Deployed = levada_shard::Deployed<Version>;

/// Why an agent takes no new runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closed {
    Starting,
    Draining,
    Stopping,
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "the agent is starting",
            Self::Draining => "this node is draining; use another",
            Self::Stopping => "the agent is stopping",
        })
    }
}

/// What this node can run now.
#[derive(Clone)]
pub(crate) struct Serving {
    pub catalog: Arc<Catalog>,
    pub closed: Option<Closed>,
}

impl Default for Serving {
    fn default() -> Self {
        Self { catalog: Arc::default(), closed: Some(Closed::Starting) }
    }
}

impl Serving {
    /// Takes a new catalog. An agent that is stopping never opens again.
    pub fn update(&mut self, catalog: Arc<Catalog>, closed: Option<Closed>) {
        self.catalog = catalog;
        self.closed = self.closed.filter(|why| *why == Closed::Stopping).or(closed);
    }
}

pub(crate) type ServingView = watch::Receiver<Serving>;
