//! How instances, pools, versions and devices are named.

use std::sync::Arc;

use levada_proto::PlanId;
use levada_workflow::Workflow;

/// A version of a workflow, as the caller has loaded it. Effects hand it back to the caller.
pub trait Version {
    /// Returns a number that no other version in this process has.
    fn number(&self) -> u32;

    /// Returns the id of the plan for its runs once it is no longer active.
    fn plan_at_home(&self) -> PlanId;

    fn workflow(&self) -> &Arc<Workflow>;

    /// Returns true if an instance of that function can hold calls behind the one that it runs.
    fn can_pipeline(&self, function: usize) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InstanceId(pub u64);

/// Names one function of one version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub(crate) u64);

impl PoolId {
    pub fn of(version: &impl Version, function: usize) -> Self {
        Self(u64::from(version.number()) << 32 | function as u64)
    }

    /// Returns the version's number and the function's index.
    pub(crate) fn split(self) -> (u32, usize) {
        ((self.0 >> 32) as u32, self.0 as u32 as usize)
    }
}

/// Names one of a node's devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId {
    pub kind: String,
    /// Its place in the node's list of that kind.
    pub number: u32,
}
