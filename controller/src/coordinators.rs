//! Each workflow's coordinator, the one agent that takes its idempotency keys. It changes only when
//! that node is drained or removed: one that is merely down may have keys that no other knows.
//!
//! With a database it only fires the schedules, and so any node that is up can take its place.

use std::collections::BTreeMap;
use std::time::SystemTime;

use levada_proto::NodeId;
use levada_proto::cluster::{Cluster, Coordinator, Member, Stage};

use crate::sessions::{Sessions, is_connected};

/// Returns the coordinators as they should be now. A deleted workflow keeps its coordinator, as its
/// runs are kept too.
pub(crate) fn review(cluster: &Cluster, sessions: &Sessions) -> BTreeMap<String, Coordinator> {
    if cluster.database.is_some() {
        return review_with_database(cluster, sessions);
    }
    let mut coordinators = cluster.coordinators.clone();
    let active = cluster.in_stage(Stage::Active).map(|deployment| &deployment.workflow);
    for workflow in cluster.coordinators.keys().chain(active) {
        let known = coordinators.get(workflow).copied().map(|mut coordinator| {
            let handover = (workflow.clone(), coordinator.since);
            let is_handed = sessions
                .get(&coordinator.node)
                .is_some_and(|session| session.report.handed.contains(&handover));
            coordinator.from =
                coordinator.from.filter(|from| !is_handed && cluster.member(*from).is_some());
            coordinator
        });
        let moved = |from: Option<NodeId>| {
            let node = choose(cluster, sessions, &coordinators, workflow)?;
            let (from, chosen_at) = (from.filter(|from| *from != node), SystemTime::now());
            Some(Coordinator { node, from, since: cluster.revision, chosen_at })
        };
        let next = match known.map(|coordinator| (coordinator, cluster.member(coordinator.node))) {
            // After a restore, a node that has yet to connect may be the coordinator.
            None | Some((_, None)) if !cluster.awaited.is_empty() => None,
            None => moved(None),
            Some((coordinator, None)) => moved(coordinator.from),
            // A node that has not connected may have handed its keys on since the state was saved.
            Some((Coordinator { from: None, .. }, Some(member)))
                if member.draining && is_connected(sessions, member.id) =>
            {
                moved(Some(member.id))
            }
            Some(_) => None,
        };
        coordinators.extend(next.or(known).map(|coordinator| (workflow.clone(), coordinator)));
    }
    coordinators
}

/// A coordinator stays until the keys in its journal, and in its predecessor's, have been moved in.
fn review_with_database(cluster: &Cluster, sessions: &Sessions) -> BTreeMap<String, Coordinator> {
    let mut coordinators = cluster.coordinators.clone();
    let active = cluster.in_stage(Stage::Active).map(|deployment| &deployment.workflow);
    for workflow in cluster.coordinators.keys().chain(active) {
        let known = coordinators.get(workflow).copied();
        let has_journal = known.is_some_and(|it| !cluster.has_moved_in(it.node));
        let from =
            known.and_then(|it| it.from).filter(|from| has_journal || !cluster.has_moved_in(*from));
        let works = known.and_then(|it| cluster.member(it.node)).is_some_and(Member::takes_work);
        let chosen =
            (!has_journal && !works).then(|| choose(cluster, sessions, &coordinators, workflow));
        let next = chosen.flatten().map(|node| Coordinator {
            node,
            from,
            since: cluster.revision,
            chosen_at: SystemTime::now(),
        });
        let next = next.or(known.map(|known| Coordinator { from, ..known }));
        coordinators.extend(next.map(|coordinator| (workflow.clone(), coordinator)));
    }
    coordinators
}

/// Returns the workflows whose keys another node is taking from this one, or could take.
pub(crate) fn to_hand_on(cluster: &Cluster, node: NodeId) -> impl Iterator<Item = &String> {
    let has_successor = cluster.members.iter().any(|member| member.takes_work());
    let is_held = move |coordinator: &Coordinator| {
        coordinator.from == Some(node) || coordinator.node == node && has_successor
    };
    cluster
        .coordinators
        .iter()
        .filter(move |(_, coordinator)| is_held(coordinator))
        .map(|(workflow, _)| workflow)
}

/// Picks the working node that coordinates the fewest workflows, and prefers one in this plan.
fn choose(
    cluster: &Cluster,
    sessions: &Sessions,
    coordinators: &BTreeMap<String, Coordinator>,
    workflow: &str,
) -> Option<NodeId> {
    let is_planned = |node| {
        cluster.active(workflow).is_some_and(|active| active.plan.nodes().any(|used| used == node))
    };
    let kept = |node| coordinators.values().filter(|coordinator| coordinator.node == node).count();
    let able = cluster.members.iter().filter(|member| member.takes_work()).map(|member| member.id);
    let able = able.filter(|node| cluster.database.is_none() || cluster.has_moved_in(*node));
    // Just after a start, a node counts as up before it has connected, and may be dead.
    able.min_by_key(|node| (!is_connected(sessions, *node), kept(*node), !is_planned(*node)))
}
