//! Gives each device to one instance at a time, and has functions take turns with scarce ones.

use std::time::Duration;

use levada_engine::Time;

use super::{EVICTABLE_AFTER, Scaler, State};
use crate::affinity::Queued;
use crate::ids::{DeviceId, InstanceId, PoolId};
use crate::pool::Pool;

/// A function that has work keeps its last devices from another for this many times its own start,
/// so that taking turns costs little beside the work.
const STARTS_A_TURN: u32 = 5;

impl<C: Queued> Scaler<C> {
    pub fn add_devices(&mut self, devices: impl IntoIterator<Item = DeviceId>) {
        for DeviceId { kind, number } in devices {
            self.free_devices.entry(kind).or_default().insert(number);
        }
    }

    pub fn devices_of(&self, id: InstanceId) -> Vec<DeviceId> {
        self.instances.get(&id).map(|instance| instance.devices.clone()).unwrap_or_default()
    }

    /// Returns for how many instances of a pool there are free devices.
    pub(super) fn device_room(&self, id: PoolId) -> u32 {
        let wanted = self.pools[&id].settings.devices.iter();
        wanted.map(|(kind, count)| self.free_count(kind) / count).min().unwrap_or(u32::MAX)
    }

    /// True if a new instance of the pool may have its devices. Functions that have no instance get
    /// theirs first, in the order in which they asked, and then those that have the fewest.
    pub(super) fn has_devices(&self, id: PoolId) -> bool {
        let own = &self.pools[&id];
        let asked_at = own.refused_since.filter(|_| own.lacks_first_instance());
        let is_ahead = |other_id: &PoolId| {
            let other = self.pools.get(other_id).filter(|it| it.has_demand() && competes(own, it));
            match other.and_then(|other| Some((other.size(), other.refused_since?))) {
                Some((0, since)) => asked_at.is_none_or(|own| since < own),
                Some((size, _)) => size < own.size() && self.device_room(*other_id) > 0,
                None => false,
            }
        };
        own.settings.devices.is_empty()
            || self.device_room(id) > 0 && !self.growing.iter().any(is_ahead)
    }

    pub(super) fn take_devices(&mut self, id: PoolId) -> Vec<DeviceId> {
        let mut taken = Vec::new();
        for (kind, count) in &self.pools[&id].settings.devices {
            let free = self.free_devices.get_mut(kind).expect("`has_devices` was true");
            let numbers = std::iter::from_fn(|| free.pop_first()).take(*count as usize);
            taken.extend(numbers.map(|number| DeviceId { kind: kind.clone(), number }));
        }
        taken
    }

    /// Stops an instance whose devices a pool should have, unless enough are about to be free.
    pub(super) fn free_devices_for(&mut self, id: PoolId, waited: Duration, now: Time) {
        let needy = &self.pools[&id];
        let stopping = self.instances.values().filter(|it| matches!(it.state, State::Stopping));
        let coming = Vec::from_iter(stopping.flat_map(|instance| &instance.devices));
        let missing = |kind: &String| {
            let soon =
                self.free_count(kind) + coming.iter().filter(|it| it.kind == *kind).count() as u32;
            needy.settings.devices.get(kind).map_or(0, |wanted| wanted.saturating_sub(soon))
        };
        let others = self.instances.iter().filter(|(_, instance)| instance.pool != id);
        let holders =
            others.filter(|(_, it)| it.devices.iter().any(|device| missing(&device.kind) > 0));
        let victims = holders.filter_map(|(victim, instance)| {
            let pool = &self.pools[&instance.pool];
            let idle_since = pool.idle.iter().find(|idle| idle.1 == *victim).map(|idle| idle.0);
            let is_unused = idle_since.is_some_and(|since| now >= since + EVICTABLE_AFTER);
            let turn = (pool.start_time.unwrap_or_default() * STARTS_A_TURN).max(EVICTABLE_AFTER);
            let is_ahead = pool.has_spare() && pool.size() > needy.size() + 1;
            // Devices are not kept for a further instance, so it must get them all at once.
            let is_enough =
                needy.settings.devices.keys().all(|kind| {
                    missing(kind) <= pool.settings.devices.get(kind).copied().unwrap_or(0)
                });
            let is_fair = match needy.lacks_first_instance() {
                true => is_unused || is_ahead || now.saturating_sub(instance.ready_at) >= turn,
                false => {
                    let patience = if pool.size() > 1 { EVICTABLE_AFTER } else { turn };
                    let is_left = idle_since.is_some_and(|since| now >= since + patience);
                    is_enough && (is_ahead || is_left && pool.has_spare())
                }
            };
            let can_stop = idle_since.is_some() || self.is_shared(*victim);
            let rank = (!pool.has_spare(), !is_unused, pool.size() == 1, idle_since.is_none());
            (is_fair && can_stop && needy.has_demand()).then_some((rank, *victim))
        });
        match victims.min() {
            Some((_, victim)) => self.give_way(victim, waited),
            // A turn ends with no event, and a device should not idle until the next second's tick.
            None if needy.lacks_first_instance() => self.wake_by(now + EVICTABLE_AFTER / 8),
            None => {}
        }
    }

    fn free_count(&self, kind: &str) -> u32 {
        self.free_devices.get(kind).map_or(0, |free| free.len() as u32)
    }
}

/// True if the two pools use devices of one kind.
pub(super) fn competes<C>(one: &Pool<C>, other: &Pool<C>) -> bool {
    one.settings.devices.keys().any(|kind| other.settings.devices.contains_key(kind))
}
