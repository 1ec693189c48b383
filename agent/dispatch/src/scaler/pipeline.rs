//! Quick calls are pipelined: an instance gets several, and goes from one to the next without
//! waiting for the agent. It gives them back if the one that it is running turns out slow.

use std::time::Duration;

use levada_engine::Time;

use super::{Instance, Order, Pipelined, Scaler, State};
use crate::ids::{InstanceId, PoolId};
use crate::interface::{PIPELINE_DEPTH, PIPELINE_PATIENCE};

/// The most work that waits in one instance, by its function's usual time. Up to here, waiting is
/// about as quick as waking another instance, and takes far less of the cores.
const PIPELINED_WORK: Duration = Duration::from_micros(250);

impl<C: Copy + Ord> Scaler<C> {
    /// Gives queued calls to busy instances. Returns true if that leaves none in the queue.
    pub(super) fn fill_pipelines(&mut self, id: PoolId, now: Time) -> bool {
        // An instance that is never idle could not give way to another function.
        let may = !self.may_have_to_give_way(id);
        let pool = self.pools.get_mut(&id).expect("it is being served");
        let may = may && pool.settings.pipelines && !pool.queue.is_empty();
        let Some(usual) = pool.call_time.recent().filter(|_| may) else {
            return pool.queue.is_empty();
        };
        let most =
            (PIPELINE_DEPTH - 1).min((PIPELINED_WORK.as_secs_f64() / usual.as_secs_f64()) as usize);
        let fresh = pool.busy.iter().rev().take_while(|(at, _)| now < *at + PIPELINE_PATIENCE / 2);
        for &(_, instance) in fresh.take_while(|_| most > 0) {
            if !matches!(self.instances[&instance].state, State::Busy { call: Some(_), .. }) {
                continue;
            }
            let pipeline = self.pipelines.entry(instance).or_default();
            while pipeline.len() < most {
                let Some(call) = pool.queue.pop_first() else { return true };
                pipeline.push_back(Pipelined { call, is_cancelled: false });
                self.orders.push_back(Order::Pipeline(instance, call));
            }
        }
        pool.queue.is_empty()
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
