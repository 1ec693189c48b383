//! The rules of one rollout. They have no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use levada_partition::Measurements;
use levada_proto::cluster::{Cluster, Deployment, Stage, Version};
use levada_proto::{NodeId, Plan, PlanId};
use levada_workflow::Workflow;

use crate::error::Error;
use crate::sessions::Sessions;

/// Time for fetching the code and waiting for slots, on top of the time that a function has to
/// start.
const SPARE_TIME: Duration = Duration::from_secs(60);

/// How long a rollout may take before it gives way to a later change.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(3);

/// Whether each handler must load before a deployment takes runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Handlers,
    /// No check. A handler that does not load fails the runs that call it.
    Nothing,
}

/// A version and a plan to roll out.
pub(crate) struct Proposal<'a> {
    pub workflow: &'a Workflow,
    pub version: Version,
    pub plan: Plan,
    pub reason: String,
    pub check: Check,
    pub measured: Option<&'a Measurements>,
}

/// A deployment that the agents are preparing.
pub(super) struct Rollout {
    id: PlanId,
    workflow: String,
    /// The nodes of the new plan and of the active one. If one is lost, replanning comes first.
    needed: BTreeSet<NodeId>,
    timeout: Duration,
}

impl Rollout {
    /// Adds the proposal to the cluster, for the agents to prepare. Its id is the cluster's
    /// revision.
    pub fn begin(cluster: &mut Cluster, proposal: Proposal<'_>, now: SystemTime) -> Self {
        let Proposal { workflow, version, plan, reason, check, measured } = proposal;
        let active = cluster.active(&workflow.name);
        let serving = active.into_iter().flat_map(|active| active.plan.nodes());
        let serving = serving.filter(|node| takes_work(cluster, *node));
        let start_timeouts = workflow.functions.iter().map(|function| function.start_timeout);
        let rollout = Self {
            id: PlanId(cluster.revision),
            workflow: workflow.name.clone(),
            needed: plan.nodes().chain(serving).collect(),
            timeout: start_timeouts.max().unwrap_or_default() + SPARE_TIME,
        };
        let same_version = active.filter(|active| active.version.id == version.id);
        let deployment = Deployment {
            id: rollout.id,
            stage: Stage::Preparing,
            workflow: workflow.name.clone(),
            revision: same_version.map_or(1, |same| same.revision + 1),
            warm: (check == Check::Handlers).then(|| busy_instances(workflow, &plan, measured)),
            made_at: now,
            version,
            plan: plan.into(),
            reason,
        };
        cluster.deployments.push(Arc::new(deployment));
        rollout
    }

    /// Says whether to activate the deployment or to abandon it. Returns `None` while it is too
    /// early to say. `is_awaited` is true if another change of the workflow waits for this one.
    pub fn poll(
        &self,
        cluster: &Cluster,
        sessions: &Sessions,
        elapsed: Duration,
        is_awaited: bool,
    ) -> Option<Result<(), Error>> {
        if !self.needed.iter().all(|node| takes_work(cluster, *node)) {
            return Some(Err(Error::NodeLost));
        }
        let mut is_ready = true;
        for member in cluster.members.iter().filter(|member| member.takes_work()) {
            let mut prepared =
                sessions.get(&member.id).into_iter().flat_map(|it| &it.report.prepared);
            match prepared.find(|(id, _)| *id == self.id) {
                Some((_, Err(cause))) => {
                    let (node, cause) = (member.name.clone(), cause.clone());
                    return Some(Err(Error::Refused { node, cause }));
                }
                found => is_ready &= found.is_some(),
            }
        }
        if is_ready {
            Some(Ok(()))
        } else if elapsed >= self.timeout {
            Some(Err(Error::Conflict(format!(
                "it was not ready on every node after {:?}; their slots may all be busy",
                self.timeout
            ))))
        } else if is_awaited && elapsed >= GIVE_WAY_AFTER {
            Some(Err(Error::Conflict("a later change took its place".into())))
        } else {
            None
        }
    }

    /// Gives the deployment all new runs of its workflow, and retires the one before it.
    pub fn activate(&self, cluster: &mut Cluster) {
        retire(cluster, &self.workflow);
        let deployments = cluster.deployments.iter_mut().filter(|other| other.id == self.id);
        for new in deployments.map(Arc::make_mut) {
            new.stage = Stage::Active;
            new.warm.iter_mut().for_each(BTreeMap::clear);
        }
    }

    pub fn abandon(&self, cluster: &mut Cluster) {
        cluster.deployments.retain(|other| other.id != self.id);
    }
}

/// Retires the workflow's active deployment: its runs may end, and it gets no new ones.
pub(crate) fn retire(cluster: &mut Cluster, workflow: &str) {
    let active = cluster
        .deployments
        .iter_mut()
        .filter(|d| d.workflow == workflow && d.stage == Stage::Active);
    active.for_each(|deployment| Arc::make_mut(deployment).stage = Stage::Retired);
}

fn takes_work(cluster: &Cluster, node: NodeId) -> bool {
    cluster.member(node).is_some_and(|member| member.takes_work())
}

/// Estimates how many instances each function keeps busy on each of its nodes.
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
