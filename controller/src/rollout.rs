//! Red-black deployment, of versions and of plans alike: the new one is made ready on every node,
//! and only then takes all new runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use levada_partition::{Measurements, Node};
use levada_proto::cluster::{Cluster, Deployment, Stage, Version};
use levada_proto::{NodeId, Plan, PlanId};
use levada_workflow::Workflow;
use tokio::sync::OwnedMutexGuard;

use crate::feedback::Tended;
use crate::ledger::State;
use crate::members::Sessions;
use crate::{Controller, Error};

/// For fetching the code and waiting for slots, on top of the time that a function has to start.
const SPARE_TIME: Duration = Duration::from_secs(60);

/// A rollout that has taken this long gives way to a later change.
const PATIENCE_OF_OTHERS: Duration = Duration::from_secs(3);

/// Whether each handler must load before a deployment takes runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Handlers,
    /// Runs will find out.
    Nothing,
}

pub(crate) struct Rollout<'a> {
    pub workflow: &'a Workflow,
    pub version: Version,
    pub plan: Plan,
    pub reason: String,
    pub check: Check,
    pub measured: Option<&'a Measurements>,
}

impl Controller {
    /// The nodes that a plan for this workflow may use.
    pub(crate) fn nodes_for(&self, workflow: &str) -> Result<Vec<Node>, Error> {
        let (cluster, busy) = (self.ledger.cluster(), self.busy.lock());
        let sessions = self.sessions.borrow();
        let nodes = cluster.members.iter().filter(|member| member.takes_work()).map(|member| {
            let report = sessions
                .get(&member.id)
                .map(|session| &session.report)
                .filter(|report| report.revision > 0);
            let others =
                busy.iter().filter(|((node, other), _)| *node == member.id && other != workflow);
            Node {
                id: member.id,
                capacity: report.map_or(member.capacity, |report| report.capacity),
                busy: others.map(|(_, busy)| busy).sum(),
            }
        });
        Some(nodes.collect::<Vec<_>>()).filter(|nodes| !nodes.is_empty()).ok_or(Error::NoNodes)
    }

    /// Takes a workflow's lock for an operator's change, ahead of a rollout that is stuck.
    pub(crate) async fn lock_for_change(&self, workflow: &str) -> OwnedMutexGuard<Tended> {
        let tended = self.tended(workflow);
        // Its holder sees that someone is waiting, for as long as this is alive.
        let _waiting = self.waiting.lock().entry(workflow.to_owned()).or_default().clone();
        tended.lock_owned().await
    }

    async fn superseded(&self, workflow: &str) {
        loop {
            tokio::time::sleep(PATIENCE_OF_OTHERS).await;
            let mut waiting = self.waiting.lock();
            waiting.retain(|_, waiters| Arc::strong_count(waiters) > 1);
            if waiting.contains_key(workflow) {
                return;
            }
        }
    }

