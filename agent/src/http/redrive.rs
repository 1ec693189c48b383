//! Redriving a run, or only saying what that would keep.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use levada_api::{Caller, Problem, Segments, json_response};
use levada_home::{Preview, Redrive};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::describe;
use super::problems::refused;
use super::runs::{Wait, acknowledge, find};
use super::state::RunStarter;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    /// `true` waits for the run's end, and a duration such as `30s` at most that long.
    wait: Option<String>,
    /// `latest` goes on with the workflow's active version, in place of the run's own.
    version: Option<String>,
    /// The id of a step to do again, with all that follows it.
    from: Option<String>,
    /// Answer 409 unless the run has been redriven this often, so that a repeat does no harm.
    redrives: Option<u32>,
    /// Change nothing, and say what the redrive would keep.
    #[serde(default)]
    dry_run: bool,
}

/// What a redrive would do.
#[derive(Serialize, JsonSchema)]
pub(super) struct RedrivePreview {
    run: String,
    /// The one that it would go on with.
    version: String,
    /// By step, how many finished calls, waits and child runs it would keep.
    kept: BTreeMap<String, u64>,
    /// The same for those that it would not keep.
    dropped: BTreeMap<String, u64>,
}

/// The run, or with `dry_run` a preview.
#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "it only describes the answer")]
pub(super) enum Answer {
    Run(Box<describe::Run>),
    Preview(RedrivePreview),
}

pub(super) async fn redrive(
    State(starter): State<Arc<RunStarter>>,
    id: Segments<String>,
    caller: Caller,
    query: Result<Query<Wanted>, QueryRejection>,
) -> Result<Response, Problem> {
    let (levada_home::Run { id, head, .. }, Wanted { wait, version, from, redrives, dry_run }) =
        (find(&starter.runs.home, &id?.0, &caller).await?, query?.0);
    let how = Redrive { takes_latest: takes_latest(version.as_deref())?, from };
    let wait = Wait::parse(wait.as_deref())?;
    if let Some(expected) = redrives.filter(|expected| *expected != head.redrives) {
        let detail =
            format!("run {id} has been redriven {} time(s), not {expected}", head.redrives);
        return Err(Problem::new(StatusCode::CONFLICT, detail));
    }
    if dry_run {
        let Preview { version, counts } =
            starter.runs.home.preview_redrive(id, &how).await.map_err(refused)?;
        let (run, version) = (id.to_string(), version.to_string());
        let (kept, dropped) = (counts.kept, counts.dropped);
        return Ok(json_response(RedrivePreview { run, version, kept, dropped }));
    }
    starter.admission.check_open()?;
    let run = starter.runs.home.redrive_if(id, &how, redrives).await.map_err(refused)?;
    starter.runs.audit.record(caller.entry("redrive", id, Some(&run.head.workflow))).await;
    acknowledge(&starter.runs, run, wait).await
}

/// Reads the parameter `version`.
pub(super) fn takes_latest(version: Option<&str>) -> Result<bool, Problem> {
    match version {
        None | Some("latest") => Ok(version.is_some()),
        Some(_) => Err(Problem::bad_request("`version` must be `latest`, or be left out")),
    }
}
