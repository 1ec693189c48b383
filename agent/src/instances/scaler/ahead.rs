//! Quick calls are given to an instance ahead of time, so that it goes from one to the next
//! without waiting for the agent. They come back if the one that it is running turns out slow.

use std::hash::Hash;
use std::time::Duration;

use levada_engine::Time;

use super::super::desk::DEPTH;
use super::{Instance, InstanceId, Order, PoolId, Scaler, Spot, State};

/// The most work that waits in one instance, by its function's usual time. Up to here, waiting is
/// about as quick as waking another instance, and takes far less of the cores.
const AHEAD_WORK: Duration = Duration::from_micros(250);
/// A call that has waited this long in an instance is given back.
pub const AHEAD_PATIENCE: Duration = Duration::from_millis(2);

impl<C: Copy + Ord + Hash> Scaler<C> {
    /// True if that leaves no call in the queue.
    pub(super) fn give_ahead(&mut self, id: PoolId, now: Time) -> bool {
        let pool = self.pools.get_mut(&id).expect("it is being served");
        // An instance that is never idle could not give way to another function.
        let may = pool.settings.takes_ahead && self.hungry.is_empty() && !pool.queue.is_empty();
        let Some(usual) = pool.call_time.recent().filter(|_| may) else {
            return pool.queue.is_empty();
        };
        let most = (DEPTH - 1).min((AHEAD_WORK.as_secs_f64() / usual.as_secs_f64()) as usize);
        let fresh = pool.busy.iter().rev().take_while(|(at, _)| now < *at + AHEAD_PATIENCE / 2);
        for &(_, instance) in fresh.take_while(|_| most > 0) {
            if !matches!(self.instances[&instance].state, State::Busy { call: Some(_), .. }) {
                continue;
            }
            let ahead = self.ahead.entry(instance).or_default();
            while ahead.len() < most {
                let Some(call) = pool.queue.pop_first() else { return true };
                ahead.push_back(call);
                self.calls.insert(call, Spot::Ahead(instance));
                self.orders.push_back(Order::Ahead(instance, call));
            }
        }
        pool.queue.is_empty()
    }

    /// The instance goes on to its next call, if it has one, even if that has been cancelled.
    pub(super) fn go_on(&mut self, id: InstanceId, now: Time) -> Option<State<C>> {
        let call = self.ahead.get_mut(&id)?.pop_front()?;
        let call = self.calls.get_mut(&call).map(|spot| (*spot = Spot::Running(id), call).1);
        match call {
            Some(call) => self.orders.push_back(Order::Begin(call)),
            None => self.begin_grace(id, now, now),
        }
        Some(State::Busy { since: now, call })
    }

    /// It has not begun these, and will not.
    pub fn given_back(&mut self, id: InstanceId, calls: &[C], now: Time) {
        let Some((ahead, &Instance { pool, .. })) =
            self.ahead.get_mut(&id).zip(self.instances.get(&id))
        else {
            return;
        };
        ahead.retain(|call| !calls.contains(call));
        self.queue_again(pool, calls.iter().copied());
        self.serve(pool, now);
    }

    pub(super) fn holds_ahead(&self, id: InstanceId) -> bool {
        self.ahead.get(&id).is_some_and(|calls| !calls.is_empty())
    }

    /// But for those that have been cancelled.
    pub(super) fn queue_again(&mut self, pool: PoolId, calls: impl Iterator<Item = C>) {
        for call in calls {
            if let Some(spot @ Spot::Ahead(_)) = self.calls.get_mut(&call) {
                *spot = Spot::Queued(pool);
                self.pool(pool).queue.insert(call);
            }
        }
    }
}
