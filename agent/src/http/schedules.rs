//! The list of schedules. Each workflow's coordinator says how far its own have got.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use levada_api::shapes::Time;
use levada_api::{Caller, Problem, Segments, json_response, views};
use levada_home::Status;
use levada_proto::cluster::instant_of;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::coop::consume_budget;
use tokio::time::{Duration, timeout};

use super::state::Scheduling;
use crate::triggers::{Skipped, run_of_firing};
use crate::version::{Closed, Deployed};

/// How long a coordinator may take to answer.
const PATIENCE: Duration = Duration::from_secs(4);
/// How long it may in turn wait for the home of a schedule's last run.
const HOME_PATIENCE: Duration = Duration::from_secs(1);
const WORKFLOWS_AT_ONCE: usize = 32;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// Only the schedules of this workflow.
    workflow: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Schedules {
    schedules: Vec<Schedule>,
    /// The coordinators that did not answer. Their schedules have null for `last` and the counts.
    missing_nodes: BTreeSet<String>,
}

#[derive(Serialize, JsonSchema)]
struct Schedule {
    workflow: String,
    /// It is the same in every version with the same `cron` and `timezone`.
    id: String,
    cron: String,
    timezone: String,
    paused: bool,
    /// The next firing. Null while it is paused.
    next_at: Option<Time>,
    #[serde(flatten)]
    progress: Progress,
}

/// What only the coordinator knows of a schedule.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct Progress {
    /// The run of the newest firing that has one.
    last: Option<LastRun>,
    /// How many of its firings started no run.
    skipped: Option<u64>,
    skipped_by_reason: Option<Skipped>,
    /// How many firings of a backfill have yet to start their runs.
    backfilling: Option<usize>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct LastRun {
    run: String,
    scheduled_at: Time,
    /// Null if the run's home did not answer.
    #[schemars(with = "Option<String>")]
    status: Option<Status>,
}

/// The progress of one workflow's schedules, by their ids.
type ProgressById = BTreeMap<String, Progress>;

pub(super) async fn list(
    State(scheduling): State<Arc<Scheduling>>,
    query: Result<Query<Wanted>, QueryRejection>,
    caller: Caller,
) -> Result<Response, Problem> {
    let (wanted, admission) = (query?.0.workflow, &scheduling.admission);
    let (serving, cluster) =
        (admission.serving.borrow().clone(), admission.cluster.borrow().clone());
    if serving.closed == Some(Closed::Starting) {
        return Err(Problem::unavailable(Closed::Starting.to_string()));
    } else if let Some(name) = &wanted {
        caller.check(name)?;
        cluster.active(name).ok_or_else(|| views::unknown_workflow(name))?;
    }
    let is_listed = |Deployed { version, deployment }: &&Deployed| {
        let name = &deployment.workflow;
        !version.workflow.schedules.is_empty()
            && caller.reaches(name)
            && wanted.as_ref().is_none_or(|it| it == name)
    };
    let listed: Vec<Deployed> =
        serving.catalog.active.values().filter(is_listed).cloned().collect();
    let asking = Vec::from_iter(
        listed.iter().map(|it| ask_coordinator(&scheduling, &it.deployment.workflow)),
    );
    let answers: Vec<_> = stream::iter(asking).buffered(WORKFLOWS_AT_ONCE).collect().await;
    let (mut schedules, mut missing_nodes) = (Vec::new(), BTreeSet::new());
    for (Deployed { version, deployment }, mut answer) in listed.iter().zip(answers) {
        consume_budget().await;
        let workflow = &deployment.workflow;
        let coordinator = cluster.coordinators.get(workflow).and_then(|it| cluster.member(it.node));
        missing_nodes
            .extend(coordinator.filter(|_| answer.is_none()).map(|node| node.name.clone()));
        let (paused, now) =
            (cluster.pauses_of(workflow).is_paused(), instant_of(SystemTime::now()));
        schedules.extend(version.workflow.schedules.iter().map(|schedule| Schedule {
            workflow: workflow.clone(),
            id: schedule.id.clone(),
            cron: schedule.cron.clone(),
            timezone: schedule.timezone.clone(),
            paused,
            next_at: schedule.firings.next_after(now).filter(|_| !paused).map(Time::from_seconds),
            progress: answer.as_mut().and_then(|all| all.remove(&schedule.id)).unwrap_or_default(),
        }));
    }
    Ok(json_response(Schedules { schedules, missing_nodes }))
}

async fn ask_coordinator(scheduling: &Scheduling, workflow: &str) -> Option<ProgressById> {
    let nodes = &scheduling.nodes;
    let node = nodes.cluster.borrow().coordinators.get(workflow)?.node;
    let ask = async {
        match node == nodes.own {
            true => progress(scheduling, workflow).await,
            false => nodes.ask_for(node, format!("/peer/progress/{workflow}")).await,
        }
    };
    timeout(PATIENCE, ask).await.ok()?
}

pub(super) async fn tell_peer_progress(
    State(scheduling): State<Arc<Scheduling>>,
    workflow: Segments<String>,
) -> Result<Response, Problem> {
    let progress = progress(&scheduling, &workflow?.0).await;
    progress.map(json_response).ok_or_else(|| Problem::unavailable("this node cannot tell now"))
}

pub(super) async fn tell_peer_status(
    State(scheduling): State<Arc<Scheduling>>,
    run: Segments<String>,
) -> Result<Response, Problem> {
    let run = run?.0.parse().ok().and_then(|id| scheduling.admission.home.find(id));
    Ok(json_response(run.map(|run| run.status())))
}

/// Returns None if this node cannot speak for the workflow now.
async fn progress(scheduling: &Scheduling, workflow: &str) -> Option<ProgressById> {
    let Scheduling { admission, nodes, timetables, .. } = scheduling;
    admission.check_coordinator(workflow).ok()?;
    let version = admission.serving.borrow().catalog.active.get(workflow)?.version.clone();
    let (mut tables, mut all) = (timetables.latest_of(workflow), ProgressById::new());
    for schedule in &version.workflow.schedules {
        let (table, mut last) = (tables.remove(&schedule.id).unwrap_or_default(), None);
        if let Some(instant) = table.newest.max(table.last)
            && let Some((run, mut status)) =
                run_of_firing(&admission.home, workflow, schedule, instant).await.ok()?
        {
            if status.is_none() {
                let ask = nodes.ask_for::<Option<Status>>(run.home, format!("/peer/status/{run}"));
                status = timeout(HOME_PATIENCE, ask).await.ok().flatten().flatten();
            }
            last = Some(LastRun {
                run: run.to_string(),
                scheduled_at: Time::from_seconds(instant),
                status,
            });
        }
        let progress = Progress {
            last,
            skipped: Some(table.skipped.by_reason().iter().map(|(_, count)| count).sum()),
            skipped_by_reason: Some(table.skipped),
            backfilling: Some(table.backfill.len()),
        };
        all.insert(schedule.id.clone(), progress);
    }
    Some(all)
}
