//! What one node knows of the attempts at one step, and how the run's home asks for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use levada_api::{Problem, Segments, join_chunks, json_response};
use levada_proto::{NodeId, RunId};
use levada_steplog::{FailedAttempt, Loss, Outcome, Position, Snapshot, Step};
use levada_system::blocking;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::shown::unreadable;
use super::sources::Execution;
use crate::http::nodes::{Gathered, to_agent};
use crate::http::problems::unknown_run;
use crate::http::state::Records;
use crate::http::steps;

/// The most attempts in one answer. The earliest are left out.
pub(super) const MAX_ATTEMPTS: usize = 100;

#[derive(Serialize, Deserialize)]
pub(super) struct Known {
    /// The attempts that have no entry as failures.
    pub steps: Vec<Step<'static>>,
    pub failed: Vec<(Position, FailedAttempt)>,
    pub omitted: usize,
    /// Another execution of the same step, which has failed if the flag is true.
    pub example: Option<(bool, Execution)>,
    pub step_losses: BTreeSet<Loss>,
    pub failure_losses: BTreeSet<Loss>,
}

pub(super) async fn gather(records: &Records, run: RunId, wanted: &Execution) -> Gathered<Known> {
    let path =
        format!("/peer/attempts/{run}/{}", hex::encode(serde_json::json!(wanted).to_string()));
    let ask = |node| records.nodes.ask_for(node, path.clone());
    records.nodes.gather(look(records, run, wanted.clone()), ask).await
}

pub(super) async fn tell_peer(
    State(records): State<Arc<Records>>,
    path: Segments<(String, String)>,
) -> Result<Response, Problem> {
    let (id, wanted) = path?.0;
    let wanted = hex::decode(wanted).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let wanted = wanted.ok_or_else(|| Problem::bad_request("that names no step"))?;
    let known = look(&records, id.parse().map_err(|()| unknown_run(&id))?, wanted).await;
    Ok(blocking(move || json_response(known)).await)
}

async fn look(records: &Records, run: RunId, wanted: Execution) -> Known {
    let steps::Known { mut steps, losses: step_losses } = steps::look(records, run).await;
    let recorder = records.recorder.clone();
    recorder.failures.flush().await;
    blocking(move || {
        steps.retain(|step| step.source.step == wanted.step);
        let has_failed = |step: &&Step| matches!(step.outcome, Outcome::Failed(_));
        let example = steps.iter().rfind(has_failed).or(steps.first()).map(|step| {
            let (items, turns) = (step.source.items.to_vec(), step.source.iterations.to_vec());
            (has_failed(&step), Execution { step: wanted.step.clone(), items, turns })
        });
        let is_wanted = |Step { source, .. }: &Step| {
            source.step == wanted.step
                && *source.items == *wanted.items
                && *source.iterations == *wanted.turns
        };
        let mut failed = Vec::new();
        let failure_losses = recorder.step_log.failures.read(run, |position, attempt| {
            failed.extend(is_wanted(&attempt.step).then_some((position, attempt)));
        });
        let identity = |step: &Step| (step.execution(), step.source.attempt, step.queued_at);
        let detailed = FxHashSet::from_iter(failed.iter().map(|(_, it)| identity(&it.step)));
        steps.retain(|step| is_wanted(step) && !detailed.contains(&identity(step)));
        let omitted = keep_last(&mut steps) + keep_last(&mut failed);
        Known { steps, failed, omitted, example, step_losses, failure_losses }
    })
    .await
}

/// Keeps the last `MAX_ATTEMPTS`, and returns how many it has dropped.
pub(super) fn keep_last<T>(attempts: &mut Vec<T>) -> usize {
    attempts.drain(..attempts.len().saturating_sub(MAX_ATTEMPTS)).len()
}

/// Fetches the whole arguments of a failed attempt from the node that has them.
pub(super) async fn arguments_at(
    records: &Records,
    run: RunId,
    node: NodeId,
    position @ Position { segment, offset }: Position,
) -> Result<Option<Snapshot>, Problem> {
    if node == records.nodes.own {
        let step_log = records.recorder.step_log.clone();
        return Ok(blocking(move || step_log.failures.arguments(run, position)).await);
    }
    let request = Request::get(format!("/peer/arguments/{run}/{segment}/{offset}"));
    let request = request.body(Body::empty()).expect("its path is made of numbers");
    let answer = to_agent(&records.nodes, node, request, "has these arguments").await?;
    if answer.status() != StatusCode::OK {
        return Ok(None);
    }
    let chunks = answer.into_body().into_data_stream().try_collect().await;
    let bytes = join_chunks(chunks.map_err(|error| unreadable("the arguments", error))?).await;
    Ok(blocking(move || Snapshot::decode(&bytes)).await)
}

pub(super) async fn give_arguments(
    State(records): State<Arc<Records>>,
    path: Segments<(String, u64, u64)>,
) -> Result<Response, Problem> {
    let (id, segment, offset) = path?.0;
    let (run, position) =
        (id.parse().map_err(|()| unknown_run(&id))?, Position { segment, offset });
    let kept = arguments_at(&records, run, records.nodes.own, position).await?;
    let kept = kept.ok_or_else(|| Problem::not_found("those arguments are not on record"))?;
    Ok(blocking(move || kept.encode()).await.into_response())
}
