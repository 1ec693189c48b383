//! Each workflow's keeper, the one agent that takes its idempotency keys. It changes only when that
//! node is drained or removed: one that is merely down may have keys that no other knows.

use std::collections::BTreeMap;
use std::time::SystemTime;

use levada_proto::NodeId;
use levada_proto::cluster::{Cluster, Keeper, Stage};

use crate::members::{Sessions, is_connected};

/// As they should be now. A deleted workflow keeps its keeper, as its runs are kept too.
pub(crate) fn review(cluster: &Cluster, sessions: &Sessions) -> BTreeMap<String, Keeper> {
    let mut keepers = cluster.keepers.clone();
    let active = cluster.in_stage(Stage::Active).map(|deployment| &deployment.workflow);
    for workflow in cluster.keepers.keys().chain(active) {
        let known = keepers.get(workflow).copied().map(|mut keeper| {
            let handover = (workflow.clone(), keeper.since);
            let is_handed = sessions
                .get(&keeper.node)
                .is_some_and(|session| session.report.handed.contains(&handover));
            keeper.from = keeper.from.filter(|from| !is_handed && cluster.member(*from).is_some());
            keeper
        });
        let moved = |from: Option<NodeId>| {
            let node = choose(cluster, &keepers, workflow)?;
            let (from, chosen_at) = (from.filter(|from| *from != node), SystemTime::now());
            Some(Keeper { node, from, since: cluster.revision, chosen_at })
        };
        let next = match known.map(|keeper| (keeper, cluster.member(keeper.node))) {
            // After a restore, a node that has yet to connect may be the keeper.
            None | Some((_, None)) if !cluster.awaited.is_empty() => None,
            None => moved(None),
            Some((keeper, None)) => moved(keeper.from),
            // A node that has not connected may have handed its keys on since the state was saved.
            Some((Keeper { from: None, .. }, Some(member)))
                if member.draining && is_connected(sessions, member.id) =>
            {
                moved(Some(member.id))
            }
            Some(_) => None,
        };
        keepers.extend(next.or(known).map(|keeper| (workflow.clone(), keeper)));
    }
    keepers
}

/// Returns the workflows whose keys another node is taking from this one, or could take.
pub(crate) fn to_hand_on(cluster: &Cluster, node: NodeId) -> impl Iterator<Item = &String> {
    let has_successor = cluster.members.iter().any(|member| member.takes_work());
    let is_held =
        move |keeper: &Keeper| keeper.from == Some(node) || keeper.node == node && has_successor;
    cluster.keepers.iter().filter(move |(_, keeper)| is_held(keeper)).map(|(workflow, _)| workflow)
}

fn choose(cluster: &Cluster, keepers: &BTreeMap<String, Keeper>, workflow: &str) -> Option<NodeId> {
    let is_planned = |node| {
        cluster.active(workflow).is_some_and(|active| active.plan.nodes().any(|used| used == node))
    };
    let kept = |node| keepers.values().filter(|keeper| keeper.node == node).count();
    let able = cluster.members.iter().filter(|member| member.takes_work()).map(|member| member.id);
    able.min_by_key(|node| (kept(*node), !is_planned(*node)))
}
