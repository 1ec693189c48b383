//! Calls of functions that have a `rate`.
//!
//! One at a time is let into the scaler. It takes its turn only once it has an instance, so that a
//! cold start cannot bunch calls up, and the others hold no instance meanwhile.

use std::collections::BTreeSet;
use std::time::Duration;

use levada_engine::{CallId, Time};

use super::{InstanceId, Instances, Job, PoolId, Report};

/// How long before its turn a call may take an instance.
const LEAD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Gate {
    pub waiting: BTreeSet<CallId>,
    admitted: Option<CallId>,
    /// The instance that waits with it for its turn.
    holder: Option<InstanceId>,
    /// For one turn, which goes to whichever call is held when it comes.
    has_asked: bool,
    /// The next turn is still far off.
    is_shut: bool,
}

pub(crate) struct Opening {
    pool: PoolId,
    /// Or else only that the next is near.
    is_turn: bool,
}

impl Job {
    pub fn pool(&self) -> PoolId {
        PoolId::of(&self.version, self.call.function)
    }

    fn spacing(&self) -> Duration {
        self.version.workflow.functions[self.call.function].spacing.unwrap_or_default()
    }
}

impl Instances {
    pub(super) fn enqueue(&mut self, call: CallId, now: Time) {
        let job = &self.jobs[&call];
        let pool = job.pool();
        if !job.call.may_begin(now) {
            self.leave_gate(pool, call, now);
            return self.lapsed.push(call);
        }
        let Some(gate) = self.gates.get_mut(&pool) else {
            return self.scaler.submit(pool, call, now);
        };
        if gate.admitted == Some(call) {
            (gate.admitted, gate.holder) = (None, None);
        }
        gate.waiting.insert(call);
        self.admit(pool, now);
    }

    /// False if the call needs no turn.
    pub(super) fn hold_for_turn(&mut self, id: InstanceId, call: CallId) -> bool {
        let Some(job) = self.jobs.get(&call) else { return false };
        let Some(gate) = self.gates.get_mut(&job.pool()) else { return false };
        gate.holder = Some(id);
        if !std::mem::replace(&mut gate.has_asked, true) {
            let (site, workflow) = (self.site.clone(), job.version.workflow.clone());
            let (pool, function, spacing) = (job.pool(), job.call.function, job.spacing());
            tokio::spawn(async move {
                site.rates
                    .wait_for_turn(&workflow.name, &workflow.functions[function].name, spacing)
                    .await;
                (site.report)(id, Report::Gate(Opening { pool, is_turn: true }));
            });
        }
        true
    }

    pub(super) fn open_gate(&mut self, Opening { pool, is_turn }: Opening, now: Time) {
        let Some(gate) = self.gates.get_mut(&pool) else { return };
        if !is_turn {
            gate.is_shut = false;
            return self.admit(pool, now);
        }
        gate.has_asked = false;
        let Some((id, call)) = gate.holder.take().zip(gate.admitted) else { return };
        gate.admitted = None;
        if let Some(pause) = self.jobs[&call].spacing().checked_sub(LEAD) {
            gate.is_shut = true;
            let site = self.site.clone();
            tokio::spawn(async move {
                tokio::time::sleep(pause).await;
                (site.report)(id, Report::Gate(Opening { pool, is_turn: false }));
            });
        }
        self.deliver(id, call, now);
        self.admit(pool, now);
    }

    /// Gives the instance that was held for it.
    pub(super) fn leave_gate(
        &mut self,
        pool: PoolId,
        call: CallId,
        now: Time,
    ) -> Option<InstanceId> {
        let gate = self.gates.get_mut(&pool)?;
        gate.waiting.remove(&call);
        let holder =
            gate.admitted.take_if(|admitted| *admitted == call).and_then(|_| gate.holder.take());
        self.admit(pool, now);
        holder
    }

    fn admit(&mut self, pool: PoolId, now: Time) {
        if let Some(gate) =
            self.gates.get_mut(&pool).filter(|gate| gate.admitted.is_none() && !gate.is_shut)
        {
            gate.admitted = gate.waiting.pop_first();
            gate.admitted.inspect(|call| self.scaler.submit(pool, *call, now));
        }
    }
}
