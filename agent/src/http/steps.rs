//! A run's timeline: what each node has on record of its steps, and those that are under way.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use axum::routing::get;
use levada_api::shapes::Time;
use levada_api::{Caller, Problem, Segments, json_response};
use levada_instance::Mask;
use levada_proto::RunId;
use levada_steplog::{
    self as steplog, Loss, Micros, Outcome, RunClock, Source, Work, critical_path,
};
use levada_system::blocking;
use rustc_hash::FxHashSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::dropped::{Dropped, Kind};
use super::masks::mask_logged;
use super::nodes::Gathered;
use super::paging::page_size;
use super::problems::unknown_run;
use super::runs;
use super::state::Records;

const DEFAULT_STEPS: usize = 10_000;
const MAX_STEPS: usize = 100_000;

/// Bounds how many timelines are made at once. Each needs all of its run's records in memory,
/// however few are asked for.
static PERMITS: Semaphore = Semaphore::const_new(4);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// By default 10,000, and at most 100,000. Failures and the critical path are the last to be left out.
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Steps {
    /// By redrive, and then in the order that they were queued.
    steps: Vec<Step>,
    /// How many more are on record.
    omitted: usize,
    /// Whether the run has had more than a node keeps.
    truncated: bool,
    /// Why steps that ran are not on record.
    dropped: Vec<Dropped>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
}

/// One attempt at one execution of a step, on one node.
#[derive(Serialize, JsonSchema)]
pub(super) struct Attempt {
    step: String,
    /// The index of each `foreach` around the step.
    items: Vec<u32>,
    /// The turn of each `loop` around it.
    turns: Vec<u32>,
    attempt: u32,
    /// How often the run had been redriven when this began.
    redrive: u32,
    node: String,
}

impl Attempt {
    pub fn new(
        Source { step, items, iterations, attempt }: Source,
        redrive: u32,
        node: &str,
    ) -> Self {
        let (items, turns) = (items.into_vec(), iterations.into_vec());
        Self { step: step.into_owned(), items, turns, attempt, redrive, node: node.to_owned() }
    }
}

#[derive(Serialize, JsonSchema)]
struct Step {
    #[serde(flatten)]
    attempt: Attempt,
    /// `call`, `sleep`, `wait` or `workflow`.
    kind: &'static str,
    /// Its function, signal or workflow.
    target: Option<String>,
    /// `queued`, `running`, `succeeded`, `failed` or `cancelled`.
    status: &'static str,
    /// By its node's clock.
    queued_at: Time,
    /// From the run's acceptance to `queued_at`, without the pause before each redrive.
    start_seconds: f64,
    /// Its wait for an instance, but for a cold start.
    queue_seconds: f64,
    cold_start_seconds: f64,
    run_seconds: f64,
    /// Of its instance's memory.
    peak_bytes: Option<u64>,
    input_bytes: u64,
    output_bytes: u64,
    /// Whether it is on the run's critical path.
    critical: bool,
    error: Option<StepError>,
}

#[derive(Serialize, JsonSchema)]
struct StepError {
    kind: &'static str,
    r#type: Option<String>,
    /// Its first 2 KiB.
    message: String,
}

/// The steps of a run that one node knows, and why any are missing.
#[derive(Serialize, Deserialize)]
pub(super) struct Known {
    pub steps: Vec<steplog::Step<'static>>,
    pub losses: BTreeSet<Loss>,
}

