//! Which instances give way to those that are paused for lack of memory.

use levada_engine::Time;

use super::room::PATIENCE;
use super::{Instance, Scaler, State};
use crate::affinity::Queued;
use crate::ids::InstanceId;

impl<C: Queued> Scaler<C> {
    /// Frees memory for the paused instances, by one instance at a time. No pool grows meanwhile.
    /// Functions keep their last and their promised instances, and get their first, while running
    /// calls may still free the memory.
    pub(super) fn serve_paused(&mut self, now: Time) {
        let is_last_resort = self.is_last_resort(now);
        let rank = |(id, instance): (&InstanceId, &Instance<C>)| {
            let (pool, is_paused) = (&self.pools[&instance.pool], self.is_paused(*id));
            let is_idle = match instance.state {
                State::Idle => true,
                State::Sharing { .. } => false,
                _ => return None,
            };
            let is_spare = pool.has_spare() && pool.size() > 1;
            let rank = (is_paused, pool.has_spare(), is_spare, is_idle, instance.limit_bytes, *id);
            (is_paused || is_spare || is_last_resort).then_some(rank)
        };
        let victim = self.instances.iter().filter_map(rank).max();
        if let Some((.., id)) = victim.filter(|_| self.holdings.ending.slots == 0) {
            self.retire(id);
        }
        if !is_last_resort {
            self.start_first_instances(now);
        }
    }

    /// True if no call is running that could free memory. It is also true if an instance has been
    /// paused for long, and could go on if all gave way but the calls that have run for as long.
    fn is_last_resort(&self, now: Time) -> bool {
        let others = || self.instances.iter().filter(|(id, _)| !self.is_paused(**id));
        if others().all(|(_, it)| matches!(it.state, State::Idle | State::Stopping)) {
            return true;
        }
        let Some((id, &since)) = self.paused.iter().min_by_key(|(_, since)| **since) else {
            return false;
        };
        if now < since + PATIENCE {
            return false;
        }
        let stays = |(id, instance): &(&InstanceId, &Instance<C>)| match instance.state {
            State::Starting => false,
            _ if self.is_paused(**id) => true,
            State::Busy { since: given, .. } | State::Sharing { since: given } => {
                self.began(**id, given) + (now - since) / 2 < now
            }
            _ => false,
        };
        let staying = self.instances.iter().filter(|it| it.0 != id).filter(stays);
        let wanted_bytes = self.pools[&self.instances[id].pool].settings.memory_bytes;
        self.holdings.fits(staying.map(|it| it.1.limit_bytes).sum::<u64>() + wanted_bytes)
    }
}
