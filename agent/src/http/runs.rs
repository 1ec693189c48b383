//! One run's routes, at its home.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Extension, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use levada_api::{OnlyWorkflow, Problem, Segments, json_response};
use levada_home::{End, Refusal, Run, Signal, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Api, describe, input, keys};

pub(super) type Only = Option<Extension<OnlyWorkflow>>;
pub(super) type WaitQuery = Result<Query<Waiting>, QueryRejection>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Waiting {
    /// `true` waits for the run's end, and a duration such as `30s` at most that long.
    wait: Option<String>,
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

    async fn on(self, run: &Run) -> Result<(), Problem> {
        match self {
            Self::No => Ok(()),
            Self::For(limit) => {
                tokio::time::timeout(limit, run.wait()).await.unwrap_or(Ok(())).map_err(refused)
            }
            Self::ToTheEnd => run.wait().await.map_err(refused),
        }
    }
}

/// Answers for a run that has just been started, or started again.
pub(super) async fn acknowledge(api: &Api, run: Run, wait: Wait) -> Result<Response, Problem> {
    let (run, end) = look(api, run, wait).await?;
    if end.is_none() {
        run.secure().await.map_err(refused)?;
    }
    let status =
        if end.is_some() && wait != Wait::No { StatusCode::OK } else { StatusCode::ACCEPTED };
    let location = [(header::LOCATION, format!("/v1/runs/{}", run.id))];
    Ok((status, location, describe::run(&run, end.as_ref())).into_response())
}

/// For a sender that may not see the run's result, however soon it has one.
pub(super) async fn acknowledge_blindly(run: Run) -> Result<Response, Problem> {
    run.secure().await.map_err(refused)?;
    Ok((StatusCode::ACCEPTED, describe::run(&run, None)).into_response())
}

/// The run after the wait, with its end if it has one.
pub(super) async fn look(
    api: &Api,
    mut run: Run,
    wait: Wait,
) -> Result<(Run, Option<Arc<End>>), Problem> {
    loop {
        tokio::select! {
            biased;
            waited = wait.on(&run) => waited?,
            () = api.closing.cancelled() => {
                let detail = format!("run {} is waiting, and its home is stopping", run.id);
                return Err(Problem::unavailable(detail));
            }
        }
        match api.home.end_of(&run).await {
            // It was redriven just now.
            Ok(None) if run.head.ended.is_some() => run = find(api, &run.id.to_string(), None)?,
            Ok(end) => return Ok((run, end)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(unknown(&run.id.to_string()));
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
    State(api): State<Arc<Api>>,
    id: Segments<String>,
    only: Only,
    query: Result<Query<Showing>, QueryRejection>,
) -> Result<Response, Problem> {
    let (run, Showing { wait, output }) = (find(&api, &id?.0, only)?, query?.0);
    let (run, end) = look(&api, run, Wait::parse(wait.as_deref())?).await?;
    Ok(match output {
        Some(false) => json_response(describe::without_output(&run, end.as_ref())),
        _ => describe::run(&run, end.as_ref()),
    })
}

pub(super) async fn blob(
    State(api): State<Arc<Api>>,
    path: Segments<(String, String)>,
    only: Only,
) -> Result<Response, Problem> {
    let (id, blob) = path?.0;
    let (_, end) = look(&api, find(&api, &id, only)?, Wait::No).await?;
    let found = end
        .as_ref()
        .zip(blob.parse().ok())
        .and_then(|(end, index): (_, usize)| end.value.blobs.get(index));
    let (_, bytes) =
        found.ok_or_else(|| Problem::not_found(format!("run {id} has no blob `{blob}`")))?;
    Ok(describe::bytes(bytes))
}

pub(super) async fn cancel(
    State(api): State<Arc<Api>>,
    id: Segments<String>,
    only: Only,
    query: Result<Query<Cancelling>, QueryRejection>,
) -> Result<Response, Problem> {
    let run = find(&api, &id?.0, only)?;
    run.cancel(query?.force);
    let (run, end) = look(&api, run, Wait::ToTheEnd).await?;
    match end.as_ref().map(|end| end.ended.status).filter(|status| *status != Status::Cancelled) {
        None => Ok(describe::run(&run, end.as_ref())),
        Some(status) => Err(Problem::new(
            StatusCode::CONFLICT,
            format!("run {} has already {}", run.id, status.name()),
        )),
    }
}

pub(super) async fn signal(
    State(api): State<Arc<Api>>,
    path: Segments<(String, String)>,
    only: Only,
    request: Request,
) -> Result<Response, Problem> {
    let (id, name) = path?.0;
    let (run, key) = (find(&api, &id, only)?, keys::read(request.headers())?);
    levada_workflow::check_signal(&name).map_err(Problem::bad_request)?;
    let (payload, _charge) = input::read(request, None, &api.inputs).await?;
    let key = match key {
        Some(text) => Some(keys::bind(text, &payload).await?),
        None => None,
    };
    let answer = json_response(Signalled { run: id, signal: name.clone() });
    api.home.signal(run, Signal { name: name.into(), key, payload }).await.map_err(refused)?;
    Ok((StatusCode::ACCEPTED, answer).into_response())
}

pub(super) fn find(api: &Api, id: &str, only: Only) -> Result<Run, Problem> {
    let run = id.parse().ok().and_then(|id| api.home.find(id)).ok_or_else(|| unknown(id))?;
    only.is_none_or(|only| *only.0.0 == *run.head.workflow)
        .then_some(run)
        .ok_or_else(Problem::forbidden)
}

pub(super) fn unknown(id: &str) -> Problem {
    Problem::not_found(format!("no run `{id}` is kept; `levada runs` lists those that are"))
}

pub(super) fn refused(refusal: Refusal) -> Problem {
    let status = match refusal {
        Refusal::Full | Refusal::MailboxFull | Refusal::TooManyKeys(_) => {
            StatusCode::TOO_MANY_REQUESTS
        }
        Refusal::Disk(_) | Refusal::Unsecured(..) => StatusCode::INSUFFICIENT_STORAGE,
        Refusal::KeyReused(_) | Refusal::SignalKeyReused => StatusCode::UNPROCESSABLE_ENTITY,
        Refusal::KeyElsewhere(_) | Refusal::Loading => StatusCode::SERVICE_UNAVAILABLE,
        Refusal::KeyOnly(..) => StatusCode::GONE,
        Refusal::Unknown => StatusCode::NOT_FOUND,
        Refusal::UnknownStep(_) => StatusCode::BAD_REQUEST,
        Refusal::Unreadable(_) => StatusCode::INTERNAL_SERVER_ERROR,
        Refusal::NotFailed
        | Refusal::NotDurable
        | Refusal::NoVersion(_)
        | Refusal::Ended
        | Refusal::ParentUnderWay(_) => StatusCode::CONFLICT,
    };
    Problem::new(status, refusal.to_string())
}
