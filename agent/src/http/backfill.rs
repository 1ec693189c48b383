//! Backfills, which have a workflow's coordinator start the runs of past firings.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use levada_api::shapes::Time;
use levada_api::{Caller, Problem, Segments, json_response, views};
use levada_proto::NodeId;
use levada_proto::cluster::instant_of;
use levada_system::blocking;
use levada_workflow::Workflow;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::nodes::{FromPeer, to_agent};
use super::problems::refused;
use super::state::Scheduling;
use super::times;
use crate::admission::Admission;
use crate::triggers::{Tables, run_of_firing};

/// The most firings in one backfill's range, and the most that may wait for one workflow.
const MAX_FIRINGS: usize = 1000;
const LOOKUPS_AT_ONCE: usize = 8;
const MICROS_PER_SECOND: u64 = 1_000_000;
const ROLE: &str = "fires this workflow's schedules";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// The start of the range, which is included: RFC 3339, a date, or a duration ago such as `7d`.
    from: String,
    /// Its end, which is included too. By default, and at the latest, now.
    to: Option<String>,
    /// The id of one schedule. By default all of the workflow's.
    schedule: Option<String>,
    /// Change nothing, and list the firings.
    #[serde(default)]
    dry_run: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Backfill {
    workflow: String,
    dry_run: bool,
    /// All firings in the range, oldest first.
    firings: Vec<Firing>,
    /// How many of them had no run, and will now get one.
    queued: usize,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Firing {
    schedule: String,
    scheduled_at: Time,
    /// The run that it had already, if any.
    run: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct CancelledBackfill {
    workflow: String,
    /// How many firings were still waiting, and will start no run.
    dropped: usize,
}

pub(super) async fn start(
    State(scheduling): State<Arc<Scheduling>>,
    workflow: Segments<String>,
    query: Result<Query<Wanted>, QueryRejection>,
    caller: Caller,
    request: Request,
) -> Result<Response, Problem> {
    let (name, Wanted { from, to, schedule, dry_run }) = (workflow?.0, query?.0);
    let (first, last) = read_range(&from, to.as_deref())?;
    if let Some(node) = other_coordinator(&scheduling.admission, &name, &request)? {
        return to_agent(&scheduling.nodes, node, request, ROLE).await;
    }
    let workflow = scheduling.admission.active(&name)?.version.workflow.clone();
    let shared = workflow.clone();
    let in_range = blocking(move || firings_of(&shared, schedule.as_deref(), first, last)).await?;
    let home = &scheduling.admission.home;
    let lookups = in_range
        .iter()
        .map(|&(instant, index)| run_of_firing(home, &name, &workflow.schedules[index], instant));
    let runs: Vec<_> = stream::iter(Vec::from_iter(lookups))
        .buffered(LOOKUPS_AT_ONCE)
        .try_collect()
        .await
        .map_err(refused)?;
    let (mut firings, mut lacking) = (Vec::new(), Vec::new());
    for ((instant, index), run) in in_range.into_iter().zip(runs) {
        let schedule = workflow.schedules[index].id.clone();
        lacking.extend(run.is_none().then(|| (schedule.clone(), instant)));
        let run = run.map(|(id, _)| id.to_string());
        firings.push(Firing { schedule, scheduled_at: Time::from_seconds(instant), run });
    }
    let (queued, warning) = (lacking.len(), warn_of_forgotten(&lacking, scheduling.history_age));
    if !dry_run && queued > 0 {
        let range =
            format!("{name} from {} to {}", Time::from_seconds(first), Time::from_seconds(last));
        change(scheduling, caller, &name, ("schedules backfill", range), |tables| {
            queue(tables, lacking)
        })
        .await?;
    }
    Ok(json_response(Backfill {
        workflow: name,
        dry_run,
        firings,
        queued,
        warnings: Vec::from_iter(warning),
    }))
}

pub(super) async fn cancel(
    State(scheduling): State<Arc<Scheduling>>,
    workflow: Segments<String>,
    caller: Caller,
    request: Request,
) -> Result<Response, Problem> {
    let workflow = workflow?.0;
    if let Some(node) = other_coordinator(&scheduling.admission, &workflow, &request)? {
        return to_agent(&scheduling.nodes, node, request, ROLE).await;
    }
    check_has_schedules(&scheduling.admission.active(&workflow)?.version.workflow)?;
    let drop_all = |tables: &mut Tables| {
        Ok(tables.values_mut().map(|it| std::mem::take(&mut it.backfill).len()).sum())
    };
    let dropped = change(
        scheduling,
        caller,
        &workflow,
        ("schedules backfill --cancel", workflow.clone()),
        drop_all,
    )
    .await?;
    Ok(json_response(CancelledBackfill { workflow, dropped }))
}

/// Returns the first and the last instant of the range, in seconds since 1970.
fn read_range(from: &str, to: Option<&str>) -> Result<(i64, i64), Problem> {
    let now = levada_system::wall_clock();
    let (from, to) =
        (times::read("from", from, now)?, to.map_or(Ok(now), |to| times::read("to", to, now))?);
    if from > now {
        return Err(Problem::bad_request("`from` is in the future"));
    } else if from > to {
        return Err(Problem::bad_request("`from` is later than `to`"));
    }
    Ok((from.div_ceil(MICROS_PER_SECOND) as i64, (to.min(now) / MICROS_PER_SECOND) as i64))
}

/// Returns the workflow's coordinator, or None if that is this node.
fn other_coordinator(
    admission: &Admission,
    workflow: &str,
    request: &Request,
) -> Result<Option<NodeId>, Problem> {
    let cluster = admission.cluster.borrow().clone();
    cluster.active(workflow).ok_or_else(|| views::unknown_workflow(workflow))?;
    cluster.why_no_coordinator(workflow).map_or(Ok(()), |why| Err(Problem::unavailable(why)))?;
    let is_from_peer = request.extensions().get::<FromPeer>().is_some();
    match cluster.coordinators.get(workflow) {
        Some(coordinator) if coordinator.node != admission.node && !is_from_peer => {
            Ok(Some(coordinator.node))
        }
        _ => Ok(admission.check_coordinator(workflow).map(|()| None)?),
    }
}

fn check_has_schedules(Workflow { name, schedules, .. }: &Workflow) -> Result<(), Problem> {
    match schedules.is_empty() {
        true => Err(Problem::new(StatusCode::CONFLICT, format!("`{name}` has no schedules"))),
        false => Ok(()),
    }
}

/// Returns the firings in the range, oldest first, each with the index of its schedule.
fn firings_of(
    workflow: &Workflow,
    only: Option<&str>,
    first: i64,
    last: i64,
) -> Result<Vec<(i64, usize)>, Problem> {
    check_has_schedules(workflow)?;
    let Workflow { name, schedules, .. } = workflow;
    if let Some(id) = only.filter(|id| schedules.iter().all(|schedule| schedule.id != *id)) {
        return Err(Problem::not_found(format!(
            "`{name}` has no schedule `{id}`; `levada schedules` lists their ids"
        )));
    }
    let mut firings = Vec::new();
    for (index, schedule) in
        schedules.iter().enumerate().filter(|(_, it)| only.is_none_or(|id| id == it.id))
    {
        let instants = schedule.firings.between(first - 1, last).take(MAX_FIRINGS + 1);
        firings.extend(instants.map(|instant| (instant, index)));
    }
    firings.sort_unstable();
    match firings.get(MAX_FIRINGS) {
        None => Ok(firings),
        Some(&(instant, _)) => Err(Problem::bad_request(format!(
            "a backfill may have {MAX_FIRINGS} firings, and this range has more; end it before {}",
            Time::from_seconds(instant)
        ))),
    }
}

/// Warns of the firings that are so old that their runs, if they had any, may have been forgotten.
fn warn_of_forgotten(firings: &[(String, i64)], history_age: Duration) -> Option<String> {
    let known_since = instant_of(SystemTime::now().checked_sub(history_age)?);
    let count = firings.iter().filter(|(_, instant)| *instant < known_since).count();
    (count > 0).then(|| {
        let since = Time::from_seconds(known_since);
        format!("runs that ended before {since} are forgotten, so {count} of these firings may have had a run already")
    })
}

/// Adds firings to their schedules' backfills, either all or none. Returns how many are new there.
fn queue(tables: &mut Tables, firings: Vec<(String, i64)>) -> Result<usize, Problem> {
    let waiting =
        |tables: &Tables| tables.values().map(|table| table.backfill.len()).sum::<usize>();
    let (before, mut changed) = (waiting(tables), tables.clone());
    for (schedule, instant) in firings {
        let replaced =
            || Problem::unavailable("a new version has changed the schedules; try again");
        changed.get_mut(&schedule).ok_or_else(replaced)?.backfill.insert(instant);
    }
    if waiting(&changed) > MAX_FIRINGS {
        let detail = format!(
            "{before} firings of earlier backfills are still waiting, and at most {MAX_FIRINGS} may; try again later"
        );
        return Err(Problem::new(StatusCode::CONFLICT, detail));
    }
    *tables = changed;
    Ok(waiting(tables) - before)
}

/// Makes a change that returns how many firings it affects, and audits it unless that is none. It
/// has a task of its own, so that a client that hangs up leaves nothing half done.
async fn change(
    scheduling: Arc<Scheduling>,
    caller: Caller,
    workflow: &str,
    (action, target): (&'static str, String),
    change: impl FnOnce(&mut Tables) -> Result<usize, Problem> + Send + 'static,
) -> Result<usize, Problem> {
    let workflow = workflow.to_owned();
    let task = tokio::spawn(async move {
        let unsaved = |why| {
            Problem::unavailable(format!("the backfill of `{workflow}` cannot be changed: {why}"))
        };
        let count = scheduling.schedules.change(&workflow, change).await.map_err(unsaved)??;
        if count > 0 {
            let target = format!("{target}: {count} firing(s)");
            scheduling.audit.record(caller.entry(action, target, Some(&workflow))).await;
        }
        Ok(count)
    });
    task.await.map_err(|_| Problem::unavailable("the agent is stopping"))?
}
