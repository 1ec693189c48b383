//! Where the calls of a workflow run.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::NodeId;

/// A plan of more than about this many bytes is stored and sent apart from the cluster's
/// description.
const MAX_INLINE_BYTES: usize = 2048;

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

/// Steps that are placed together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// Ids of `call` steps.
    pub steps: Vec<String>,
    /// The nodes that run them, at least one. Runs rotate over these, unless the group is spread.
    pub nodes: Vec<NodeId>,
    /// Set if the steps are all those of one `foreach`, whose items are divided among the nodes.
    /// The number counts the `foreach` blocks around that one.
    pub spread: Option<u32>,
}

/// Tells people why a plan is as it is. It has only warnings until runs have been measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub estimated_seconds: Option<f64>,
    pub critical_path: Vec<String>,
    pub edges: Vec<EdgeVerdict>,
    pub warnings: Vec<String>,
}

/// Says whether an edge's two steps share a group, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EdgeVerdict {
    pub from: String,
    pub to: String,
    /// The bytes that cross the edge in an average run.
    pub bytes: u64,
    pub merged: bool,
    pub why: String,
}

impl Plan {
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.groups.iter().flat_map(|group| &group.nodes).copied()
    }

    /// Estimates the plan's size as JSON.
    fn estimated_bytes(&self) -> usize {
        let texts = |texts: &[String]| texts.iter().map(|text| text.len() + 3).sum::<usize>();
        let Explanation { critical_path, edges, warnings, .. } = &self.explanation;
        let groups = self.groups.iter().map(|it| 36 + texts(&it.steps) + 4 * it.nodes.len());
        let edges = edges.iter().map(|it| 60 + it.from.len() + it.to.len() + it.why.len());
        groups.chain(edges).sum::<usize>() + texts(critical_path) + texts(warnings)
    }
}

/// A deployment's plan, which is cheap to clone.
///
/// A large plan is serialized as `None`, so that the cluster's description stays small. It is then
/// missing from the copy that is read, and the reader must get it by the deployment's id.
#[derive(Clone, Debug)]
pub struct SharedPlan {
    plan: Arc<Plan>,
    /// Each node once, in the order of the groups.
    nodes: Arc<[NodeId]>,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Inline,
    Large,
    Missing,
}

impl SharedPlan {
    /// Returns each of the plan's nodes once, without walking its groups.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.iter().copied()
    }

    /// True if the plan is here, but is left out when this is serialized.
    pub fn is_large(&self) -> bool {
        self.kind == Kind::Large
    }

    /// True if the plan was left out of what this was read from. It is empty until it is replaced.
    pub fn is_missing(&self) -> bool {
        self.kind == Kind::Missing
    }
}

impl From<Plan> for SharedPlan {
    fn from(plan: Plan) -> Self {
        let mut seen = BTreeSet::new();
        let nodes = plan.nodes().filter(|node| seen.insert(*node)).collect();
        let kind =
            if plan.estimated_bytes() > MAX_INLINE_BYTES { Kind::Large } else { Kind::Inline };
        Self { plan: Arc::new(plan), nodes, kind }
    }
}

impl Deref for SharedPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Serialize for SharedPlan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.kind == Kind::Inline).then_some(&*self.plan).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SharedPlan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let missing = || Self { kind: Kind::Missing, ..Plan::default().into() };
        Ok(Option::<Plan>::deserialize(deserializer)?.map_or_else(missing, Self::from))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(steps: usize) -> Plan {
        let group =
            |step| Group { steps: vec![format!("s{step}")], nodes: vec![NodeId(1)], spread: None };
        Plan { groups: (0..steps).map(group).collect(), ..Plan::default() }
    }

    fn copy(of: &impl Serialize) -> SharedPlan {
        serde_json::from_str(&serde_json::to_string(of).unwrap()).unwrap()
    }

    #[test]
    fn only_a_large_plan_is_left_out() {
        assert_eq!(*copy(&SharedPlan::from(plan(10))), plan(10));
        let large = copy(&SharedPlan::from(plan(1000)));
        assert!(large.is_missing() && copy(&large).is_missing());
    }

    #[test]
    fn a_large_plan_that_an_older_release_stored_inline_is_read_whole() {
        let read = copy(&plan(1000));
        assert!(read.is_large() && read.nodes().eq([NodeId(1)]));
        assert_eq!(*read, plan(1000));
    }
}
