//! Cancelling or redriving all runs that pass some filters.

mod acting;
mod selection;

use std::collections::BTreeSet;
use std::sync::Arc;

use acting::{Acted, Action, Actor, Target};
use axum::Router;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use levada_api::{Caller, Problem, WholeBody, json_response, token_of};
use levada_home::Status;
use levada_proto::RunId;
use schemars::JsonSchema;
use selection::{Selection, select};
use serde::{Deserialize, Serialize};

use super::describe::RunSummary;
use super::filters::{Filters, query_with_filters};
use super::list::Lister;
use super::paging::page_size;
use super::redrive::takes_latest;
use super::state::Records;

/// The most runs that one request acts on.
const MAX_RUNS: usize = 1000;

pub(super) struct Bulk {
    pub records: Arc<Records>,
    /// The routes for one run.
    pub one_run: Router,
}

query_with_filters!(Cancelling {
    /// Take only so many of the newest. By default 1,000, which is also the most.
    limit: Option<usize>,
    /// Do not run their `finally` blocks, or wait for them.
    #[serde(default)]
    force: bool,
    /// Change nothing, and list the runs.
    #[serde(default)]
    dry_run: bool,
});

query_with_filters!(Redriving {
    /// Take only so many of the newest. By default 1,000, which is also the most.
    limit: Option<usize>,
    /// `latest` goes on with each workflow's active version, in place of the run's own.
    version: Option<String>,
    /// The id of a step to do again, with all that follows it.
    from: Option<String>,
    /// Change nothing, and list the runs.
    #[serde(default)]
    dry_run: bool,
});

/// The runs to act on, in place of filters. The answer to a dry run can be sent as it is.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Chosen {
    runs: Vec<Target>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Outcomes {
    /// Newest first.
    runs: Vec<Acted>,
    /// How many child runs passed the filters too, and are left to their parents.
    children: usize,
    /// True if older runs may pass the filters, which `limit` left out.
    more: bool,
    /// The nodes that did not answer. Their runs are left out.
    missing_nodes: BTreeSet<String>,
}

pub(super) async fn cancel(
    State(bulk): State<Arc<Bulk>>,
    query: Result<Query<Cancelling>, QueryRejection>,
    caller: Caller,
    headers: HeaderMap,
    WholeBody(body): WholeBody,
) -> Result<Response, Problem> {
    let wanted = query?.0;
    let statuses = match wanted.status {
        None => vec![Status::Queued, Status::Running],
        Some(status @ (Status::Queued | Status::Running)) => vec![status],
        Some(_) => {
            return Err(Problem::bad_request(
                "only a run that is queued or running can be cancelled",
            ));
        }
    };
    let actor =
        bulk.actor(caller, &headers, Action::Cancel { force: wanted.force }, wanted.dry_run);
    bulk.answer(actor, wanted.filters()?, &statuses, wanted.limit, &body).await
}

pub(super) async fn redrive(
    State(bulk): State<Arc<Bulk>>,
    query: Result<Query<Redriving>, QueryRejection>,
    caller: Caller,
    headers: HeaderMap,
    WholeBody(body): WholeBody,
) -> Result<Response, Problem> {
    let wanted = query?.0;
    // Someone meant a cancelled run to stop, so such runs must be asked for.
    let status = wanted.status.unwrap_or(Status::Failed);
    if !matches!(status, Status::Failed | Status::Cancelled) {
        return Err(Problem::bad_request(
            "only a run that failed or was cancelled can be redriven",
        ));
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if wanted.from.as_ref().is_some_and(|step| !step.chars().all(is_plain)) {
        return Err(Problem::bad_request("`from` must be the id of a step"));
    }
    let action = Action::Redrive {
        takes_latest: takes_latest(wanted.version.as_deref())?,
        from: wanted.from.clone(),
    };
    let actor = bulk.actor(caller, &headers, action, wanted.dry_run);
    bulk.answer(actor, wanted.filters()?, &[status], wanted.limit, &body).await
}

impl Bulk {
    fn actor(
        &self,
        caller: Caller,
        headers: &HeaderMap,
        action: Action,
        is_dry_run: bool,
    ) -> Actor {
        Actor {
            one_run: self.one_run.clone(),
            caller,
            headers: token_of(headers),
            action,
            is_dry_run,
        }
    }

    async fn answer(
        &self,
        actor: Actor,
        filters: Filters,
        statuses: &[Status],
        limit: Option<usize>,
        body: &[u8],
    ) -> Result<Response, Problem> {
        let (limit, has_filter) =
            (page_size(limit, MAX_RUNS, MAX_RUNS)?, filters != Filters::default());
        let lister =
            Lister { records: &self.records, caller: &actor.caller, headers: &actor.headers };
        let (targets, Selection { children, more, missing_nodes, .. }) =
            match (read_chosen(body, limit)?, has_filter) {
                (Some(chosen), false) => (chosen, Selection::default()),
                (None, true) => {
                    let selection = select(lister, filters, statuses, limit).await?;
                    (selection.runs.iter().map(target).collect(), selection)
                }
                (Some(_), true) => {
                    return Err(Problem::bad_request("give either filters or `runs`, not both"));
                }
                (None, false) => {
                    let filters = "`workflow`, `status`, `key`, `parent`, `since` or `until`";
                    return Err(Problem::bad_request(format!("say which runs, with {filters}")));
                }
            };
        // In a task of its own, the work is finished even if the client hangs up.
        let runs = tokio::spawn(actor.act_on_all(targets)).await;
        let runs = runs.map_err(|_| Problem::unavailable("the agent is stopping"))?;
        Ok(json_response(Outcomes { runs, children, more, missing_nodes }))
    }
}

fn target(RunSummary { id, workflow, parent, redrives, .. }: &RunSummary) -> Target {
    Target {
        id: id.clone(),
        workflow: Some(workflow.clone()),
        parent: parent.clone(),
        redrives: Some(*redrives),
    }
}

/// Reads the runs that a request's body names. An empty body names none, and neither does `{}`.
fn read_chosen(body: &[u8], limit: usize) -> Result<Option<Vec<Target>>, Problem> {
    if matches!(body.trim_ascii(), b"" | b"{}") {
        return Ok(None);
    }
    let bad =
        |why: String| Problem::bad_request(format!("send {{\"runs\": [{{\"id\": …}}]}}: {why}"));
    let Chosen { runs } = serde_json::from_slice(body).map_err(|error| bad(error.to_string()))?;
    if runs.len() > limit {
        return Err(bad(format!("there may be at most {limit} runs")));
    }
    match runs.iter().position(|run| run.id.parse::<RunId>().is_err()) {
        Some(index) => Err(bad(format!("`runs[{index}].id` is not a run's id"))),
        None => Ok(Some(runs)),
    }
}
