//! New plans that are waiting for their instances.

use levada_engine::CallId;
use levada_proto::PlanId;

use crate::ids::PoolId;
use crate::scaler::Scaler;

/// Each plan, with its pools that are not warm yet.
#[derive(Default)]
pub(crate) struct Warming(Vec<(PlanId, Vec<PoolId>)>);

impl Warming {
    pub fn add(&mut self, plan: PlanId, pools: Vec<PoolId>) {
        self.0.push((plan, pools));
    }

    /// Removes and returns the plans whose pools are all warm.
    pub fn take_warm(&mut self, scaler: &mut Scaler<CallId>) -> Vec<PlanId> {
        let is_done = |(_, pools): &mut (PlanId, Vec<PoolId>)| {
            pools.retain(|pool| !scaler.finish_warming(*pool));
            pools.is_empty()
        };
        self.0.extract_if(.., is_done).map(|(plan, _)| plan).collect()
    }

    /// Removes and returns the plans that wait for a pool which cannot start.
    pub fn take_failed(&mut self, pool: PoolId, scaler: &mut Scaler<CallId>) -> Vec<PlanId> {
        let abandon = |(plan, pools): (PlanId, Vec<PoolId>)| {
            pools.into_iter().for_each(|pool| scaler.abandon_warming(pool));
            plan
        };
        self.0.extract_if(.., |(_, pools)| pools.contains(&pool)).map(abandon).collect()
    }
}
