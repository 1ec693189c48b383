use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct NodeId(pub u16);

/// One placement of one version of a workflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlanId(pub u64);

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

/// Names a run and its home, the agent that accepted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub home: NodeId,
    /// The home's boot number. It differs at each start, so that ids are never used again.
    pub boot: u64,
    pub serial: u64,
}

/// One try at a run, from its start. Each recovery begins another, so that what is left of an
/// earlier one can do no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    pub home: NodeId,
    pub boot: u64,
    pub serial: u64,
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}-{:x}", self.home.0, self.boot, self.serial)
    }
}

impl FromStr for RunId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let mut numbers = text.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let mut next = || numbers.next().flatten().ok_or(());
        let home = NodeId(next()?.try_into().map_err(drop)?);
        let id = RunId { home, boot: next()?, serial: next()? };
        if id.to_string() == text { Ok(id) } else { Err(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_id_has_one_spelling() {
        let id = RunId { home: NodeId(2), boot: 0xabc, serial: 17 };
        assert_eq!("2-abc-11".parse(), Ok(id));
        for other in ["", "2-abc", "2-abc-11-0", "02-abc-11", "2-ABC-11", "10000-abc-11"] {
            assert_eq!(other.parse::<RunId>(), Err(()), "{other}");
        }
    }
}
