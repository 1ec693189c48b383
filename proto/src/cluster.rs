//! What the controller says the cluster should be. Both it and the agents keep this on disk.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::{NodeId, Offer, Pattern, PlanId, SharedPlan, Token};

/// The header in which controllers with a database list all their URLs, with commas between them.
pub const CONTROLLERS_HEADER: &str = "levada-controllers";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cluster {
    /// The cluster's id, which tells its metrics from another cluster's.
    pub id: String,
    /// A number that rises with each change.
    pub revision: u64,
    /// The controller that leads.
    pub controller: Option<SocketAddr>,
    /// None if each daemon keeps its state on its own disk.
    #[serde(default)]
    pub database: Option<Database>,
    /// Agents take no runs while this is set.
    pub closed: bool,
    /// The members, in the order of their ids.
    pub members: Vec<Member>,
    /// The nodes that were removed, and may not come back. Agents keep this for a restored
    /// controller.
    #[serde(default)]
    pub removed: BTreeSet<NodeId>,
    /// The members that have not connected since the controller was restored from a backup. Any of
    /// them may hold keys that the controller knows nothing of.
    #[serde(default)]
    pub awaited: BTreeSet<NodeId>,
    pub tokens: Vec<Token>,
    pub deployments: Vec<Arc<Deployment>>,
    /// Each workflow's coordinator, by the workflow's name.
    #[serde(rename = "keepers")]
    pub coordinators: BTreeMap<String, Coordinator>,
    /// The pauses of each workflow's schedules, by the workflow's name.
    #[serde(default)]
    pub pauses: BTreeMap<String, Pauses>,
    /// The secrets by name, without their values. An agent asks for a value when it needs it.
    pub secrets: BTreeMap<String, Secret>,
    /// The images that agents keep: those of each active version, and of the one before it.
    #[serde(default)]
    pub kept_images: BTreeSet<String>,
    /// Why the controller has no measurements.
    pub measuring_problem: Option<String>,
}

impl Cluster {
    pub fn member(&self, id: NodeId) -> Option<&Member> {
        let at = self.members.binary_search_by_key(&id, |member| member.id);
        at.ok().map(|at| &self.members[at])
    }

    pub fn active(&self, workflow: &str) -> Option<&Arc<Deployment>> {
        self.in_stage(Stage::Active).find(|deployment| deployment.workflow == workflow)
    }

    /// Returns the leader's address, and then those of the other controllers.
    pub fn controllers(&self) -> Vec<SocketAddr> {
        let known = self.database.iter().flat_map(|database| database.controllers.keys().copied());
        let others = known.filter(|address| Some(*address) != self.controller);
        self.controller.into_iter().chain(others).collect()
    }

    /// Returns the leader's term, which is 0 without a database.
    pub fn term(&self) -> u64 {
        self.database.as_ref().map_or(0, |database| database.term)
    }

    /// Returns true if the node's runs and keys are in the database.
    pub fn has_moved_in(&self, node: NodeId) -> bool {
        self.database.as_ref().is_some_and(|database| !database.journals.contains(&node))
    }

    /// Returns true if there is a database, and some node has yet to move its journal into it.
    pub fn awaits_journals(&self) -> bool {
        self.database.as_ref().is_some_and(|database| !database.journals.is_empty())
    }

    /// Returns true if all keys of the workflow are in the database, so any node may take one.
    pub fn shares_keys(&self, workflow: &str) -> bool {
        let is_shared = |it: &Coordinator| it.from.is_none() && self.has_moved_in(it.node);
        self.database.is_some() && self.coordinators.get(workflow).is_none_or(is_shared)
    }

    /// Explains why the workflow has no coordinator, if that is because a restore is incomplete.
    pub fn why_no_coordinator(&self, workflow: &str) -> Option<String> {
        let coordinator =
            self.coordinators.get(workflow).and_then(|coordinator| self.member(coordinator.node));
        if coordinator.is_some() || self.active(workflow).is_none() {
            return None;
        }
        let name = &self.member(*self.awaited.first()?)?.name;
        Some(format!(
            "`{workflow}` takes no idempotency keys and fires no schedules yet: the controller was restored, and node {name}, which may hold its keys, has not connected since; start that node, or remove it"
        ))
    }

    pub fn pauses_of(&self, workflow: &str) -> &Pauses {
        static NONE: Pauses = Pauses(Vec::new());
        self.pauses.get(workflow).unwrap_or(&NONE)
    }

    pub fn in_stage(&self, stage: Stage) -> impl Iterator<Item = &Arc<Deployment>> {
        self.deployments.iter().filter(move |deployment| deployment.stage == stage)
    }
}

