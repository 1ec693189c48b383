//! The link between an agent and the controller. No run sends anything over it.
//!
//! The controller says what should be, never what to do: it sends the whole [`Cluster`] after each
//! change, and each agent sends a [`Report`] when it has caught up and as its heartbeat. Those use
//! the connection's first stream. Later ones each carry a [`Request`], or if the controller opened
//! them, its [`Question`].

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::{Capacity, Cluster, Coordinator, Member};
use crate::{NodeId, Offer, PlanId, RunId};

pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// The first thing that an agent sends. A member sends its [`LastKnown`] next. The answer is a
/// `Result<Welcome, String>`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub claim: Claim,
    pub address: SocketAddr,
    pub capacity: Capacity,
}

/// Who an agent says that it is.
#[derive(Debug, Serialize, Deserialize)]
pub enum Claim {
    /// A member, as its certificate proves.
    Member(NodeId),
    /// A node that asks to join. If `exact` is false and the name is taken, the controller adds a
    /// number to it.
    Newcomer { token: String, name: String, exact: bool, public_key: Vec<u8> },
    /// A further controller. The answer is a `Result<Enrolment, String>`.
    Controller { token: String },
}

/// How to reach the cluster's database.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatabaseAddress {
    /// It may hold a password.
    pub url: String,
    /// The contents of the file that the URL names as `sslrootcert`.
    pub root_certificates: Option<String>,
    /// The id of the cluster that the database must hold, once that is known.
    pub cluster: Option<String>,
}

impl fmt::Debug for DatabaseAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatabaseAddress").finish_non_exhaustive()
    }
}

/// What a further controller needs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Enrolment {
    /// The key that seals the controllers' rows and the secrets.
    pub key: String,
    pub database: DatabaseAddress,
}

/// What a member last knew of the cluster. A controller that was restored from a backup learns from
/// it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LastKnown {
    /// The member's own name.
    pub name: String,
    /// What the member offers now.
    pub offer: Arc<Offer>,
    pub revision: u64,
    pub members: Vec<Member>,
    pub removed: BTreeSet<NodeId>,
    pub coordinators: BTreeMap<String, Coordinator>,
}

impl LastKnown {
    pub fn new(name: &str, offer: Arc<Offer>, cluster: &Cluster) -> Self {
        Self {
            name: name.to_owned(),
            offer,
            revision: cluster.revision,
            members: cluster.members.clone(),
            removed: cluster.removed.clone(),
            coordinators: cluster.coordinators.clone(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub node: NodeId,
    pub name: String,
    pub root: Vec<u8>,
    pub certificate: Vec<u8>,
    pub database: Option<DatabaseAddress>,
}

/// A member's certificate and key, and the cluster's root certificate, all in DER.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    #[serde(with = "hex")]
    pub root: Vec<u8>,
    #[serde(with = "hex")]
    pub certificate: Vec<u8>,
    #[serde(with = "hex")]
    pub key: Vec<u8>,
}

/// What makes an agent a member.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    pub node: NodeId,
    pub name: String,
    pub identity: Identity,
    pub controller: SocketAddr,
    /// The other controllers that its join token named.
    #[serde(default)]
    pub standbys: Vec<SocketAddr>,
    /// The id of the last join token that it was started with.
    pub joined_with: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    Cluster(Arc<Cluster>),
    Certificate(Vec<u8>),
}

/// What an agent tells the controller of its state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The revision of the newest `Cluster` that is in force here.
    pub revision: u64,
    /// The error, if that `Cluster` could not be saved to disk.
    pub unsaved: Option<String>,
    pub capacity: Capacity,
    pub runs_containers: bool,
    /// True once the agent has loaded what is deployed, and looked for its peers.
    pub booted: bool,
    /// True if the agent is finishing its work, and takes no new runs.
    pub leaving: bool,
    /// The deployments being prepared that are ready here, or why they never will be.
    pub prepared: Vec<(PlanId, Result<(), String>)>,
    /// Retired deployments of which this agent is home to no run.
    pub drained: Vec<PlanId>,
    /// The versions that are not deployed, and have runs here with calls that only other nodes can
    /// run. Each is a workflow's name and a version's id.
    pub wanted: Vec<(String, String)>,
    /// The number of calls that it runs for other nodes. They are counted only while it is draining.
    pub guest_calls: usize,
    /// True once this node knows that it is draining, and so accepts no more runs.
    pub draining: bool,
    /// The runs whose home is this node. They are counted only while it is draining.
    pub runs: KeptRuns,
    /// The handovers of keys that are complete here, each as its workflow and `Coordinator::since`.
    pub handed: Vec<(String, u64)>,
    /// True once the database has all that this node's journal had.
    pub has_moved_in: bool,
    /// True while this node cannot write to the database.
    pub lacks_database: bool,
}

