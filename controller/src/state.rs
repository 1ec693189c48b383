//! All that the controller stores.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use levada_proto::cluster::{Cluster, Member, Stage, Version};
use levada_proto::control::KeptRuns;
use levada_proto::{NodeId, Plan, PlanId, Role, Token};
use levada_system::plans;
use serde::{Deserialize, Serialize};

use crate::authority::Authority;
use crate::error::Error;

pub(crate) const MAX_NODES: usize = 1000;
const MAX_NAME_BYTES: usize = 100;

/// The contents of `controller.json`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    pub authority: Authority,
    pub cluster: Cluster,
    /// The members' public keys, in hex. A member that only other nodes have told of has none yet.
    pub keys: BTreeMap<NodeId, String>,
    /// The next node's id. Ids are never used again, so a removed node's certificate names nobody.
    pub next_node: u16,
    /// Each workflow's versions, which `rollback` goes back through. The last is the active one.
    pub versions: BTreeMap<String, Vec<KeptVersion>>,
    /// The secrets' sealed values, by name.
    pub sealed: BTreeMap<String, String>,
    /// The nodes that have finished draining, with the runs that they kept then. They accept no
    /// more, so this stays true while they are down.
    #[serde(default)]
    pub drained: BTreeMap<NodeId, KeptRuns>,
    /// The revision at which the controller last found that it had been restored from a backup.
    #[serde(default)]
    pub restored_at: u64,
    /// Each workflow's former coordinators whose keys the present coordinator has yet to fetch.
    /// Only a restore leaves any.
    #[serde(default, rename = "former_keepers")]
    pub former_coordinators: BTreeMap<String, BTreeSet<NodeId>>,
    /// True if `Cluster::removed` is filled in. Files written before that field existed lack it.
    #[serde(default)]
    pub lists_removed: bool,
}

/// A version in a workflow's history, with the token that made it active.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeptVersion {
    #[serde(flatten)]
    pub version: Version,
    pub token_id: Option<String>,
    pub token_name: Option<String>,
}

impl KeptVersion {
    pub fn new(version: Version, token: Option<&Token>) -> Self {
        Self {
            version,
            token_id: token.map(Token::id),
            token_name: token.and_then(|it| it.name.clone()),
        }
    }
}

impl State {
    /// Makes the state of a new cluster, whose only token is the admin's.
    pub fn new(authority: Authority, admin_token: &str) -> Self {
        let tokens = vec![Token::new(admin_token, Role::Admin)];
        Self {
            authority,
            cluster: Cluster { id: levada_system::random_hex(6), tokens, ..Cluster::default() },
            keys: BTreeMap::new(),
            next_node: 0,
            versions: BTreeMap::new(),
            sealed: BTreeMap::new(),
            drained: BTreeMap::new(),
            restored_at: 0,
            former_coordinators: BTreeMap::new(),
            lists_removed: true,
        }
    }

    /// Fills in what an older release did not store.
    pub fn migrate(&mut self) {
        if !std::mem::replace(&mut self.lists_removed, true) {
            let given = (0..self.next_node).map(NodeId);
            self.cluster.removed = given.filter(|id| self.cluster.member(*id).is_none()).collect();
        }
    }

    /// Reads the large plans that the state's file leaves out.
    ///
    /// A backup lacks a plan that was replaced while it was taken. The workflow then gets an empty
    /// plan, which runs each step at the run's home until the feedback loop makes a better one.
    pub fn load_plans(&mut self, dir: &Path) {
        plans::load(dir, &mut self.cluster);
        self.replace_lost_plans();
    }

    pub fn replace_lost_plans(&mut self) {
        let Cluster { deployments, revision, .. } = &mut self.cluster;
        deployments.retain(|it| !it.plan.is_missing() || it.stage == Stage::Active);
        for deployment in deployments.iter_mut().filter(|it| it.plan.is_missing()) {
            tracing::warn!("the plan of {} is lost, so it gets a new one", deployment.workflow);
            let deployment = Arc::make_mut(deployment);
            *revision += 1;
            (deployment.id, deployment.plan) = (PlanId(*revision), Plan::default().into());
            deployment.reason = "its stored plan was lost".into();
        }
    }

    /// Returns the ids of the versions that are deployed, or that a rollback may go back to.
    pub fn version_ids(&self) -> BTreeSet<String> {
        let deployed = self.cluster.deployments.iter().map(|deployment| &deployment.version);
        let kept = self.versions.values().flatten().map(|kept| &kept.version);
        deployed.chain(kept).map(|version| version.id.clone()).collect()
    }

    /// Returns a member's public key.
    pub fn key_of(&self, node: NodeId) -> Result<Vec<u8>, Error> {
        let key = self.cluster.member(node).and(self.keys.get(&node));
        key.and_then(|key| hex::decode(key).ok()).ok_or(Error::Removed)
    }

    /// Adds a new member under the next id. `key` is its public key, in hex.
    pub fn add_member(
        &mut self,
        member: Member,
        exact: bool,
        key: String,
    ) -> Result<NodeId, Error> {
        // The node has joined before, and did not hear the answer.
        if let Some((node, _)) = self.keys.iter().find(|(_, known)| **known == key) {
            return Ok(*node);
        }
        let id = NodeId(self.next_node);
        self.insert_member(Member { id, ..member }, exact)?;
        self.keys.insert(id, key);
        Ok(id)
    }

    /// Adds a member under the id that it has. If its name is taken and not `exact`, adds a number
    /// to it.
    pub fn insert_member(&mut self, mut member: Member, exact: bool) -> Result<(), Error> {
        let (members, wanted) = (&mut self.cluster.members, member.name.clone());
        let is_plain = wanted.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        if !is_plain || !wanted.starts_with(char::is_alphanumeric) || wanted.len() > MAX_NAME_BYTES
        {
            let rule = format!("use up to {MAX_NAME_BYTES} letters, digits, `_`, `-` and `.`");
            return Err(Error::Invalid(format!("{wanted:?} cannot be a node's name; {rule}")));
        }
        if members.len() >= MAX_NODES || member.id.0 == u16::MAX {
            return Err(Error::Conflict(format!(
                "a cluster may have {MAX_NODES} nodes at once, and {} in all",
                u16::MAX
            )));
        }
        for number in 2.. {
            if members.iter().all(|other| other.name != member.name) {
                break;
            } else if exact {
                let advice = format!(
                    "choose another, or take that node out with `levada drain {wanted} --remove`"
                );
                return Err(Error::Conflict(format!("a node is already named {wanted}; {advice}")));
            }
            member.name = format!("{wanted}-{number}");
        }
        self.next_node = self.next_node.max(member.id.0 + 1);
        members.insert(members.partition_point(|other| other.id < member.id), member);
        Ok(())
    }

    pub fn remove_member(&mut self, node: NodeId) {
        self.cluster.members.retain(|member| member.id != node);
        self.keys.remove(&node);
        self.drained.remove(&node);
        self.cluster.awaited.remove(&node);
        self.cluster.removed.insert(node);
        self.cluster.database.iter_mut().for_each(|database| _ = database.journals.remove(&node));
    }
}
