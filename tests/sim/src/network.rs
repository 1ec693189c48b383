//! Connections between nodes. Each end notices a break in its own time, and messages overtake each
//! other, come twice, and come after their connection has broken.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use levada_engine::Event;
use levada_proto::NodeId;
use levada_proto::peer::Message;

use crate::world::World;

/// A node, and its peer.
type End = (NodeId, NodeId);

#[derive(Default)]
pub(crate) struct Network {
    connections: u64,
    /// The working connection of each pair of nodes, by its lower end.
    open: BTreeMap<End, u64>,
    /// The connection that each end believes to work.
    believed: BTreeMap<End, u64>,
    pub cut: BTreeSet<End>,
}

pub(crate) fn lower((a, b): End) -> End {
    (a.min(b), a.max(b))
}

impl World {
    pub async fn keep_connecting(self: Arc<Self>) {
        loop {
            let answers = |node| self.agent(node).is_some_and(|agent| !agent.is_frozen());
            for pair in self.pairs().filter(|(a, b)| answers(*a) && answers(*b)) {
                let network = &mut *self.network.lock();
                if !network.open.contains_key(&pair) && !network.cut.contains(&pair) {
                    network.connections += 1;
                    let connection = network.connections;
                    network.open.insert(pair, connection);
                    for end in [pair, (pair.1, pair.0)] {
                        self.later(self.delay(6), move |world| world.attach(end, connection));
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    pub fn break_link(self: &Arc<Self>, pair: End) {
        let Some(connection) = self.network.lock().open.remove(&lower(pair)) else { return };
        self.note_trouble(Duration::ZERO);
        for end in [pair, (pair.1, pair.0)] {
            self.later(self.delay(13), move |world| {
                if world.network.lock().believed.get(&end) == Some(&connection) {
                    world.network.lock().believed.remove(&end);
                    world.deliver(end.0, Event::NodeLost(end.1));
                }
            });
        }
    }

    pub fn unplug(self: &Arc<Self>, node: NodeId) {
        self.network.lock().believed.retain(|end, _| end.0 != node);
        self.break_links_of(node);
    }

    pub fn break_links_of(self: &Arc<Self>, node: NodeId) {
        self.pairs()
            .filter(|pair| pair.0 == node || pair.1 == node)
            .for_each(|pair| self.break_link(pair));
    }

    pub fn send(self: &Arc<Self>, from: NodeId, to: NodeId, message: Message) {
        let Some(connection) = self.network.lock().believed.get(&(from, to)).copied() else {
            return;
        };
        if self.misfortune("messages lost", if message.kind.is_upkeep() { 2000 } else { 200 }) {
            if self.is_open((from, to), connection) {
                self.break_link((from, to));
            }
            return;
        }
        self.later(self.delay(9), move |world| {
            if world.is_open((from, to), connection) {
                world.attach((to, from), connection);
            } else if !world.misfortune("messages late", 2) {
                return;
            }
            let Some(agent) = world.agent(to) else { return };
            agent.tell(Event::Message(from, message.clone()));
            if world.misfortune("messages doubled", 10) {
                world.later(world.delay(13), move |_| agent.tell(Event::Message(from, message)));
            }
        });
    }

    fn is_open(&self, pair: End, connection: u64) -> bool {
        self.network.lock().open.get(&lower(pair)) == Some(&connection)
    }

    fn attach(&self, end: End, connection: u64) {
        if !self.is_open(end, connection) {
            return;
        }
        let before = self.network.lock().believed.insert(end, connection);
        if before != Some(connection) {
            before.inspect(|_| self.deliver(end.0, Event::NodeLost(end.1)));
            self.deliver(end.0, Event::NodeBack(end.1));
        }
    }

    fn deliver(&self, node: NodeId, event: Event) {
        if let Some(agent) = self.agent(node) {
            agent.tell(event);
        }
    }

    fn pairs(&self) -> impl Iterator<Item = End> + use<> {
        (0..self.nodes).flat_map(|b| (0..b).map(move |a| (NodeId(a), NodeId(b))))
    }
}
