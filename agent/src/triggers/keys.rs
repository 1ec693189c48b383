//! The idempotency key of a firing's run. It has the firing's instant, so a firing starts one run
//! however often it is tried.

use std::sync::Arc;

use levada_api::shapes::Time;
use levada_home::{Key, Refusal, Status};
use levada_proto::RunId;
use levada_workflow::Schedule;

use crate::home::Home;

/// The prefix of firings' idempotency keys. Clients cannot use such keys.
pub(crate) const KEY_PREFIX: &str = "schedule:";

pub(super) fn key_prefix(schedule: &Schedule) -> String {
    format!("{KEY_PREFIX}{}:", schedule.id)
}

pub(super) fn key(schedule: &Schedule, instant: i64) -> Arc<str> {
    format!("{}{}", key_prefix(schedule), Time::from_seconds(instant)).into()
}

/// Finds a firing's run, at the workflow's coordinator. The status is None if only the run's home,
/// a former coordinator, knows it.
pub(crate) async fn run_of_firing(
    home: &Home,
    workflow: &str,
    schedule: &Schedule,
    instant: i64,
) -> Result<Option<(RunId, Option<Status>)>, Refusal> {
    match home.repeat(&workflow.into(), &Key::without_input(key(schedule, instant))).await {
        None => Ok(None),
        Some(Ok(run)) => Ok(Some((run.id, Some(run.status())))),
        Some(Err(Refusal::KeyOnly(run, status))) => Ok(Some((run, Some(status)))),
        Some(Err(Refusal::KeyElsewhere(run))) => Ok(Some((run, None))),
        Some(Err(refusal)) => Err(refusal),
    }
}
