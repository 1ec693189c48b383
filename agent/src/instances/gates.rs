//! Calls of functions that have a `rate`.
//!
//! One at a time is let into the scaler. It takes its turn only once it has an instance, so that a
//! cold start cannot bunch calls up, and the others hold no instance meanwhile.

use std::collections::BTreeSet;

use levada_engine::{CallId, Time};

use super::{InstanceId, Instances, Job, PoolId, Report};

#[derive(Default)]
pub(super) struct Gate {
    pub waiting: BTreeSet<CallId>,
    admitted: Option<CallId>,
    /// The instance that waits with it for its turn.
    holder: Option<InstanceId>,
}

impl Job {
    pub fn pool(&self) -> PoolId {
        PoolId::of(&self.version, self.call.function)
    }
}

impl Instances {
    pub(super) fn enqueue(&mut self, call: CallId, now: Time) {
        let pool = self.jobs[&call].pool();
        if let Some(gate) = self.gates.get_mut(&pool) {
            if *gate.admitted.get_or_insert(call) != call {
                gate.waiting.insert(call);
                return;
            }
            gate.holder = None;
        }
        self.scaler.submit(pool, call, now);
    }

    /// False if the call needs no turn.
    pub(super) fn hold_for_turn(&mut self, id: InstanceId, call: CallId) -> bool {
        let Some(job) = self.jobs.get(&call) else { return false };
        let Some(gate) = self.gates.get_mut(&job.pool()) else { return false };
        gate.holder = Some(id);
        let (site, workflow, function) =
            (self.site.clone(), job.version.workflow.clone(), job.call.function);
        tokio::spawn(async move {
            let function = &workflow.functions[function];
            site.rates
                .wait_for_turn(&workflow.name, &function.name, function.spacing.unwrap_or_default())
                .await;
            (site.report)(id, Report::Turn(call));
        });
        true
    }

    pub(super) fn take_turn(&mut self, id: InstanceId, call: CallId, now: Time) {
        let Some(pool) = self.jobs.get(&call).map(Job::pool) else { return };
        if self
            .gates
            .get(&pool)
            .is_some_and(|gate| (gate.admitted, gate.holder) == (Some(call), Some(id)))
        {
            self.deliver(id, call, now);
            self.leave_gate(pool, call, now);
        }
    }

    /// Gives the instance that was held for it.
    pub(super) fn leave_gate(
        &mut self,
        pool: PoolId,
        call: CallId,
        now: Time,
    ) -> Option<InstanceId> {
        let gate = self.gates.get_mut(&pool)?;
        if gate.admitted != Some(call) {
            gate.waiting.remove(&call);
            return None;
        }
        gate.admitted = gate.waiting.pop_first();
        gate.admitted.inspect(|next| self.scaler.submit(pool, *next, now));
        gate.holder.take()
    }
}
