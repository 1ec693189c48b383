//! The feedback loop: reads the agents' metrics, and gives workflows better plans.

mod judge;
mod source;
mod tally;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use judge::{Judge, Reading, Reason};
use levada_partition::{Measurements, Node, Partitioner};
use levada_proto::cluster::{Deployment, Stage};
use levada_proto::{NodeId, Plan, Strategy};
use levada_workflow::Workflow;
pub(crate) use source::Source;
use tally::{Counters, Growth};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::MissedTickBehavior;

use crate::rollout::{Check, Rollout};
use crate::{Controller, Error, versions};
use levada_system::blocking;

const ROUND: Duration = Duration::from_secs(1);

/// A window of measurements has at least this many runs, over at least this long.
const WINDOW_RUNS: f64 = 20.0;
const WINDOW_TIME: Duration = Duration::from_secs(4);

/// How far behind an agent's metrics may be: a scrape's interval, and a little.
const LAG: Duration = Duration::from_millis(2500);

/// After a change, the runs of the old plan are waited for this long at most.
const MAX_SETTLING: Duration = Duration::from_secs(30);

/// A source that fails for less than this is not worth a warning.
const PATIENCE: Duration = Duration::from_secs(3);

/// What the controller knows of one workflow. Whoever changes its plan holds its lock.
#[derive(Default)]
pub(crate) struct Tended {
    workflow: Option<Arc<Workflow>>,
    pub measured: Option<Arc<Measurements>>,
    judge: Judge,
    window: Window,
    /// Those for which the plan was last thought over.
    nodes: Vec<NodeId>,
    /// After a new plan could not be rolled out.
    retry_at: Option<Instant>,
}

#[derive(Default)]
struct Window {
    growth: Growth,
    /// None until the controller has seen the workflow at rest.
    since: Option<Instant>,
    /// When it had enough runs.
    full_at: Option<Instant>,
    /// What comes before this is partly the last plan's.
    opens_at: Option<Instant>,
}

impl Tended {
    pub fn begin_version(&mut self, workflow: Arc<Workflow>) {
        let window = Window { since: Some(Instant::now()), ..Window::default() };
        *self = Self {
            workflow: Some(workflow),
            measured: self.measured.take(),
            window,
            ..Self::default()
        };
    }
}

impl Controller {
    pub(crate) fn tended(&self, workflow: &str) -> Arc<Mutex<Tended>> {
        let (mut all, cluster) = (self.tended.lock(), self.ledger.cluster());
        all.retain(|name, tended| Arc::strong_count(tended) > 1 || cluster.active(name).is_some());
        all.entry(workflow.to_owned()).or_default().clone()
    }

    pub(crate) async fn measure_forever(self: Arc<Self>, source: Source) {
        let mut counters = Counters::default();
        let mut last_read = Instant::now();
        let mut rounds = tokio::time::interval_at((last_read + ROUND).into(), ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            rounds.tick().await;
            let agents = self
                .sessions
                .borrow()
                .iter()
                .filter_map(|(node, s)| Some((*node, s.connection.clone()?)))
                .collect();
            let readings = source.read(&self.ledger.cluster(), agents).await;
            self.metrics.measuring.set(readings.is_ok().into());
            if readings.is_ok() || last_read.elapsed() > PATIENCE {
                self.report_measuring(readings.as_ref().err()).await;
            }
            let Ok(readings) = readings else { continue };
            *self.peaks.lock() = tally::peaks(&readings);
            let mut grown = counters.advance(readings);
            self.note_busy(&grown, std::mem::replace(&mut last_read, Instant::now()).elapsed());
            for (active, tended) in self.idle_workflows() {
                let round = (
                    grown.remove(&active.workflow).unwrap_or_default(),
                    counters.bytes_per_second(),
                );
                tokio::spawn(self.clone().tend(active, tended, Some(round)));
            }
        }
    }

