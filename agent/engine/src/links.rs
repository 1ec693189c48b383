//! Which nodes are connected, and which of their messages have been seen.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::NodeId;
use levada_proto::peer::Stamp;

pub(crate) struct Links {
    boot: u64,
    by_node: BTreeMap<NodeId, Link>,
}

#[derive(Default)]
struct Link {
    is_up: bool,
    losses: u32,
    sent: u64,
    /// Every message before this one has been seen, or was given up by its sender.
    awaited: Stamp,
    /// Later serials that have been seen.
    early: BTreeSet<u64>,
}

impl Links {
    pub fn new(boot: u64) -> Self {
        Self { boot, by_node: BTreeMap::new() }
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.by_node.get(&node).is_some_and(|link| link.is_up)
    }

    pub fn up(&self) -> Vec<NodeId> {
        self.by_node.iter().filter(|(_, link)| link.is_up).map(|(node, _)| *node).collect()
    }

    /// False if it was so already.
    pub fn set_up(&mut self, node: NodeId, is_up: bool) -> bool {
        let link = self.by_node.entry(node).or_default();
        let changes = std::mem::replace(&mut link.is_up, is_up) != is_up;
        if changes && !is_up {
            (link.losses, link.sent) = (link.losses + 1, 0);
        }
        changes
    }

    /// For the next message to a node that is up.
    pub fn stamp(&mut self, to: NodeId) -> Option<Stamp> {
        let link = self.by_node.get_mut(&to).filter(|link| link.is_up)?;
        link.sent += 1;
        Some(Stamp { link: (self.boot, link.losses), serial: link.sent - 1 })
    }

    pub fn is_news(&mut self, from: NodeId, stamp: Stamp) -> bool {
        let Link { awaited, early, .. } = self.by_node.entry(from).or_default();
        if stamp.link > awaited.link {
            *awaited = Stamp { link: stamp.link, serial: 0 };
            early.clear();
        }
        if stamp.link < awaited.link || stamp.serial < awaited.serial {
            return false;
        }
        if stamp.serial > awaited.serial {
            return early.insert(stamp.serial);
        }
        awaited.serial += 1;
        while early.remove(&awaited.serial) {
            awaited.serial += 1;
        }
        true
    }
}
