//! Writes each change to the audit log, and serves that log.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::{Extension, RequestPartsExt};
use levada_api::shapes::{self, Time};
use levada_api::{Caller, Problem, json_response};
use levada_proto::audit::Entry;

use super::respond::Answer;
use crate::audit::AuditLog;
use crate::error::Error;

const DEFAULT_ENTRIES: usize = 1000;
const MAX_ENTRIES: usize = 100_000;

/// The token of a request, with the log in which its change is recorded.
pub(super) struct Actor {
    pub caller: Caller,
    log: AuditLog,
}

impl Actor {
    pub async fn did(&self, action: &str, target: &str, workflow: Option<&str>) {
        self.log.record(self.caller.entry(action, target, workflow)).await;
    }
}

impl<S: Sync> FromRequestParts<S> for Actor {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        let Extension(log) = request.extract().await.expect("`routes` adds the log");
        Ok(Self { caller: request.extract().await?, log })
    }
}

/// Lists the changes. A token with a pattern sees those of its own workflows.
pub(super) async fn list(
    Actor { caller, log }: Actor,
    query: Result<Query<shapes::WantedAudit>, QueryRejection>,
) -> Answer {
    let shapes::WantedAudit { since, limit } = query?.0;
    let limit = Some(limit.unwrap_or(DEFAULT_ENTRIES)).filter(|it| (1..=MAX_ENTRIES).contains(it));
    let limit =
        limit.ok_or_else(|| Problem::bad_request(format!("`limit` must be 1 to {MAX_ENTRIES}")))?;
    let age = since.map_or(Some(Duration::MAX), |text| levada_workflow::parse_duration(&text));
    let age = age.ok_or_else(|| Problem::bad_request("`since` must be a duration such as `7d`"))?;
    let since = SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH);
    let is_wanted = move |entry: &Entry| {
        let is_reached = entry.workflow.as_deref().is_some_and(|name| caller.reaches(name));
        is_reached || caller.workflow.is_none()
    };
    let found = log.read(since, limit, is_wanted).await.map_err(Error::from)?;
    let describe =
        |Entry { at, token_id, token_name, action, target, workflow }| shapes::AuditEntry {
            at: Time::to_the_second(at),
            token_id,
            token_name,
            action,
            target,
            workflow,
        };
    let more = found.len() > limit;
    Ok(json_response(shapes::Audit {
        entries: found.into_iter().take(limit).map(describe).collect(),
        more,
    }))
}
