//! Drains a node, and removes it. That loses runs only if the operator allows it.

use std::collections::BTreeSet;
use std::time::Duration;

use levada_api::shapes::Draining;
use levada_proto::NodeId;
use levada_proto::cluster::{Cluster, Member, Stage};
use levada_proto::control::Report;
use tokio::time::timeout;

use crate::coordinators;
use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::sessions::Sessions;
use crate::state::State;

/// How long a request to drain waits before it answers that the node is still at work.
const DRAIN_WAIT: Duration = Duration::from_secs(5);
/// How long a removal with `lose_runs` waits for a node that is up to hand its keys on.
const HANDOVER_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Drainer {
    pub cluster: ClusterHandle,
    /// True for `run` and `dev`, whose agents cannot leave.
    pub is_local: bool,
}

impl Drainer {
    /// Takes a node out of all plans, and waits a little for it to be drained.
    pub async fn drain(&self, name: &str) -> Result<Draining, Error> {
        let node = self.set_draining(name, true).await?;
        let is_drained = |cluster: &Cluster, sessions: &Sessions| {
            let member = cluster.member(node);
            member
                .is_none_or(|member| obstacles(cluster, sessions, member).is_empty())
                .then_some(())
        };
        _ = timeout(DRAIN_WAIT, self.cluster.wait_for(is_drained)).await;

        let cluster = self.cluster.current();
        let member = find(&cluster, name)?;
        let waiting_for = obstacles(&cluster, &self.cluster.sessions.borrow(), member);
        if waiting_for.is_empty() {
            self.record_drained(node).await?;
        }
        let drained = waiting_for.is_empty();
        Ok(Draining { name: name.to_owned(), drained, up: member.up, waiting_for })
    }

    /// Saves that the node is drained, so that it can be removed after its agent has stopped.
    async fn record_drained(&self, node: NodeId) -> Result<(), Error> {
        let record = |State { cluster, drained, .. }: &mut State| {
            let sessions = self.cluster.sessions.borrow();
            // A node that could not save its draining would accept runs again after a restart.
            let report = final_report(&sessions, node).filter(|report| report.unsaved.is_none());
            if let Some(report) = report
                && cluster.member(node).is_some_and(|member| member.draining)
            {
                drained.insert(node, report.runs.clone());
            }
            Ok(())
        };
        self.cluster.ledger.change(record).await
    }

    /// Takes a node out of all plans, or with `false` lets it back in.
    pub async fn set_draining(&self, name: &str, draining: bool) -> Result<NodeId, Error> {
        let mark = |State { cluster, drained, .. }: &mut State| {
            let is_last =
                cluster.members.iter().all(|other| other.name == name || !other.takes_work());
            let needed = is_last && cluster.in_stage(Stage::Active).next().is_some();
            let member = cluster.members.iter_mut().find(|member| member.name == name);
            let member = member.ok_or_else(|| Error::UnknownNode(name.to_owned()))?;
            if draining && needed && member.takes_work() {
                return Err(Error::Conflict(format!(
                    "{name} is the only node that can run the workflows"
                )));
            }
            member.draining = draining;
            let node = member.id;
            if !draining {
                drained.remove(&node);
            }
            self.cluster.review_coordinators(cluster);
            Ok(node)
        };
        self.cluster.publish(mark).await
    }

    /// Removes a node for good. Without `lose_runs`, refuses if that could lose runs or keys.
    pub async fn remove_member(&self, name: &str, lose_runs: bool) -> Result<(), Error> {
        if self.is_local {
            return Err(Error::Conflict(
                "`dev` keeps its nodes; start it with fewer --nodes".into(),
            ));
        }
        if lose_runs {
            self.save_keys(name).await?;
        }
        let remove = |state: &mut State| {
            let member = find(&state.cluster, name)?;
            if !lose_runs && let Some(loss) = loss(state, &self.cluster.sessions.borrow(), member) {
                return Err(Error::Conflict(format!(
                    "{name} is not removed: {loss}. `levada drain {name} --remove --lose-runs` (over HTTP, `?lose_runs=true`) removes it anyway"
                )));
            }
            let node = member.id;
            state.remove_member(node);
            self.cluster.review_coordinators(&mut state.cluster);
            Ok(node)
        };
        let node = self.cluster.publish(remove).await?;
        self.cluster.sessions.send_modify(|sessions| {
            let connection = sessions.remove(&node).and_then(|session| session.connection);
            connection.inspect(|connection| connection.close(0u32.into(), b"removed"));
        });
        Ok(())
    }

