use serde::{Deserialize, Serialize};

use crate::NodeId;

/// Where the calls of one workflow version run, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub strategy: Strategy,
    pub groups: Vec<Group>,
    pub explanation: Explanation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    #[default]
    Hash,
    Grouped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// Ids of `call` steps.
    pub steps: Vec<String>,
    /// Never empty. Each run takes one of them in turn, unless the group is spread.
    pub nodes: Vec<NodeId>,
    /// The steps are all those of one `foreach`, whose items go round the nodes. This is how many
    /// other `foreach` blocks are around it.
    pub spread: Option<u32>,
}

/// For people. Empty, but for its warnings, until runs have been measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub estimated_seconds: Option<f64>,
    pub critical_path: Vec<String>,
    pub edges: Vec<EdgeVerdict>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EdgeVerdict {
    pub from: String,
    pub to: String,
    /// In an average run.
    pub bytes: u64,
    pub merged: bool,
    pub why: String,
}

impl Plan {
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.groups.iter().flat_map(|group| &group.nodes).copied()
    }
}