/// Runs that still need their home, their code and their secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptRuns {
    pub unfinished: RunCount,
    /// Runs that failed or were cancelled, and can be redriven.
    pub redrivable: RunCount,
}

/// A number of runs, with a few of their ids for messages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunCount {
    count: usize,
    examples: Vec<RunId>,
}

impl RunCount {
    const MAX_EXAMPLES: usize = 3;

    pub fn add(&mut self, run: RunId) {
        self.count += 1;
        if self.examples.len() < Self::MAX_EXAMPLES {
            self.examples.push(run);
        }
    }

    /// Adds many runs, without going through more of them than it keeps as examples.
    pub fn add_all(&mut self, runs: impl ExactSizeIterator<Item = RunId>) {
        self.count += runs.len();
        self.examples.extend(runs.take(Self::MAX_EXAMPLES.saturating_sub(self.examples.len())));
    }

    /// Adds runs of which only some ids are known.
    pub fn add_counted(&mut self, count: usize, examples: impl Iterator<Item = RunId>) {
        self.count += count;
        self.examples.extend(examples.take(Self::MAX_EXAMPLES.saturating_sub(self.examples.len())));
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

/// Writes `run A`, `runs A, B` or `runs A, B, C and 4 more`.
impl fmt::Display for RunCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<String> = self.examples.iter().map(RunId::to_string).collect();
        write!(f, "{} {}", if self.count == 1 { "run" } else { "runs" }, ids.join(", "))?;
        match self.count.saturating_sub(ids.len()) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// What the controller asks an agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// Answered with a `Vec<Sample>`.
    Samples,
    /// Answered with the agent's `KeptRuns` whose version lists this secret.
    RunsWithSecret(String),
    /// Answered with a `Result<PinnedImage, String>`. The empty name is the default image's.
    PinImage(String),
}

/// The digest that an image's tag has now.
#[derive(Debug, Serialize, Deserialize)]
pub struct PinnedImage {
    /// The image's name, with that digest.
    pub name: String,
    /// Says so, if the registry could not be asked.
    pub warning: Option<String>,
}

/// What an agent asks the controller.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with the bytes of that version's pack, or of its `levada.yaml` if it has a folder.
    Pack(String),
    /// Answered with the JSON of that deployment's `Option<Plan>`, which may not fit in a frame.
    Plan(PlanId),
    /// Answered with the `Option` of that secret's revision and value.
    Secret(String),
    /// Changes for the audit log. Answered with `true` once they are on disk.
    Audit(Vec<crate::audit::Entry>),
    /// A client's request, whose body follows. Answered with its status, and then its JSON body.
    Http { method: String, uri: String, authorization: Vec<u8> },
}

/// The series of an agent's metrics from which the controller plans, without their `levada_`.
pub const MEASURED: [&str; 11] = [
    HIGHEST_MEMORY,
    WAITING,
    "active_calls",
    "run_duration_seconds_count",
    "run_duration_seconds_sum",
    "step_duration_seconds_count",
    "step_duration_seconds_sum",
    "step_queue_seconds_sum",
    "edge_bytes_total",
    "peer_transfer_bytes_total",
    "peer_transfer_seconds_total",
];

/// The name of the series of a function's highest memory peak, which is a gauge.
pub const HIGHEST_MEMORY: &str = "function_memory_highest_bytes";
/// The name of the gauge of how much a function waits.
pub const WAITING: &str = "function_waiting_percent";

pub type Sample = (Series, f64);

/// The name and labels of one series. A label that the series lacks is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub workflow: String,
    pub function: String,
    pub step: String,
    pub from: String,
    pub to: String,
}

impl Series {
    pub fn new(name: &str, label: impl Fn(&str) -> Option<String>) -> Self {
        let [workflow, function, step, from, to] = ["workflow", "function", "step", "from", "to"]
            .map(|key| label(key).unwrap_or_default());
        Self {
            name: name.trim_start_matches("levada_").to_owned(),
            workflow,
            function,
            step,
            from,
            to,
        }
    }
}
