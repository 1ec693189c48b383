use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct NodeId(pub u16);

/// One of a node's shards. A run has the same shard on every node.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ShardId(pub u8);

impl ShardId {
    pub const FIRST: Self = Self(0);
    /// The most shards on a node.
    pub const LIMIT: usize = 64;

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// One placement of one version of a workflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlanId(pub u64);

impl PlanId {
    /// Returns the id of a version's empty plan, which runs each step at the run's home. Other plans
    /// count up from 1.
    pub fn at_home(version: &str) -> Self {
        Self(1 << 63 | FxBuildHasher.hash_one(version))
    }
}

/// A vertex of a workflow's compiled graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OpId(pub u32);

impl OpId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A step's position in the blocks around it, outermost first: a `foreach`'s item, a `loop`'s
/// iteration, or a `try`'s generation, which rises when it begins anew.
pub type Scope = SmallVec<[u32; 4]>;

/// One try at a run, from its start. Each recovery begins another, so that what is left of an
/// earlier one can do no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    pub home: NodeId,
    pub shard: ShardId,
    pub boot: u64,
    pub serial: u64,
}

/// Names a term: an unbroken time in which one home holds runs in the database. It is random, so
/// that a database which has gone back in time gives none out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TermId(pub i64);
