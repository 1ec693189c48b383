//! The deciding half of the feedback loop: it gives a workflow a new plan when its measurements or
//! the nodes change.

mod judge;
mod locks;
mod window;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use judge::{Reading, Reason};
use levada_partition::{Measurements, Node, Partitioner};
use levada_proto::cluster::{Cluster, Deployment, Stage};
use levada_proto::{Needs, Plan, Strategy};
use levada_system::blocking;
use levada_workflow::{Function, Workflow};
pub(crate) use locks::{Locked, is_awaited};
use locks::{Locks, Planning, WorkingNodes};
use prometheus::IntCounterVec;
use window::{LAG, Window};

use crate::error::Error;
use crate::feedback::{Growth, Round, Usage};
use crate::handle::ClusterHandle;
use crate::packs::Packs;
use crate::rollout::{Check, Proposal, roll_out};

/// The longest that measuring waits, after a change, for the runs of the old plan to end.
const MAX_SETTLING: Duration = Duration::from_secs(30);

pub(crate) struct Planner {
    cluster: ClusterHandle,
    packs: Arc<Packs>,
    usage: Arc<Usage>,
    /// The metric that counts new plans.
    repartitions: IntCounterVec,
    cooling_off: Duration,
    locks: Locks,
}

/// Why a plan is looked at again.
enum Trigger {
    Nodes,
    Measured { growth: Growth, bytes_per_second: Option<f64> },
}

impl Planner {
    pub fn new(
        cluster: ClusterHandle,
        packs: Arc<Packs>,
        usage: Arc<Usage>,
        repartitions: IntCounterVec,
        cooling_off: Duration,
    ) -> Self {
        Self { cluster, packs, usage, repartitions, cooling_off, locks: Locks::default() }
    }

    /// Takes a workflow's lock for an operator's change. A rollout that is stuck gives way to it.
    pub async fn lock(&self, workflow: &str) -> Locked {
        self.locks.lock(workflow).await
    }

    /// Drops what is known of a deleted workflow, and its metric series.
    pub fn forget(&self, workflow: &str, mut locked: Locked) {
        *locked = Planning::default();
        for reason in Reason::ALL {
            _ = self.repartitions.remove_label_values(&[workflow, reason.label()]);
        }
    }

    /// Returns the nodes that a plan for this workflow may use.
    pub fn nodes_for(&self, workflow: &str) -> Result<Vec<Node>, Error> {
        let (cluster, sessions) = (self.cluster.current(), self.cluster.sessions.borrow());
        let nodes = cluster.members.iter().filter(|member| member.takes_work()).map(|member| {
            let report = sessions.get(&member.id).map(|session| &session.report);
            let report = report.filter(|report| report.revision > 0);
            Node {
                id: member.id,
                capacity: report.map_or(member.capacity, |report| report.capacity),
                offer: member.offer.clone(),
                busy: self.usage.busy_with_others(member.id, workflow),
            }
        });
        Some(nodes.collect::<Vec<_>>()).filter(|nodes| !nodes.is_empty()).ok_or(Error::NoNodes)
    }

    /// Gives each workflow its part of a round of measurements.
    pub fn take_round(self: &Arc<Self>, Round { mut by_workflow, bytes_per_second }: Round) {
        for (active, locked) in self.idle_workflows() {
            let growth = by_workflow.remove(&active.workflow).unwrap_or_default();
            let trigger = Trigger::Measured { growth, bytes_per_second };
            tokio::spawn(self.clone().maintain(active, locked, trigger));
        }
    }

    /// Checks each plan that was last checked against another set of nodes. This needs no
    /// measurements, so it works while measuring is down.
    pub fn follow_nodes(self: &Arc<Self>) {
        let nodes = working_nodes(&self.cluster.current());
        for (active, locked) in self.idle_workflows() {
            if locked.nodes != nodes {
                tokio::spawn(self.clone().maintain(active, locked, Trigger::Nodes));
            }
        }
    }

    /// Does what `follow_nodes` does, for one workflow whose lock the caller holds.
    pub async fn fit_to_nodes(&self, workflow: &str, locked: &mut Locked) {
        if let Some(active) = self.cluster.current().active(workflow)
            && self.improve(active, locked, Trigger::Nodes).await.is_err()
        {
            locked.nodes.clear();
        }
    }

    /// Locks and returns the active workflows whose plan nobody is changing.
    fn idle_workflows(&self) -> Vec<(Arc<Deployment>, Locked)> {
        let cluster = self.cluster.current();
        let active = || cluster.in_stage(Stage::Active);
        let deployed: HashSet<&str> = active().map(|active| &*active.workflow).collect();
        self.locks.retain(|workflow| deployed.contains(workflow));
        active().filter_map(|it| Some((it.clone(), self.locks.try_lock(&it.workflow)?))).collect()
    }

    /// Improves a plan, and backs off if that fails.
    async fn maintain(
        self: Arc<Self>,
        active: Arc<Deployment>,
        mut locked: Locked,
        trigger: Trigger,
    ) {
        let cluster = self.cluster.current();
        let is_current = cluster.active(&active.workflow).is_some_and(|now| now.id == active.id);
        let nodes = working_nodes(&cluster);
        let is_backing_off =
            locked.failed_with == nodes && locked.retry_at.is_some_and(|at| Instant::now() < at);
        if !is_current || is_backing_off {
            return;
        }
        let pause = match self.improve(&active, &mut locked, trigger).await {
            Ok(()) | Err(Error::NoNodes) => return,
            Err(error) => {
                let workflow = &active.workflow;
                tracing::warn!("{workflow} keeps its plan, as a new one could not start: {error}");
                if matches!(error, Error::NodeLost) { Duration::ZERO } else { self.cooling_off }
            }
        };
        (locked.retry_at, locked.failed_with) = (Instant::now().checked_add(pause), nodes);
        locked.nodes.clear();
        locked.judge.has_measured &= active.plan.explanation.estimated_seconds.is_some();
    }

