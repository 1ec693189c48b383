//! Quick calls are pipelined: an instance gets several, and goes from one to the next without
//! waiting for the agent. It gives them back if the one that it is running turns out slow.

use std::time::Duration;

use levada_engine::Time;

use super::{Instance, Order, Pipelined, Scaler, State};
use crate::affinity::Queued;
use crate::ids::{InstanceId, PoolId};
use crate::interface::{PIPELINE_DEPTH, PIPELINE_PATIENCE};
use crate::pool::Pool;

/// The most work that waits in one instance, by its function's usual time. Up to here, waiting is
/// about as quick as waking another instance, and takes far less of the cores.
const PIPELINED_WORK: Duration = Duration::from_micros(250);

impl<C: Queued> Scaler<C> {
    /// Returns how many calls may wait in each of a pool's instances.
    pub(super) fn pipeline_length(&self, id: PoolId) -> usize {
        let pool = &self.pools[&id];
        // An instance that is never idle could not give way to another function.
        let may = pool.settings.pipelines && !self.may_have_to_give_way(id);
        let usual = pool.call_time.recent().filter(|_| may);
        let fitting = usual.map_or(0, |usual| PIPELINED_WORK.div_duration_f64(usual) as usize);
        fitting.min(PIPELINE_DEPTH - 1)
    }

    /// Lists the busy instances that can take another call, the latest to begin one first.
    pub(super) fn pipelines_with_room(
        &self,
        pool: &Pool<C>,
        length: usize,
        now: Time,
    ) -> impl Iterator<Item = InstanceId> {
        let is_fresh = move |busy: &&(Time, _)| length > 0 && now < busy.0 + PIPELINE_PATIENCE / 2;
        pool.busy.iter().rev().take_while(is_fresh).map(|busy| busy.1).filter(move |id| {
            matches!(self.instances[id].state, State::Busy { call: Some(_), .. })
                && self.pipelines.get(id).map_or(0, |calls| calls.len()) < length
        })
    }

    /// Gives a call to a busy instance.
    pub(super) fn pipeline(&mut self, id: InstanceId, call: C) {
        self.pipelines.entry(id).or_default().push_back(Pipelined { call, is_cancelled: false });
        self.orders.push_back(Order::Pipeline(id, call));
    }

    /// Moves an instance on to its next pipelined call, even one that has been cancelled.
    pub(super) fn advance_pipeline(&mut self, id: InstanceId, now: Time) -> Option<State<C>> {
        let Pipelined { call, is_cancelled } = self.pipelines.get_mut(&id)?.pop_front()?;
        match is_cancelled {
            false => self.orders.push_back(Order::Begin(call)),
            true => self.begin_grace(id, call, now, now),
        }
        Some(State::Busy { since: now, call: (!is_cancelled).then_some(call) })
    }

    /// Takes back pipelined calls that the instance has not begun, and never will.
    pub fn given_back(&mut self, id: InstanceId, calls: &[C], now: Time) {
        let Some((pipeline, &Instance { pool, .. })) =
            self.pipelines.get_mut(&id).zip(self.instances.get(&id))
        else {
            return;
        };
        let returned;
        (returned, *pipeline) = pipeline.drain(..).partition(|it| calls.contains(&it.call));
        self.queue_again(pool, returned.into_iter());
        self.serve(pool, now);
    }

    pub(super) fn has_pipelined(&self, id: InstanceId) -> bool {
        self.pipelines.get(&id).is_some_and(|calls| !calls.is_empty())
    }

    /// Puts pipelined calls back in the queue, except cancelled ones.
    pub(super) fn queue_again(&mut self, pool: PoolId, calls: impl Iterator<Item = Pipelined<C>>) {
        self.pool(pool).queue.extend(calls.filter(|it| !it.is_cancelled).map(|it| it.call));
    }
}
