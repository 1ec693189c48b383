//! One step of a run: each attempt, with what it was given and how it ended.
//!
//! The nodes' step logs have the attempts, and the arguments and traces of those that failed. The
//! home's records add a result, and the arguments of the latest attempts.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use levada_api::{Caller, Problem, Segments, json_response};
use levada_home::{End, Run, Status};
use levada_proto::cluster::Member;
use levada_proto::{NodeId, RunId};
use levada_steplog::{FailedAttempt, Position, Snapshot};
use levada_system::blocking;
use levada_workflow::OpKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::attempts::{self, Known, arguments_at, keep_last};
use super::found::{AttemptValues, Found, Logged};
use super::sources::{Execution, Sources};
use crate::http::dropped::{Dropped, Kind};
use crate::http::nodes::Gathered;
use crate::http::steps::indexes;
use crate::version::Version;

/// The most large arguments that are fetched for one answer. Earlier attempts get a preview.
const FETCHED_BYTES: u64 = 64 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// The index of each `foreach` around the step, such as `3` or `3,0`.
    items: Option<String>,
    /// The turn of each `loop` around it, in the same form.
    turns: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct StepValues {
    step: String,
    items: Vec<u32>,
    turns: Vec<u32>,
    /// The last 100, oldest first.
    attempts: Vec<AttemptValues>,
    /// How many earlier ones are on record.
    omitted: usize,
    /// Why attempts, or their arguments or traces, are not on record.
    dropped: Vec<Dropped>,
    /// Those that did not answer.
    missing_nodes: Vec<String>,
    /// What else is missing, as sentences for people.
    warnings: Vec<String>,
}

pub(super) async fn show(
    State(sources): State<Arc<Sources>>,
    path: Segments<(String, String)>,
    caller: Caller,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Problem> {
    let ((id, step), Wanted { items, turns }) = (path?.0, query?.0);
    let (items, turns) = (indexes("items", items)?, indexes("turns", turns)?);
    let wanted =
        Execution { step, items: items.unwrap_or_default(), turns: turns.unwrap_or_default() };
    let run = sources.find(&id, &caller).await?;
    let _permit = sources.permits.acquire().await;
    let version = sources.version(&run).await;
    let (mask, Gathered { answers, missing_nodes }) = tokio::join!(
        sources.records.masks.for_values(&run, version.as_ref()),
        attempts::gather(&sources.records, run.id, &wanted),
    );
    let (mask, example) = (mask?, example(&answers));
    let (attempts, omitted, dropped) = merge(answers);

    let mut warnings = Vec::new();
    let [arguments, result] = match attempts.last() {
        Some(last) if last.has_whole_arguments() && last.step.redrive == run.head.redrives => {
            [None, None]
        }
        _ => sources.on_record(&run, version.as_ref(), &wanted).await.unwrap_or_else(|why| {
            warnings.push(format!("the run's records cannot be read: {why}"));
            [None, None]
        }),
    };
    let found = Found {
        run: run.id,
        redrives: run.head.redrives,
        large: fetch_large(&sources, run.id, &attempts).await,
        end: end_if_blamed(&sources, &run, &wanted).await,
        work: version.and_then(|version| work_of(&version, &wanted.step)),
        wanted: wanted.clone(),
        attempts,
        arguments,
        result,
    };
    blocking(move || {
        let attempts = found.describe(&mask);
        if attempts.is_empty() && dropped.is_empty() && missing_nodes.is_empty() {
            let hint = match example {
                Some(other) => format!("name one item or turn of it, such as `{other}`"),
                None => format!("`levada show {id}` lists those that are"),
            };
            return Err(Problem::not_found(format!(
                "no attempt at `{wanted}` is on record; {hint}"
            )));
        }
        let Execution { step, items, turns } = wanted;
        Ok(json_response(StepValues {
            step,
            items,
            turns,
            attempts,
            omitted,
            dropped,
            missing_nodes,
            warnings,
        }))
    })
    .await
}

/// Returns an execution of the step that is on record, a failed one if there is any.
fn example(answers: &[(Member, Known)]) -> Option<Execution> {
    let examples = answers.iter().filter_map(|(_, known)| known.example.as_ref());
    examples.max_by_key(|(has_failed, _)| *has_failed).map(|(_, example)| example.clone())
}

/// Puts the nodes' attempts in order. Also returns how many are left out, and why any are missing.
fn merge(answers: Vec<(Member, Known)>) -> (Vec<Logged>, usize, Vec<Dropped>) {
    let (mut attempts, mut omitted, mut dropped) = (Vec::new(), 0, Vec::new());
    for (node, known) in answers {
        let first = attempts.len();
        let plain = known.steps.into_iter().map(|step| (step, None));
        let failed = known.failed.into_iter().map(|entry| (entry.1.step.clone(), Some(entry)));
        attempts.extend(plain.chain(failed).map(|(step, entry)| Logged {
            node: node.clone(),
            step,
            entry,
        }));
        omitted += known.omitted;
        let say = |kind, loss| Dropped::new(kind, &node.name, loss);
        dropped.extend(known.step_losses.into_iter().map(|loss| say(Kind::Steps, loss)));
        if attempts[first..].iter().any(|it| it.has_failed() && !it.has_whole_arguments()) {
            dropped.extend(known.failure_losses.into_iter().map(|loss| say(Kind::Failures, loss)));
        }
    }
    attempts.sort_by_key(|Logged { step, .. }| (step.redrive, step.queued_at, step.source.attempt));
    omitted += keep_last(&mut attempts);
    (attempts, omitted, dropped)
}

async fn fetch_large(
    sources: &Sources,
    run: RunId,
    attempts: &[Logged],
) -> BTreeMap<(NodeId, Position), Snapshot> {
    let (mut large, mut bytes) = (BTreeMap::new(), 0);
    for Logged { node, step, entry } in attempts.iter().rev() {
        let Some((position, FailedAttempt { large: Some(key), .. })) = entry else { continue };
        if !large.contains_key(&(node.id, *key)) && bytes + step.input_bytes <= FETCHED_BYTES {
            bytes += step.input_bytes;
            let kept = arguments_at(&sources.records, run, node.id, *position).await;
            large.extend(kept.ok().flatten().map(|kept| ((node.id, *key), kept)));
        }
    }
    large
}

async fn end_if_blamed(sources: &Sources, run: &Run, wanted: &Execution) -> Option<Arc<End>> {
    run.head.ended.filter(|ended| ended.status == Status::Failed)?;
    let end = sources.records.home.end_of(run).await.ok()??;
    let failure = end.failure.as_ref()?;
    (failure.step.as_ref() == Some(&wanted.step) && *failure.items == *wanted.items).then_some(end)
}

fn work_of(version: &Version, step: &str) -> Option<(&'static str, Option<String>)> {
    let mut ops = version.workflow.graph.ops().filter(|(_, op)| op.label == step);
    ops.find_map(|(_, op)| match &op.kind {
        OpKind::Call(call) => {
            Some(("call", Some(version.workflow.functions[call.function].name.clone())))
        }
        OpKind::Child { workflow, .. } => Some(("workflow", Some(workflow.to_string()))),
        OpKind::Wait { .. } => Some(("wait", None)),
        _ => None,
    })
}