/// What the members know of the cluster's database. It has no password.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Database {
    /// The leader's term, which is higher than that of every earlier leader.
    pub term: u64,
    /// The members whose journals have yet to be moved in.
    pub journals: BTreeSet<NodeId>,
    /// The controllers, each with whether it is up.
    pub controllers: BTreeMap<SocketAddr, bool>,
    /// The host and port of the server that the leader uses.
    pub server: String,
    /// What could lose an acknowledged commit, or expose one.
    pub risks: Vec<Risk>,
    /// When the database was last found to have gone back in time, if that was within a week.
    pub rewound_at: Option<SystemTime>,
    /// The latest homes that were lost with runs, newest first.
    pub takeovers: Vec<Takeover>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Risk {
    pub detail: String,
    pub remedy: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Takeover {
    pub at: SystemTime,
    pub from: NodeId,
    pub runs: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    /// The node's address, for both HTTP and QUIC.
    pub address: SocketAddr,
    pub capacity: Capacity,
    #[serde(default)]
    pub offer: Arc<Offer>,
    pub up: bool,
    pub draining: bool,
}

impl Member {
    pub fn takes_work(&self) -> bool {
        self.up && !self.draining
    }

    pub fn status(&self) -> &'static str {
        match (self.up, self.draining) {
            (false, _) => "down",
            (true, true) => "draining",
            (true, false) => "up",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secret {
    /// The cluster's revision when the secret was last set.
    pub revision: u64,
    pub set_at: SystemTime,
    /// The workflows that may list it. Without this any may, unless a token with a pattern deploys it.
    #[serde(default)]
    pub workflow: Option<Pattern>,
    /// True if a token with a pattern has chosen those workflows.
    #[serde(default)]
    pub is_a_teams: bool,
}

impl Secret {
    /// Refuses a workflow that the secret is not for. An error is a sentence.
    pub fn check_for(&self, name: &str, workflow: &str) -> Result<(), String> {
        match &self.workflow {
            Some(own) if !own.matches(workflow) => {
                Err(format!("the secret {name} is not for the workflow `{workflow}`"))
            }
            _ => Ok(()),
        }
    }
}

/// The one agent that takes a workflow's new idempotency keys, and fires its schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coordinator {
    pub node: NodeId,
    /// The former coordinator, until `node` has its keys.
    pub from: Option<NodeId>,
    /// The cluster's revision from which `node` is the coordinator.
    pub since: u64,
    pub chosen_at: SystemTime,
}

/// The latest pauses of one workflow's schedules, oldest first. Those that have ended are kept for a
/// coordinator that was down meanwhile. Instants are seconds since 1970.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pauses(Vec<RangeInclusive<i64>>);

impl Pauses {
    const MAX_KEPT: usize = 100;
    /// The end of a pause that is still on.
    const OPEN: i64 = i64::MAX;

    pub fn iter(&self) -> impl Iterator<Item = &RangeInclusive<i64>> {
        self.0.iter()
    }

    pub fn is_paused(&self) -> bool {
        self.last_end() == Self::OPEN
    }

    /// Returns the last instant of the last pause, or 0 if there was none.
    pub fn last_end(&self) -> i64 {
        self.0.last().map_or(0, |pause| *pause.end())
    }

    /// Pauses or resumes. Returns false if that changes nothing.
    pub fn set(&mut self, is_paused: bool, now: i64) -> bool {
        if is_paused == self.is_paused() {
            return false;
        }
        // The pauses stay in order even if the clock goes back.
        if is_paused {
            self.0.push(now.max(self.last_end())..=Self::OPEN);
            self.0.drain(..self.0.len().saturating_sub(Self::MAX_KEPT));
        } else if let Some(last) = self.0.last_mut() {
            *last = *last.start()..=now.max(*last.start());
        }
        true
    }
}

/// Converts a time to whole seconds since 1970, the unit of schedules.
pub fn instant_of(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64
}

/// What a node can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// The most instances that the node holds.
    pub slots: u32,
    pub cores: u32,
    /// The node's memory, against which the `memory` of its instances is counted.
    pub memory_bytes: u64,
    /// The memory that the store may use for values.
    pub quota_bytes: u64,
    /// How far the `memory` of its instances is beyond what would fit if none were reclaimed.
    #[serde(default)]
    pub gained_bytes: u64,
}

/// A version of a workflow with one plan.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deployment {
    pub id: PlanId,
    pub stage: Stage,
    pub workflow: String,
    pub version: Version,
    pub plan: SharedPlan,
    /// The number of this plan among those of its version, from 1.
    pub revision: u32,
    pub reason: String,
    pub made_at: SystemTime,
    /// If set, each function must load on its nodes before this takes runs. While it is being
    /// prepared, the map gives each function's busy instances on each of its nodes.
    pub warm: Option<BTreeMap<String, u32>>,
}

/// One version of a workflow's code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Version {
    /// The hash of its pack, or of its `levada.yaml` if it has a `folder`.
    pub id: String,
    /// Where the code lies for `levada run`, which makes no pack.
    pub folder: Option<PathBuf>,
    /// The names of its images, each with its digest.
    #[serde(default)]
    pub images: BTreeSet<String>,
    pub deployed_at: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Agents fetch its code and warm its instances.
    Preparing,
    /// It takes its workflow's new runs.
    Active,
    /// Its last runs are ending.
    Retired,
}

/// Returns `http` for a loopback address, and `https` for any other.
pub fn scheme(address: SocketAddr) -> &'static str {
    if address.ip().to_canonical().is_loopback() { "http" } else { "https" }
}

pub fn url(address: SocketAddr) -> String {
    format!("{}://{address}", scheme(address))
}
