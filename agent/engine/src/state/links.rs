//! Which nodes are connected, and which of their messages have been seen.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::peer::Sequence;
use levada_proto::{NodeId, ShardId};

pub(crate) struct Links {
    shard: ShardId,
    boot: u64,
    by_node: BTreeMap<NodeId, Link>,
}

#[derive(Default)]
struct Link {
    is_up: bool,
    losses: u32,
    sent: u64,
    /// The next message expected. Every earlier one has been seen, or was given up by its sender.
    awaited: Sequence,
    /// The serials after `awaited` that have been seen.
    early: BTreeSet<u64>,
}

impl Links {
    pub fn new(shard: ShardId, boot: u64) -> Self {
        Self { shard, boot, by_node: BTreeMap::new() }
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.by_node.get(&node).is_some_and(|link| link.is_up)
    }

    pub fn up(&self) -> Vec<NodeId> {
        self.by_node.iter().filter(|(_, link)| link.is_up).map(|(node, _)| *node).collect()
    }

    /// Marks the link to a node as up or down. Returns false if it was so already.
    pub fn set_up(&mut self, node: NodeId, is_up: bool) -> bool {
        let link = self.by_node.entry(node).or_default();
        let changes = std::mem::replace(&mut link.is_up, is_up) != is_up;
        if changes && !is_up {
            (link.losses, link.sent) = (link.losses + 1, 0);
        }
        changes
    }

    /// Returns the sequence number for the next message to a node, or None if its link is down.
    pub fn sequence(&mut self, to: NodeId) -> Option<Sequence> {
        let link = self.by_node.get_mut(&to).filter(|link| link.is_up)?;
        link.sent += 1;
        Some(Sequence { shard: self.shard, link: (self.boot, link.losses), serial: link.sent - 1 })
    }

    /// Marks a message as seen. Returns false if it is a duplicate, or from an earlier connection.
    pub fn is_first_copy(&mut self, from: NodeId, sequence: Sequence) -> bool {
        let Link { awaited, early, .. } = self.by_node.entry(from).or_default();
        if sequence.link > awaited.link {
            *awaited = Sequence { serial: 0, ..sequence };
            early.clear();
        }
        if sequence.link < awaited.link || sequence.serial < awaited.serial {
            return false;
        }
        if sequence.serial > awaited.serial {
            return early.insert(sequence.serial);
        }
        awaited.serial += 1;
        while early.remove(&awaited.serial) {
            awaited.serial += 1;
        }
        true
    }
}
