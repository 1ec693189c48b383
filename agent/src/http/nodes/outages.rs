//! The times at which a node was down, or this agent had lost the controller.

use std::collections::{BTreeSet, VecDeque};

use levada_api::ClusterView;
use levada_steplog::Micros;
use levada_system::wall_clock;
use tokio::sync::watch;

use crate::controller::ControllerHandle;

/// How many outages that have ended are remembered.
const MOST_ENDED: usize = 100;

/// A node's name, or None for the controller.
type Daemon = Option<String>;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::http) struct Outage {
    pub node: Daemon,
    pub began_at: Micros,
    pub ended_at: Option<Micros>,
}

/// The outages that this agent has seen since it started.
#[derive(Default)]
pub(in crate::http) struct Outages {
    /// Oldest first.
    pub list: VecDeque<Outage>,
    /// The daemons that were up at the last look. Only those can begin an outage, so a node that is
    /// still joining has none.
    up: BTreeSet<Daemon>,
}

impl Outages {
    /// Starts a task that notes outages for as long as the returned receiver lives.
    pub fn watch(mut cluster: ClusterView, controller: ControllerHandle) -> watch::Receiver<Self> {
        let (outages, receiver) = watch::channel(Self::default());
        let mut connection = controller.subscribe();
        tokio::spawn(async move {
            loop {
                let members = cluster.borrow_and_update().clone();
                let nodes = members.members.iter().map(|it| (Some(it.name.clone()), it.up));
                let daemons = Vec::from_iter(nodes.chain([(None, controller.is_connected())]));
                outages.send_modify(|outages| outages.note(daemons, wall_clock()));
                tokio::select! {
                    Ok(()) = cluster.changed() => {}
                    Ok(()) = connection.changed() => {}
                    () = outages.closed() => return,
                }
            }
        });
        receiver
    }

    /// Takes every daemon of the cluster, with whether it is up.
    fn note(&mut self, daemons: Vec<(Daemon, bool)>, now: Micros) {
        let (mut up, mut down) = (BTreeSet::new(), BTreeSet::new());
        for (daemon, is_up) in daemons {
            if is_up { &mut up } else { &mut down }.insert(daemon);
        }
        // An outage also ends when its node is removed.
        for outage in self.list.iter_mut().filter(|outage| !down.contains(&outage.node)) {
            outage.ended_at.get_or_insert(now);
        }
        let lost = down.intersection(&self.up).cloned();
        self.list.extend(lost.map(|node| Outage { node, began_at: now, ended_at: None }));
        self.up = up;
        let ended = self.list.iter().filter(|outage| outage.ended_at.is_some()).count();
        let mut excess = ended.saturating_sub(MOST_ENDED);
        self.list.retain(|outage| {
            let is_dropped = excess > 0 && outage.ended_at.is_some();
            excess -= usize::from(is_dropped);
            !is_dropped
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_lasts_from_a_loss_to_the_return_and_only_ended_ones_are_forgotten() {
        let node = Some("n0".to_owned());
        let mut outages = Outages::default();
        let mut note = |now, node_is_up, controller_is_up| {
            outages.note(vec![(node.clone(), node_is_up), (None, controller_is_up)], now);
            Vec::from(outages.list.clone())
        };
        assert_eq!(note(1, false, false), []);
        assert_eq!(note(2, true, true), []);
        let lost = Outage { node: node.clone(), began_at: 3, ended_at: None };
        assert_eq!(note(3, false, true), std::slice::from_ref(&lost));
        (4..1000).for_each(|now| _ = note(now, false, now % 2 == 1));
        let list = note(1000, false, true);
        assert_eq!((list.len(), &list[0]), (MOST_ENDED + 1, &lost));
        assert_eq!(list[MOST_ENDED], Outage { node: None, began_at: 998, ended_at: Some(999) });
        assert!(note(1001, true, true).iter().all(|outage| outage.ended_at.is_some()));
    }
}
