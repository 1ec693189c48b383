//! Instances that run many calls at once. A cancelled call that outlasts its grace period cannot be
//! killed alone, so its instance retires: it gets no new call, and stops when the others have ended.

use std::collections::BTreeMap;

use levada_engine::Time;

use super::{Order, Scaler, Shared, State};
use crate::affinity::Queued;
use crate::ids::{InstanceId, PoolId};

impl<C> Shared<C> {
    fn len(&self) -> usize {
        self.running.len() + self.cancelled.len()
    }
}

impl<C: Queued> Scaler<C> {
    pub fn is_shared(&self, id: InstanceId) -> bool {
        self.shared.contains_key(&id)
    }

    /// Notes that the program of an instance that is starting takes one call at a time after all.
    pub fn cannot_share(&mut self, id: InstanceId) {
        if let Some(pool) = self.starting_pool(id) {
            self.pool(pool).settings.calls_at_once = 1;
        }
    }

    /// Gives queued calls to instances with room, filling one before the next. Returns false if the
    /// pool's instances are not shared.
    pub(super) fn share_out(&mut self, id: PoolId, now: Time) -> bool {
        let most = self.pool(id).settings.calls_at_once as usize;
        while most > 1
            && let pool = &self.pools[&id]
            && let Some(&call) = pool.queue.first()
        {
            let has_room = |(_, id): &&(Time, InstanceId)| {
                self.shared.get(id).is_some_and(|it| !it.is_retiring && it.len() < most)
            };
            let Some(&(_, instance)) = pool.busy.iter().rfind(has_room).or(pool.idle.last()) else {
                break;
            };
            self.pool(id).queue.remove(&call);
            self.change(instance, State::Sharing { since: now }, now);
            let empty = || Shared {
                running: BTreeMap::new(),
                cancelled: BTreeMap::new(),
                is_retiring: false,
            };
            self.shared.entry(instance).or_insert_with(empty).running.insert(call, now);
            self.orders.push_back(Order::Run(instance, call));
        }
        most > 1
    }

    /// Notes that an instance is done with a call. Returns the call, unless it was cancelled.
    pub fn release_shared(
        &mut self,
        id: InstanceId,
        call: C,
        was_answered: bool,
        now: Time,
    ) -> Option<C> {
        let (shared, pool) = (self.shared.get_mut(&id)?, self.instances[&id].pool);
        let began = shared.running.remove(&call);
        shared.cancelled.remove(&call);
        if shared.is_retiring {
            self.retire(id);
        } else if shared.len() == 0 {
            self.shared.remove(&id);
            self.change(id, State::Idle, now);
        }
        if let Some(began) = began.filter(|_| was_answered) {
            self.pool(pool).note_call(now.saturating_sub(began));
        }
        self.offer_room(pool, now);
        self.serve(pool, now);
        began.map(|_| call)
    }

    pub(super) fn cancel_shared(&mut self, id: InstanceId, call: C, now: Time) -> bool {
        let grace = self.pools[&self.instances[&id].pool].settings.grace;
        let Some(shared) = self.shared.get_mut(&id) else { return false };
        if shared.running.remove(&call).is_none() {
            return false;
        }
        shared.cancelled.insert(call, Some(now.saturating_add(grace)));
        self.orders.push_back(Order::Cancel(id, call));
        self.wake_by(now.saturating_add(grace));
        true
    }

    /// Takes an instance's calls from it, except the cancelled ones.
    pub fn take_shared(&mut self, id: InstanceId) -> Vec<C> {
        let running = self.shared.get_mut(&id).map(|shared| std::mem::take(&mut shared.running));
        running.unwrap_or_default().into_keys().collect()
    }

    /// Gives an instance no more calls, and stops it if it has none that is worth waiting for.
    pub fn retire(&mut self, id: InstanceId) {
        let is_needed = self.shared.get_mut(&id).is_some_and(|shared| {
            shared.is_retiring = true;
            !shared.running.is_empty() || shared.cancelled.values().any(Option::is_some)
        });
        if !is_needed {
            self.stop(id);
        }
    }

    pub(super) fn end_shared_graces(&mut self, now: Time) {
        for id in Vec::from_iter(self.shared.keys().copied()) {
            let graces =
                self.shared.get_mut(&id).into_iter().flat_map(|it| it.cancelled.values_mut());
            let (mut has_hung, mut next) = (false, None::<Time>);
            for grace in graces {
                has_hung |= grace.take_if(|end| *end <= now).is_some();
                next = next.into_iter().chain(*grace).min();
            }
            next.inspect(|next| self.wake_by(*next));
            if has_hung {
                self.retire(id);
            }
        }
    }
}