pub(super) async fn list(
    State(records): State<Arc<Records>>,
    id: Segments<String>,
    caller: Caller,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Problem> {
    let run = runs::find(&records.home, &id?.0, &caller).await?;
    let limit = page_size(query?.limit, DEFAULT_STEPS, MAX_STEPS)?;
    let _permit = PERMITS.acquire().await;
    let ask = |node| records.nodes.ask_for(node, format!("/peer/steps/{}", run.id));
    let known = records.nodes.gather(look(&records, run.id), ask).await;
    // The mask is made afterwards, so that it has every secret that these steps can have seen.
    let mut steps = known.answers.iter().flat_map(|(_, known)| &known.steps);
    let mask = match steps.any(|step| matches!(step.outcome, Outcome::Failed(_))) {
        true => records.masks.for_messages(&run).await?,
        false => Mask::default(),
    };
    Ok(blocking(move || {
        let mut arranged = arrange(known, run.head.created_at, limit);
        for error in arranged.steps.iter_mut().filter_map(|step| step.error.as_mut()) {
            error.r#type = error.r#type.take().map(|class| mask.text(class));
            error.message = mask_logged(&mask, &error.message);
        }
        json_response(arranged)
    })
    .await)
}

/// Returns the routes that only peers reach.
pub(super) fn peer_routes(records: Arc<Records>) -> Router {
    Router::new().route("/peer/steps/{run}", get(tell_peer)).with_state(records)
}

async fn tell_peer(
    State(records): State<Arc<Records>>,
    id: Segments<String>,
) -> Result<Response, Problem> {
    let id = id?.0;
    let known = look(&records, id.parse().map_err(|()| unknown_run(&id))?).await;
    Ok(blocking(move || json_response(known)).await)
}

pub(super) async fn look(records: &Records, run: RunId) -> Known {
    // Steps under way are read first, so that one that ends meanwhile is seen twice rather than
    // never.
    let (recorder, describer) = (records.recorder.clone(), records.recorder.clone());
    let under_way = records.shards.query(move |shard, now| describer.under_way(shard, run, now));
    let mut under_way = under_way.await.concat();
    blocking(move || {
        let (mut steps, losses) = recorder.step_log.steps(run);
        let identity = |step: &steplog::Step| (step.execution(), step.queued_at);
        let ended: FxHashSet<_> = steps.iter().map(identity).collect();
        under_way.retain(|step| !ended.contains(&identity(step)));
        steps.append(&mut under_way);
        Known { steps, losses }
    })
    .await
}

fn arrange(
    Gathered { answers, missing_nodes }: Gathered<Known>,
    accepted_at: Micros,
    limit: usize,
) -> Steps {
    let truncated = answers.iter().any(|(_, known)| known.losses.contains(&Loss::RunLimit));
    let dropped = answers.iter().flat_map(|(member, known)| {
        known.losses.iter().map(|loss| Dropped::new(Kind::Steps, &member.name, *loss))
    });
    let dropped = dropped.collect();
    let (members, known): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
    let by_node = members.iter().zip(known);
    let mut all: Vec<_> = by_node
        .flat_map(|(member, known)| known.steps.into_iter().map(move |step| (step, &*member.name)))
        .collect();
    let path = critical_path(all.iter().map(|(step, _)| step));
    let clock = RunClock::new(accepted_at, all.iter().map(|(step, _)| step));
    let omitted = all.len().saturating_sub(limit);
    if omitted > 0 {
        let interest = |step: &steplog::Step| match step.outcome {
            Outcome::Failed(_) => 0,
            Outcome::Running => 1,
            _ if path.contains(&step.execution()) => 2,
            _ => 3,
        };
        all.sort_by_cached_key(|(step, _)| (interest(step), Reverse(step.redrive), step.queued_at));
        all.truncate(limit);
    }
    all.sort_by_key(|(step, _)| (step.redrive, step.queued_at, step.source.items.clone()));
    let steps = all.into_iter().map(|(step, node)| {
        describe(path.contains(&step.execution()), clock.start_of(&step), step, node)
    });
    Steps { steps: steps.collect(), omitted, truncated, dropped, missing_nodes }
}

fn describe(critical: bool, start: Micros, step: steplog::Step, node: &str) -> Step {
    let seconds = |micros: Micros| micros as f64 / 1e6;
    let (kind, target) = kind_and_target(step.work);
    Step {
        attempt: Attempt::new(step.source, step.redrive, node),
        kind,
        target,
        status: step.outcome.name(),
        queued_at: Time::from_micros(step.queued_at),
        start_seconds: seconds(start),
        queue_seconds: seconds(step.queue),
        cold_start_seconds: seconds(step.cold_start),
        run_seconds: seconds(step.run),
        peak_bytes: step.peak_bytes,
        input_bytes: step.input_bytes,
        output_bytes: step.output_bytes,
        critical,
        error: match step.outcome {
            Outcome::Failed(error) => Some(StepError {
                kind: error.kind.name(),
                r#type: error.class,
                message: error.message,
            }),
            _ => None,
        },
    }
}

pub(super) fn kind_and_target(work: Work) -> (&'static str, Option<String>) {
    match work {
        Work::Call { function } => ("call", Some(function.into())),
        Work::Sleep => ("sleep", None),
        Work::Wait { signal } => ("wait", Some(signal.into())),
        Work::Child { workflow } => ("workflow", Some(workflow.into())),
    }
}

/// Reads the query's parameter `name`, which lists a step's items or turns.
pub(super) fn indexes(name: &str, list: Option<String>) -> Result<Option<Vec<u32>>, Problem> {
    let indexes = list.map(|list| list.split_terminator(',').map(str::parse).collect()).transpose();
    indexes.map_err(|_| {
        Problem::bad_request(format!("`{name}` must be indexes, such as `3` or `3,0`"))
    })
}
