//! Cancels or redrives each of many runs through the route for one run, which finds its home,
//! checks the token's pattern and writes the audit log.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request, StatusCode};
use levada_api::Caller;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;
use tower::ServiceExt;

/// How long a cancel waits for a run's `finally` blocks. The run goes on ending afterwards.
const CANCEL_PATIENCE: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SelectedRun")]
pub(super) struct Target {
    pub id: String,
    pub workflow: Option<String>,
    /// Child runs are dealt with after all others.
    pub parent: Option<String>,
    /// How often it had been redriven when it was selected. A redrive is refused if that has changed.
    pub redrives: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "RunOutcome")]
pub(super) struct Acted {
    #[serde(flatten)]
    target: Target,
    /// `selected` in a dry run, `cancelled`, `redriven`, `refused`, or `unknown` if no answer came.
    outcome: &'static str,
    /// Why it was refused or is unknown, or what a redrive would repeat.
    detail: Option<String>,
}

pub(super) enum Action {
    Cancel { force: bool },
    Redrive { takes_latest: bool, from: Option<String> },
}

pub(super) struct Actor {
    pub one_run: Router,
    pub caller: Caller,
    pub headers: HeaderMap,
    pub action: Action,
    pub is_dry_run: bool,
}

impl Actor {
    /// Acts on runs that are given newest first, and returns the outcomes in that order.
    pub async fn act_on_all(self, targets: Vec<Target>) -> Vec<Acted> {
        let (actor, mut numbered) =
            (Arc::new(self), Vec::from_iter(targets.into_iter().enumerate()));
        // Cancels go out all at once and newest first, so that no queued run starts in the place of
        // one that is cancelled. Redrives go one by one and oldest first, so that the runs of a
        // `concurrency` queue keep their order.
        let at_once = match actor.action {
            Action::Cancel { .. } => usize::MAX,
            Action::Redrive { .. } => {
                numbered.reverse();
                1
            }
        };
        // A child that is cancelled before an ancestor would make that one fail.
        let (others, children): (Vec<_>, Vec<_>) =
            numbered.into_iter().partition(|(_, it)| it.parent.is_none());
        let mut outcomes = Vec::new();
        for wave in [others, children] {
            let mut tasks = JoinSet::new();
            for (number, target) in wave {
                if tasks.len() >= at_once {
                    outcomes.extend(tasks.join_next().await.and_then(Result::ok));
                }
                let actor = actor.clone();
                tasks.spawn(async move { (number, actor.act_on(target).await) });
                // Other work must not queue behind all these tasks.
                yield_now().await;
            }
            outcomes.extend(tasks.join_all().await);
        }
        outcomes.sort_by_key(|(number, _)| *number);
        outcomes.into_iter().map(|(_, acted)| acted).collect()
    }

    async fn act_on(&self, target: Target) -> Acted {
        let (id, is_dry_run) = (&target.id, self.is_dry_run);
        let (outcome, detail) = match &self.action {
            Action::Cancel { .. } if is_dry_run => ("selected", None),
            Action::Cancel { force } => {
                let cancel = self.post(format!("/v1/runs/{id}/cancel?force={force}"), "cancelled");
                let slow = "it has not ended yet; its `finally` may still be running";
                timeout(CANCEL_PATIENCE, cancel).await.unwrap_or(("unknown", Some(slow.into())))
            }
            Action::Redrive { takes_latest, from } => {
                let mut uri = format!("/v1/runs/{id}/redrive?dry_run={is_dry_run}");
                uri.extend(takes_latest.then_some("&version=latest"));
                uri.extend(from.as_ref().map(|step| format!("&from={step}")));
                uri.extend(target.redrives.map(|count| format!("&redrives={count}")));
                self.post(uri, if is_dry_run { "selected" } else { "redriven" }).await
            }
        };
        Acted { target, outcome, detail }
    }

    /// Sends one run's request. Returns the outcome, which is `done` if all went well, and its detail.
    async fn post(&self, uri: String, done: &'static str) -> (&'static str, Option<String>) {
        let mut request =
            match Request::post(uri).extension(self.caller.clone()).body(Body::empty()) {
                Ok(request) => request,
                Err(error) => return ("refused", Some(error.to_string())),
            };
        *request.headers_mut() = self.headers.clone();
        let Ok(response) = self.one_run.clone().oneshot(request).await;
        let status = response.status();
        if status.is_success() && !self.is_dry_run {
            return (done, None);
        }
        let body = to_bytes(response.into_body(), MAX_ANSWER_BYTES).await.unwrap_or_default();
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_success() {
            let counts = answer["dropped"].as_object().into_iter().flat_map(|steps| steps.values());
            let dropped: u64 = counts.filter_map(Value::as_u64).sum();
            return (
                done,
                (dropped > 0).then(|| format!("{dropped} finished call(s) would not be kept")),
            );
        }
        // A request that was passed on may have had its effect.
        let is_unknown = status == StatusCode::SERVICE_UNAVAILABLE && !self.is_dry_run;
        let detail = answer["detail"].as_str().map_or(status.to_string(), str::to_owned);
        (if is_unknown { "unknown" } else { "refused" }, Some(detail))
    }
}
