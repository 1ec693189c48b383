//! What instances need of the rest of the agent.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use levada_dispatch::{InstanceId, Report};
use levada_memory::MemoryManager;
use levada_runtime::Runtime;

use crate::equipment::Equipment;
use crate::output::LogSink;
use crate::packages::Packages;
use crate::polling::Polling;

/// What every instance on this node is started with.
pub struct InstanceContext {
    pub runtime: Arc<Runtime>,
    pub memory: Arc<MemoryManager>,
    pub secrets: Arc<dyn Secrets>,
    pub logs: LogSink,
    pub packages: Packages,
    pub equipment: Equipment,
    pub node_name: String,
    pub sdk_dir: PathBuf,
    pub instances_dir: PathBuf,
}

/// An instance's link to the shard that it serves.
pub struct ShardLink {
    /// The moment from which the shard counts its time.
    pub origin: Instant,
    pub polling: Polling,
    pub report: Box<dyn Fn(InstanceId, Report) + Send + Sync>,
}

/// A value of a secret that some instance on a node was given.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct GivenSecret {
    pub name: String,
    pub revision: u64,
    pub value: String,
}

/// The source of the secrets that instances are given, and that masks hide.
pub trait Secrets: Send + Sync {
    /// Returns a number that changes when the secret is set. None if it is not set.
    fn revision(&self, name: &str) -> Option<u64>;

    /// Returns a secret's value if it is for that workflow, and waits for the controller if it must.
    fn value<'a>(&'a self, name: &'a str, workflow: &'a str) -> BoxFuture<'a, io::Result<String>>;

    /// Returns what this node has given to instances of these workflows, replaced values too.
    /// [`EVERY_WORKFLOW`] stands for all.
    fn given_to(&self, workflows: &[String]) -> Vec<GivenSecret>;

    /// Asks the controller for a secret's value, and does not keep it. None if the secret is not
    /// set, or is not for that workflow.
    fn peek<'a>(
        &'a self,
        name: &'a str,
        workflow: &'a str,
    ) -> BoxFuture<'a, io::Result<Option<String>>>;

    /// Forgets the given values that were replaced or deleted longer ago than `age`.
    fn forget_replaced(&self, age: Duration) -> BoxFuture<'_, ()>;
}

/// No workflow can have this name.
pub const EVERY_WORKFLOW: &str = "*";
