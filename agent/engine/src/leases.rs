//! A node begins calls for another home only while it has a lease from that home.
//!
//! The lease counts from when the node asked for it, by the node's clock. The home counts the same
//! length from when it answered, which is later. So once the home has waited that long for a node
//! that is frozen or cut off, the node begins nothing more, and the run can go on without it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_proto::peer::MessageKind;
use levada_proto::{Epoch, NodeId};

use crate::actions::Action;
use crate::state::{Engine, Held, Timer};
use crate::types::{Lease, Time};

/// The length of a lease. It is shorter than the silence after which a node is lost, so that such a
/// loss needs no further wait.
pub const LEASE: Duration = Duration::from_secs(2);
/// How much sooner the holder ends its lease. This allows for clocks that run at different rates,
/// and for the time from an instance's check to its function.
const MARGIN: Duration = Duration::from_millis(100);
const RENEWAL: Duration = Duration::from_millis(400);
/// A lease that no call has used for this long is left to run out.
const IDLE: Duration = Duration::from_secs(10);

impl Engine {
    /// Returns the lease for a new call, or None if `home` is this node.
    pub(crate) fn lease_from(&mut self, home: NodeId) -> Option<Lease> {
        if home == self.node() {
            return None;
        }
        let now = self.now;
        if let Some(held) = self.leases.held.get_mut(&home) {
            held.used_at = now;
            return Some(held.lease.clone());
        }
        let lease = Lease::default();
        let held = Held { lease: lease.clone(), since: now, used_at: now, renews_at: now };
        self.leases.held.insert(home, held);
        self.renew_lease(home);
        Some(lease)
    }

    pub(crate) fn renew_lease(&mut self, home: NodeId) {
        let Some(held) = self.leases.held.get_mut(&home) else { return };
        let has_calls = Arc::strong_count(&held.lease.0) > 1;
        if !has_calls && self.now >= held.used_at + IDLE {
            self.leases.held.remove(&home);
            return;
        }
        held.renews_at = self.now + RENEWAL;
        self.timers.insert((held.renews_at, Timer::Renew(home)));
        self.tell(home, MessageKind::Renew { asked_at: self.now });
    }

    pub(crate) fn grant_lease(&mut self, node: NodeId, asked_at: Time) {
        if self.links.is_up(node) {
            self.leases.granted.insert(node, self.now + LEASE);
            let serial = self.leases.first_serials.get(&node).copied().unwrap_or(0);
            self.tell(
                node,
                MessageKind::Renewed { asked_at, first: Epoch { serial, ..self.next_epoch } },
            );
        }
    }

    pub(crate) fn extend_lease(&mut self, asked_at: Time, first: Epoch) {
        // This node may have heard of an epoch before `first` late, from a third node.
        if self.liveness.rule_out_before(first) {
            self.drop_those_over();
        }
        let home = first.home;
        let is_its = |held: &&Held| (held.since..=self.now).contains(&asked_at);
        if let Some(held) = self.leases.held.get(&home).filter(is_its) {
            held.lease.0.fetch_max((asked_at + LEASE - MARGIN).as_micros() as u64, Relaxed);
            self.actions.push_back(Action::LeaseExtended);
        }
    }

    /// Ends the leases between this node and a lost one. No later lease between the two is good for
    /// the work of the earlier ones.
    pub(crate) fn end_leases(&mut self, node: NodeId) {
        self.leases.first_serials.insert(node, self.next_epoch.serial);
        if let Some(held) = self.leases.held.remove(&node) {
            held.lease.0.store(0, Relaxed);
            self.timers.remove(&(held.renews_at, Timer::Renew(node)));
        }
    }
}