    /// Apart from measuring, so that a node's loss is dealt with while that is down.
    pub(crate) fn follow_nodes(self: &Arc<Self>) {
        let cluster = self.ledger.cluster();
        let nodes =
            || cluster.members.iter().filter(|member| member.takes_work()).map(|member| member.id);
        for (active, tended) in
            self.idle_workflows().filter(|(_, tended)| !nodes().eq(tended.nodes.iter().copied()))
        {
            tokio::spawn(self.clone().tend(active, tended, None));
        }
    }

    /// The same, for one who holds the workflow's lock.
    pub(crate) async fn mend(&self, workflow: &str, tended: &mut Tended) {
        if let Some(active) = self.ledger.cluster().active(workflow)
            && self.improve(active, tended, None).await.is_err()
        {
            tended.nodes.clear();
        }
    }

    /// Those whose plan nobody is changing.
    fn idle_workflows(
        &self,
    ) -> impl Iterator<Item = (Arc<Deployment>, OwnedMutexGuard<Tended>)> + use<> {
        let (cluster, mut all) = (self.ledger.cluster(), self.tended.lock());
        let idle = cluster.in_stage(Stage::Active).filter_map(|active| {
            Some((
                active.clone(),
                all.entry(active.workflow.clone()).or_default().clone().try_lock_owned().ok()?,
            ))
        });
        idle.collect::<Vec<_>>().into_iter()
    }

    async fn tend(
        self: Arc<Self>,
        active: Arc<Deployment>,
        mut tended: OwnedMutexGuard<Tended>,
        round: Option<(Growth, Option<f64>)>,
    ) {
        let is_current =
            self.ledger.cluster().active(&active.workflow).is_some_and(|now| now.id == active.id);
        if !is_current || tended.retry_at.is_some_and(|at| Instant::now() < at) {
            return;
        }
        match self.improve(&active, &mut tended, round).await {
            Ok(()) | Err(Error::NoNodes) => {}
            Err(error) => {
                tracing::warn!(
                    "{} keeps its plan, as a new one could not start: {error}",
                    active.workflow
                );
                let pause = if matches!(error, Error::NodeLost) {
                    Duration::ZERO
                } else {
                    self.cooling_off
                };
                tended.retry_at = Instant::now().checked_add(pause);
                tended.nodes.clear();
                tended.judge.has_measured &= active.plan.explanation.estimated_seconds.is_some();
            }
        }
    }

    async fn improve(
        &self,
        active: &Arc<Deployment>,
        tended: &mut Tended,
        round: Option<(Growth, Option<f64>)>,
    ) -> Result<(), Error> {
        let nodes = self.nodes_for(&active.workflow)?;
        let workflow = match tended.workflow.clone() {
            Some(workflow) => workflow,
            None => {
                // This controller has just started. Counters hold all that came before.
                tended.judge.has_measured = active.plan.explanation.estimated_seconds.is_some();
                tended.window.opens_at =
                    tended.judge.has_measured.then(|| Instant::now() + MAX_SETTLING / 3);
                tended.workflow.insert(Arc::new(versions::compile(&active.version).await?)).clone()
            }
        };
        let change = match round {
            None => {
                tended.nodes = nodes.iter().map(|node| node.id).collect();
                let (workflow, measured, active) =
                    (workflow.clone(), tended.measured.clone(), active.clone());
                let plan = blocking(move || {
                    plan_for_nodes(&workflow, measured.as_deref(), &nodes, &active.plan)
                })
                .await;
                plan.map(|plan| (plan, Reason::Nodes))
            }
            Some((growth, bytes_per_second)) => {
                let Some((growth, time)) = self.fill_window(active, tended, growth) else {
                    return Ok(());
                };
                let measured = Arc::new(growth.measurements(time.as_secs_f64(), bytes_per_second));
                tended.measured = Some(measured.clone());
                let (mut judge, workflow, active) =
                    (std::mem::take(&mut tended.judge), workflow.clone(), active.clone());
                let (judge, change) = blocking(move || {
                    let reading = Reading {
                        seconds: measured.run_seconds,
                        runs_per_second: measured.runs_per_second,
                    };
                    let propose =
                        || Partitioner::new(&workflow, &measured, &nodes).best(Some(&active.plan));
                    let change = judge.hear(reading, Instant::now(), &active.plan, propose);
                    (judge, change)
                })
                .await;
                tended.judge = judge;
                change
            }
        };
        let Some((plan, reason)) = change else { return Ok(()) };
        tended.judge.has_measured &= reason != Reason::Nodes || tended.measured.is_some();
        let rollout = Rollout {
            workflow: &workflow,
            version: active.version.clone(),
            plan,
            reason: reason.sentence().to_owned(),
            check: if active.warm.is_some() || reason != Reason::Nodes {
                Check::Handlers
            } else {
                Check::Nothing
            },
            measured: tended.measured.as_deref(),
        };
        self.roll_out(rollout, |_| {}).await?;
        tracing::info!("{} has a new plan: {}", active.workflow, reason.sentence());
        self.metrics.repartitions.with_label_values(&[&active.workflow, reason.label()]).inc();
        let now = Instant::now();
        tended.judge.changed(active.plan.clone(), reason, now, self.cooling_off);
        if tended.judge.has_measured {
            tended.window = Window { opens_at: Some(now + LAG), ..Window::default() };
        }
        Ok(())
    }