    /// Has a node hand its keys on if it is up, so that the runs lost with it do not start again.
    async fn save_keys(&self, name: &str) -> Result<(), Error> {
        let node = self.set_draining(name, true).await?;
        let is_done = |cluster: &Cluster, _: &Sessions| {
            let is_up = cluster.member(node).is_some_and(|member| member.up);
            (!is_up || coordinators::to_hand_on(cluster, node).next().is_none()).then_some(())
        };
        timeout(HANDOVER_WAIT, self.cluster.wait_for(is_done)).await.map_err(|_| {
            Error::Conflict(format!(
                "{name} is still handing its idempotency keys on; try again, or stop its agent to lose them too"
            ))
        })
    }
}

fn find<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Member, Error> {
    let member = cluster.members.iter().find(|member| member.name == name);
    member.ok_or_else(|| Error::UnknownNode(name.to_owned()))
}

/// Returns the node's report if it has stopped accepting runs, so that its counts can only fall.
fn final_report(sessions: &Sessions, node: NodeId) -> Option<&Report> {
    sessions.get(&node).map(|session| &session.report).filter(|report| report.draining)
}

/// Lists what must happen before the node is drained. Each entry can follow "waiting for".
fn obstacles(cluster: &Cluster, sessions: &Sessions, member: &Member) -> Vec<String> {
    if !member.up {
        return vec!["its agent to start again".into()];
    }
    let Some(report) = final_report(sessions, member.id).filter(|_| member.draining) else {
        return vec!["its agent to stop accepting runs".into()];
    };
    let mut obstacles = Vec::new();
    if !report.runs.unfinished.is_empty() {
        obstacles.push(format!("its {} to end", report.runs.unfinished));
    }
    if report.guest_calls > 0 {
        obstacles.push("the calls that it runs for other nodes to end".into());
    }
    let keys = coordinators::to_hand_on(cluster, member.id);
    obstacles.extend(keys.map(|workflow| format!("the keys of `{workflow}` to move")));
    let plans = cluster.deployments.iter().filter(|it| it.plan.nodes().any(|id| id == member.id));
    let plans = plans.map(|deployment| match deployment.stage {
        Stage::Retired => format!("runs of `{}` that have steps on it to end", deployment.workflow),
        _ => format!("`{}` to get a plan without it", deployment.workflow),
    });
    obstacles.extend(BTreeSet::from_iter(plans));
    obstacles
}

/// Says what the node's removal could lose, and how to avoid that.
fn loss(state: &State, sessions: &Sessions, member: &Member) -> Option<String> {
    let (cluster, node) = (&state.cluster, member.id);
    if cluster.has_moved_in(node) && !member.up {
        return None;
    }
    let runs = if member.up {
        let obstacles = obstacles(cluster, sessions, member).join(" and ");
        if !member.draining {
            return Some("it is still at work, so drain it first".into());
        } else if !obstacles.is_empty() {
            return Some(format!("it is draining, and waits for {obstacles}"));
        }
        final_report(sessions, node).map(|report| &report.runs)
    } else {
        state.drained.get(&node)
    };
    let Some(runs) = runs else {
        return Some(
            "it is down, and may have the only copy of runs and idempotency keys; start its agent, and drain it".into(),
        );
    };
    if !runs.redrivable.is_empty() {
        return Some(format!(
            "it has the only copy of the failed or cancelled {}; to redrive from there, undo the drain first",
            runs.redrivable
        ));
    }
    if cluster.has_moved_in(node) {
        return None;
    }
    let kept = cluster.coordinators.iter().find(|(workflow, coordinator)| {
        (coordinator.node == node || coordinator.from == Some(node))
            && cluster.active(workflow).is_some()
    });
    let former = state.former_coordinators.iter().find(|(_, nodes)| nodes.contains(&node));
    let workflow = kept.map(|(workflow, _)| workflow).or(former.map(|(workflow, _)| workflow));
    workflow.map(|workflow| format!("no other node has taken over the keys of `{workflow}`"))
}