    /// `record` makes its own changes in the same step in which the deployment becomes active.
    /// The caller holds the workflow's lock.
    pub(crate) async fn roll_out(
        &self,
        rollout: Rollout<'_>,
        record: impl FnOnce(&mut State),
    ) -> Result<(), Error> {
        let Rollout { workflow, version, plan, reason, check, measured } = rollout;
        let prepare = |State { cluster, .. }: &mut State| {
            let same =
                cluster.active(&workflow.name).filter(|active| active.version.id == version.id);
            let deployment = Arc::new(Deployment {
                id: PlanId(cluster.revision),
                stage: Stage::Preparing,
                workflow: workflow.name.clone(),
                revision: same.map_or(1, |same| same.revision + 1),
                warm: (check == Check::Handlers).then(|| busy_instances(workflow, &plan, measured)),
                made_at: SystemTime::now(),
                version,
                plan,
                reason,
            });
            cluster.deployments.push(deployment.clone());
            Ok(deployment)
        };
        let new = self.ledger.change(prepare).await?;
        let activate = |state: &mut State| {
            retire(&mut state.cluster, &new.workflow);
            let deployments = state.cluster.deployments.iter_mut();
            deployments
                .filter(|other| other.id == new.id)
                .for_each(|new| Arc::make_mut(new).stage = Stage::Active);
            self.review_coordinators(&mut state.cluster);
            record(state);
            Ok(())
        };
        let patience = workflow
            .functions
            .iter()
            .map(|function| function.start_timeout)
            .max()
            .unwrap_or_default()
            + SPARE_TIME;
        let before = self.cluster();
        let serving =
            before.active(&new.workflow).into_iter().flat_map(|active| active.plan.nodes());
        let serving =
            serving.filter(|node| before.member(*node).is_some_and(|member| member.takes_work()));
        // If the plan in force loses a node, mending that comes first.
        let needed: BTreeSet<NodeId> = new.plan.nodes().chain(serving).collect();
        let ready = tokio::select! {
            ready = self.wait_for(|cluster, sessions| readiness(new.id, &needed, cluster, sessions)) => ready,
            () = tokio::time::sleep(patience) => {
                Err(Error::Conflict(format!("it was not ready on every node after {patience:?}; their slots may all be busy")))
            }
            () = self.superseded(&new.workflow) => Err(Error::Conflict("a later change took its place".into())),
        };
        let outcome = match ready {
            Ok(()) => self.publish(activate).await,
            refused => refused,
        };
        if outcome.is_err() {
            // A restart drops it too.
            self.ledger
                .observe(|cluster| cluster.deployments.retain(|other| other.id != new.id))
                .await;
        }
        outcome
    }
}

/// Lets the workflow's runs end, and gives it no new ones.
pub(crate) fn retire(cluster: &mut Cluster, workflow: &str) {
    let active = cluster
        .deployments
        .iter_mut()
        .filter(|d| d.workflow == workflow && d.stage == Stage::Active);
    active.for_each(|deployment| Arc::make_mut(deployment).stage = Stage::Retired);
}

/// None while some node is still at it.
fn readiness(
    new: PlanId,
    needed: &BTreeSet<NodeId>,
    cluster: &Cluster,
    sessions: &Sessions,
) -> Option<Result<(), Error>> {
    if needed.iter().any(|node| cluster.member(*node).is_none_or(|member| !member.takes_work())) {
        return Some(Err(Error::NodeLost));
    }
    let mut all_ready = true;
    for member in cluster.members.iter().filter(|member| member.takes_work()) {
        let prepared =
            sessions.get(&member.id).into_iter().flat_map(|session| &session.report.prepared);
        match prepared.into_iter().find(|(id, _)| *id == new) {
            Some((_, Err(cause))) => {
                return Some(Err(Error::Refused {
                    node: member.name.clone(),
                    cause: cause.clone(),
                }));
            }
            found => all_ready &= found.is_some(),
        }
    }
    all_ready.then_some(Ok(()))
}

/// By function, on each of its nodes.
fn busy_instances(
    workflow: &Workflow,
    plan: &Plan,
    measured: Option<&Measurements>,
) -> BTreeMap<String, u32> {
    let Some(measured) = measured else { return BTreeMap::new() };
    let nodes: BTreeMap<&String, usize> = plan
        .groups
        .iter()
        .flat_map(|group| group.steps.iter().map(|step| (step, group.nodes.len())))
        .collect();
    let mut busy: BTreeMap<&String, f64> = BTreeMap::new();
    for (op, call) in workflow.graph.calls() {
        if let Some((step, nodes)) = measured.steps.get(&op.label).zip(nodes.get(&op.label)) {
            let function = &workflow.functions[call.function].name;
            *busy.entry(function).or_default() +=
                step.seconds * step.calls * measured.runs_per_second / *nodes as f64;
        }
    }
    busy.into_iter().map(|(function, busy)| (function.clone(), busy.ceil() as u32)).collect()
}
