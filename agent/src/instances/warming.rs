//! Deployments that are waiting for their instances.

use levada_engine::CallId;
use levada_proto::Failure;
use tokio::sync::oneshot;

use super::PoolId;
use super::scaler::Scaler;

/// The error says which function could not start, and why.
pub(crate) type Reply = oneshot::Sender<Result<(), String>>;

#[derive(Default)]
pub(super) struct Warming(Vec<(Vec<PoolId>, Reply)>);

impl Warming {
    pub fn add(&mut self, pools: Vec<PoolId>, reply: Reply) {
        self.0.push((pools, reply));
    }

    /// Answers those whose pools are all warm.
    pub fn check(&mut self, scaler: &mut Scaler<CallId>) {
        let is_done = |(pools, _): &mut (Vec<PoolId>, Reply)| {
            pools.retain(|pool| !scaler.finish_warming(*pool));
            pools.is_empty()
        };
        self.0.extract_if(.., is_done).for_each(|(_, reply)| _ = reply.send(Ok(())));
    }

    pub fn fail(&mut self, pool: PoolId, failure: &Failure, scaler: &mut Scaler<CallId>) {
        for (pools, reply) in self.0.extract_if(.., |(pools, _)| pools.contains(&pool)) {
            pools.into_iter().for_each(|pool| scaler.abandon_warming(pool));
            let said = [Some(&failure.message), failure.trace.as_ref()].into_iter().flatten();
            _ = reply.send(Err(said.map(|text| text.trim_end()).collect::<Vec<_>>().join("\n")));
        }
    }
}