    /// Looks for a better plan, and rolls it out if there is one.
    async fn improve(
        &self,
        active: &Arc<Deployment>,
        locked: &mut Locked,
        trigger: Trigger,
    ) -> Result<(), Error> {
        let nodes = self.nodes_for(&active.workflow)?;
        let workflow = self.workflow(active, locked).await?;
        let (graph, current) = (workflow.clone(), active.plan.clone());
        let change = match trigger {
            Trigger::Nodes => {
                locked.nodes = nodes.iter().map(|node| (node.id, node.offer.clone())).collect();
                let measured = locked.measured.clone();
                let plan = move || plan_for_nodes(&graph, measured.as_deref(), &nodes, &current);
                blocking(plan).await.map(|plan| (plan, Reason::Nodes))
            }
            Trigger::Measured { growth, bytes_per_second } => {
                let Some((growth, time)) = self.fill_window(active, locked, growth) else {
                    return Ok(());
                };
                let peak = |Function { name, .. }: &Function| {
                    Some((name.clone(), self.usage.peak_bytes(&workflow.name, name)?))
                };
                let measured = Arc::new(Measurements {
                    peak_bytes: workflow.functions.iter().filter_map(peak).collect(),
                    ..growth.measurements(time.as_secs_f64(), bytes_per_second)
                });
                locked.measured = Some(measured.clone());
                let mut judge = std::mem::take(&mut locked.judge);
                let change;
                (locked.judge, change) = blocking(move || {
                    let (seconds, runs_per_second) =
                        (measured.run_seconds, measured.runs_per_second);
                    let propose =
                        || Partitioner::new(&graph, &measured, &nodes).best(Some(&current));
                    let reading = Reading { seconds, runs_per_second };
                    let change = judge.handle_window(reading, Instant::now(), &current, propose);
                    (judge, change)
                })
                .await;
                change
            }
        };
        let Some((plan, reason)) = change else { return Ok(()) };
        locked.judge.has_measured &= reason != Reason::Nodes || locked.measured.is_some();
        let should_check = active.warm.is_some() || reason != Reason::Nodes;
        let proposal = Proposal {
            workflow: &workflow,
            version: active.version.clone(),
            plan,
            reason: reason.sentence().to_owned(),
            check: if should_check { Check::Handlers } else { Check::Nothing },
            measured: locked.measured.as_deref(),
        };
        roll_out(&self.cluster, proposal, || is_awaited(locked), |_| {}).await?;
        tracing::info!("{} has a new plan: {}", active.workflow, reason.sentence());
        self.repartitions.with_label_values(&[&active.workflow, reason.label()]).inc();
        let now = Instant::now();
        locked.judge.changed(Plan::clone(&active.plan), reason, now, self.cooling_off);
        if locked.judge.has_measured {
            locked.window = Window::opening_at(now + LAG);
        }
        Ok(())
    }

    /// Returns the active version's graph, and compiles it if this controller has just started.
    async fn workflow(
        &self,
        active: &Deployment,
        planning: &mut Planning,
    ) -> Result<Arc<Workflow>, Error> {
        if let Some(workflow) = &planning.workflow {
            return Ok(workflow.clone());
        }
        planning.judge.has_measured = active.plan.explanation.estimated_seconds.is_some();
        // Skip the first rounds, which would count all the runs from before this controller
        // started.
        planning.window.opens_at =
            planning.judge.has_measured.then(|| Instant::now() + MAX_SETTLING / 3);
        Ok(planning.workflow.insert(self.packs.workflow(&active.version.id).await?).clone())
    }

    /// Adds a round to the window, and returns the window's growth and length once it is complete.
    /// Rounds are left out while runs of the previous plan are ending.
    fn fill_window(
        &self,
        active: &Deployment,
        Planning { window, judge, .. }: &mut Planning,
        growth: Growth,
    ) -> Option<(Growth, Duration)> {
        let (cluster, now) = (self.cluster.current(), Instant::now());
        let age = active.made_at.elapsed().unwrap_or_default();
        let is_settling =
            cluster.in_stage(Stage::Retired).any(|old| old.workflow == active.workflow);
        if is_settling && age < MAX_SETTLING && judge.has_measured {
            window.opens_at = Some(now + LAG);
        }
        window.add(growth, now, age, !judge.has_measured)
    }
}

fn working_nodes(cluster: &Cluster) -> WorkingNodes {
    let members = cluster.members.iter().filter(|member| member.takes_work());
    members.map(|member| (member.id, member.offer.clone())).collect()
}

/// Returns a plan for these nodes, or `None` if the current one will do.
fn plan_for_nodes(
    workflow: &Workflow,
    measured: Option<&Measurements>,
    nodes: &[Node],
    current: &Plan,
) -> Option<Plan> {
    let partitioner =
        Partitioner::new(workflow, measured.unwrap_or(&Measurements::default()), nodes);
    let plan = match measured {
        Some(_) => partitioner.best(Some(current)),
        None if current.strategy == Strategy::Grouped && partitioner.rate(current).is_some() => {
            return None;
        }
        None => partitioner.by_hash(),
    };
    let has_other_warnings = plan.explanation.warnings != current.explanation.warnings;
    let has_needs = workflow.functions.iter().any(|it| it.needs != Needs::default());
    (plan.groups != current.groups || has_needs && has_other_warnings).then_some(plan)
}