    /// Returns the window, and how long it was, once it is complete.
    fn fill_window(
        &self,
        active: &Deployment,
        tended: &mut Tended,
        growth: Growth,
    ) -> Option<(Growth, Duration)> {
        let (window, now) = (&mut tended.window, Instant::now());
        let age = active.made_at.elapsed().unwrap_or_default();
        let mut retired = self
            .ledger
            .cluster()
            .in_stage(Stage::Retired)
            .map(|old| old.workflow.clone())
            .collect::<Vec<_>>();
        retired.retain(|workflow| *workflow == active.workflow);
        if !retired.is_empty() && age < MAX_SETTLING && tended.judge.has_measured {
            window.opens_at = Some(now + LAG);
        }
        if window.opens_at.is_some_and(|at| now < at)
            || window.growth.is_empty() && growth.is_empty()
        {
            *window = Window { since: Some(now), opens_at: window.opens_at, ..Window::default() };
            return None;
        }
        window.growth.add(growth);
        if window.growth.runs() < WINDOW_RUNS {
            return None;
        }
        let time = window.since.map_or(age, |since| now - since);
        // Runs may stop at 20, so the first window waits until every agent's part of them is in.
        let full_for = now - *window.full_at.get_or_insert(now);
        let is_complete =
            if tended.judge.has_measured { time >= WINDOW_TIME } else { full_for >= LAG };
        is_complete.then(|| {
            (
                std::mem::replace(window, Window { since: Some(now), ..Window::default() }).growth,
                time,
            )
        })
    }

    /// Keeps a moving average of the instances that each workflow has busy on each node.
    fn note_busy(&self, grown: &HashMap<String, Growth>, time: Duration) {
        const WEIGHT: f64 = 0.1;
        let (mut busy, cluster) = (self.busy.lock(), self.ledger.cluster());
        busy.values_mut().for_each(|busy| *busy *= 1.0 - WEIGHT);
        for (workflow, growth) in grown {
            for (node, seconds) in growth.busy_seconds() {
                // A long call is counted all at once, when it ends.
                let slots = cluster.member(node).map_or(0, |member| member.capacity.slots);
                *busy.entry((node, workflow.clone())).or_default() +=
                    (seconds / time.as_secs_f64()).min(slots.into()) * WEIGHT;
            }
        }
        busy.retain(|_, busy| *busy > 0.01);
    }

    async fn report_measuring(&self, problem: Option<&String>) {
        if self.ledger.cluster().measuring_problem.as_ref() == problem {
            return;
        }
        match problem {
            Some(problem) => tracing::warn!("plans stay as they are: {problem}"),
            None => tracing::info!("measurements are back"),
        }
        self.ledger.observe(|cluster| cluster.measuring_problem = problem.cloned()).await;
    }
}

/// None if the current plan will do.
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
    (plan.groups != current.groups).then_some(plan)
}
