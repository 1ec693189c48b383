//! A node begins calls for another home only while it has a lease from that home.
//!
//! The lease counts from when the node asked for it, by the node's clock. The home counts the same
//! length from when it answered, which is later. So once the home has waited that long for a node
//! that is frozen or cut off, the node begins nothing more, and the run can go on without it.
//!
//! A run in a database can go on without its home too. So the home's own calls for it need a lease
//! from the database, and no lease that the home grants for it outlasts that one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_proto::peer::MessageKind;
use levada_proto::{Epoch, NodeId, TermId};

use crate::actions::Action;
use crate::state::{Engine, Grantor, Held, Timer};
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
    /// Returns the lease for a new call, or None if it needs none.
    pub(crate) fn lease_from(&mut self, grantor @ (home, term): Grantor) -> Option<Lease> {
        if home == self.node() {
            return term.map(|term| self.leases.own_for(term));
        }
        let now = self.now;
        if let Some(held) = self.leases.held.get_mut(&grantor) {
            held.used_at = now;
            return Some(held.lease.clone());
        }
        let lease = Lease::default();
        let held = Held { lease: lease.clone(), since: now, used_at: now, renews_at: now };
        self.leases.held.insert(grantor, held);
        self.renew_lease(grantor);
        Some(lease)
    }

    pub(crate) fn renew_lease(&mut self, grantor @ (home, term): Grantor) {
        let Some(held) = self.leases.held.get_mut(&grantor) else { return };
        let has_calls = Arc::strong_count(&held.lease.0) > 1;
        if !has_calls && self.now >= held.used_at + IDLE {
            self.leases.held.remove(&grantor);
            return;
        }
        held.renews_at = self.now + RENEWAL;
        self.timers.insert((held.renews_at, Timer::Renew(grantor)));
        self.tell(home, MessageKind::Renew { asked_at: self.now, term });
    }

    pub(crate) fn grant_lease(&mut self, node: NodeId, asked_at: Time, term: Option<TermId>) {
        if self.links.is_up(node) {
            let left = |term| self.leases.own_for(term).until().saturating_sub(self.now);
            let length = term.map_or(LEASE, left).min(LEASE);
            self.leases.granted.insert(node, self.now + LEASE);
            let serial = self.leases.first_serials.get(&node).copied().unwrap_or(0);
            let first = Epoch { serial, ..self.next_epoch };
            self.tell(node, MessageKind::Renewed { asked_at, term, length, first });
        }
    }

    pub(crate) fn extend_lease(
        &mut self,
        asked_at: Time,
        term: Option<TermId>,
        length: Duration,
        first: Epoch,
    ) {
        // This node may have heard of an epoch before `first` late, from a third node.
        if self.liveness.rule_out_before(first) {
            self.drop_those_over();
        }
        let is_its = |held: &&Held| (held.since..=self.now).contains(&asked_at);
        if let Some(held) = self.leases.held.get(&(first.home, term)).filter(is_its) {
            extend(&held.lease, asked_at + length);
            self.actions.push_back(Action::LeaseExtended);
        }
    }

    /// Takes this node's lease from the database. A new term ends the lease of the one before.
    pub(crate) fn extend_own_lease(&mut self, term: TermId, until: Time) {
        if let Some((_, former)) = self.leases.own.take_if(|(latest, _)| *latest != term) {
            former.0.store(0, Relaxed);
        }
        extend(&self.leases.own.get_or_insert_with(|| (term, Lease::default())).1, until);
        self.actions.push_back(Action::LeaseExtended);
    }

    /// Ends the leases between this node and a lost one. No later lease between the two is good for
    /// the work of the earlier ones.
    pub(crate) fn end_leases(&mut self, node: NodeId) {
        self.leases.first_serials.insert(node, self.next_epoch.serial);
        for (grantor, held) in self.leases.held.extract_if(.., |(home, _), _| *home == node) {
            held.lease.0.store(0, Relaxed);
            self.timers.remove(&(held.renews_at, Timer::Renew(grantor)));
        }
    }
}

fn extend(lease: &Lease, until: Time) {
    lease.0.fetch_max(until.saturating_sub(MARGIN).as_micros() as u64, Relaxed);
}
