//! One run's routes, at its home.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use levada_api::{Caller, Problem, Segments, json_response};
use levada_home::{End, Run, Signal, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problems::{refused, unknown_run};
use super::state::Runs;
use super::{describe, input, keys};
use crate::home::Home;

pub(super) type WaitQuery = Result<Query<Waiting>, QueryRejection>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Waiting {
    /// `true` waits for the run's end, and a duration such as `30s` at most that long.
    pub wait: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Showing {
    /// `true` waits for the run's end, and a duration such as `30s` at most that long.
    wait: Option<String>,
    /// `false` gives null in place of the output, which may be large.
    output: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Cancelling {
    /// Do not run its `finally` blocks, or wait for them.
    #[serde(default)]
    force: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Signalled {
    run: String,
    signal: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    No,
    For(Duration),
    ToTheEnd,
}

impl Wait {
    pub fn read(query: WaitQuery) -> Result<Self, Problem> {
        Self::parse(query?.wait.as_deref())
    }

    pub fn parse(text: Option<&str>) -> Result<Self, Problem> {
        match text {
            None | Some("false") => Ok(Self::No),
            Some("true" | "") => Ok(Self::ToTheEnd),
            Some(text) => levada_workflow::parse_duration(text).map(Self::For).ok_or_else(|| {
                Problem::bad_request("`wait` must be `true`, `false` or a duration such as `30s`")
            }),
        }
    }

    /// Waits for the run's end at whichever home, and returns the run.
    async fn on(self, home: &Home, run: Run) -> Result<Run, Problem> {
        let waited = match self {
            Self::No => Ok(run),
            Self::For(limit) => tokio::time::timeout(limit, home.wait_anywhere(run.clone()))
                .await
                .unwrap_or(Ok(run)),
            Self::ToTheEnd => home.wait_anywhere(run).await,
        };
        waited.map_err(refused)
    }
}

/// Answers for a run that has just been started, or started again.
pub(super) async fn acknowledge(runs: &Runs, run: Run, wait: Wait) -> Result<Response, Problem> {
    let (run, end) = wait_for(runs, run, wait).await?;
    if end.is_none() {
        run.wait_until_durable().await.map_err(refused)?;
    }
    let status =
        if end.is_some() && wait != Wait::No { StatusCode::OK } else { StatusCode::ACCEPTED };
    let location = [(header::LOCATION, format!("/v1/runs/{}", run.id))];
    Ok((status, location, describe::respond(&runs.masks, run, end, describe::run).await)
        .into_response())
}

/// Answers a sender that may not see the run's result, however soon it has one.
pub(super) async fn acknowledge_without_result(run: Run) -> Result<Response, Problem> {
    run.wait_until_durable().await.map_err(refused)?;
    Ok((StatusCode::ACCEPTED, describe::run(&run, None)).into_response())
}

/// Waits as long as `wait` says, and returns the run with its end if it has one.
pub(super) async fn wait_for(
    runs: &Runs,
    mut run: Run,
    wait: Wait,
) -> Result<(Run, Option<Arc<End>>), Problem> {
    loop {
        let id = run.id;
        run = tokio::select! {
            biased;
            waited = wait.on(&runs.home, run) => waited?,
            () = runs.closing.cancelled() => {
                let detail = format!("run {id} is waiting, and its home is stopping");
                return Err(Problem::unavailable(detail));
            }
        };
        match runs.home.end_of(&run).await {
            // The run was redriven just now.
            Ok(None) if run.head.ended.is_some() => {
                let now = runs.home.locate(id).await.map_err(refused)?;
                run = now.ok_or_else(|| unknown_run(&id.to_string()))?
            }
            Ok(end) => return Ok((run, end)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(unknown_run(&run.id.to_string()));
            }
            Err(error) if error.kind() == io::ErrorKind::NotConnected => {
                return Err(Problem::unavailable(error.to_string()));
            }
            Err(error) => {
                let detail = format!("the result of run {} cannot be read: {error}", run.id);
                tracing::error!("{detail}");
                return Err(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, detail));
            }
        }
    }
}

pub(super) async fn show(
    State(runs): State<Arc<Runs>>,
    id: Segments<String>,
    caller: Caller,
    query: Result<Query<Showing>, QueryRejection>,
) -> Result<Response, Problem> {
    let (run, Showing { wait, output }) = (find(&runs.home, &id?.0, &caller).await?, query?.0);
    let (run, end) = wait_for(&runs, run, Wait::parse(wait.as_deref())?).await?;
    let describe = match output {
        Some(false) => describe::without_output,
        _ => describe::run,
    };
    Ok(describe::respond(&runs.masks, run, end, describe).await)
}

pub(super) async fn cancel(
    State(runs): State<Arc<Runs>>,
    id: Segments<String>,
    caller: Caller,
    query: Result<Query<Cancelling>, QueryRejection>,
) -> Result<Response, Problem> {
    let run = find(&runs.home, &id?.0, &caller).await?;
    if run.cancel(query?.force) {
        runs.audit.record(caller.entry("cancel", run.id, Some(&run.head.workflow))).await;
    }
    // A cancel is not on record, so it must be sent again if the run moves before it has ended.
    runs.closing.run_until_cancelled(run.wait()).await.transpose().map_err(refused)?;
    let (run, end) = wait_for(&runs, run, Wait::ToTheEnd).await?;
    match end.as_ref().map(|end| end.ended.status).filter(|status| *status != Status::Cancelled) {
        None => Ok(describe::respond(&runs.masks, run, end, describe::run).await),
        Some(status) => Err(Problem::new(
            StatusCode::CONFLICT,
            format!("run {} has already {}", run.id, status.name()),
        )),
    }
}

pub(super) async fn signal(
    State(runs): State<Arc<Runs>>,
    path: Segments<(String, String)>,
    caller: Caller,
    request: Request,
) -> Result<Response, Problem> {
    let (id, name) = path?.0;
    let (run, key) = (find(&runs.home, &id, &caller).await?, keys::read(request.headers())?);
    levada_workflow::check_signal(&name).map_err(Problem::bad_request)?;
    let (payload, _charge) = input::read(request, None, &runs.inputs).await?;
    let key = match key {
        Some(text) => Some(keys::bind(text, &payload).await?),
        None => None,
    };
    let answer = json_response(Signalled { run: id, signal: name.clone() });
    runs.home.signal(run, Signal { name: name.into(), key, payload }).await.map_err(refused)?;
    Ok((StatusCode::ACCEPTED, answer).into_response())
}

/// Finds a run, and refuses it if its workflow is outside the token's pattern.
pub(super) async fn find(home: &Home, id: &str, caller: &Caller) -> Result<Run, Problem> {
    let run = home.locate(id.parse().map_err(|()| unknown_run(id))?).await.map_err(refused)?;
    let run = run.ok_or_else(|| unknown_run(id))?;
    caller.check(&run.head.workflow).map(|()| run)
}
