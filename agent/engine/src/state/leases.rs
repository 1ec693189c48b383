//! The leases that this node holds, and those that it has granted.

use std::collections::BTreeMap;

use levada_proto::{NodeId, TermId};

use crate::types::{Lease, Time};

/// A home, and its term if the lease is for its runs in the database.
pub(crate) type Grantor = (NodeId, Option<TermId>);

#[derive(Default)]
pub(crate) struct Leases {
    /// The leases that this node keeps renewing.
    pub held: BTreeMap<Grantor, Held>,
    /// This node's own latest term, with its lease from the database.
    pub own: Option<(TermId, Lease)>,
    /// The time at which the latest lease granted to each other node runs out.
    pub granted: BTreeMap<NodeId, Time>,
    /// For each node, the serial of the first epoch that began here after that node was last lost.
    pub first_serials: BTreeMap<NodeId, u64>,
}

impl Leases {
    pub fn granted_until(&self, node: NodeId) -> Time {
        self.granted.get(&node).copied().unwrap_or_default()
    }

    /// Returns this node's lease for a term. That of an earlier term has run out for good.
    pub fn own_for(&self, term: TermId) -> Lease {
        let own = self.own.as_ref().filter(|(latest, _)| *latest == term);
        own.map(|(_, lease)| lease.clone()).unwrap_or_default()
    }

    /// Returns the number of held leases, each of which has a timer.
    pub fn count(&self) -> usize {
        self.held.len()
    }
}

pub(crate) struct Held {
    pub lease: Lease,
    /// When the lease was first requested. An answer to an earlier request belongs to an earlier
    /// lease.
    pub since: Time,
    pub used_at: Time,
    pub renews_at: Time,
}
