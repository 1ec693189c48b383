//! Sends the requests that only agents serve to the right agent.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use levada_api::{ClusterView, Problem, views};
use levada_proto::RunId;
use levada_proto::cluster::{Member, url};
use tokio::sync::watch;

use super::respond::Answer;
use crate::error::Error;
use crate::sessions::Sessions;

/// What a controller knows of the agents. Only the leader has their sessions.
#[derive(Clone)]
pub(super) struct Agents {
    pub cluster: ClusterView,
    pub sessions: Option<watch::Receiver<Sessions>>,
}

/// Answers with a redirect, since the controller is in no run's path.
pub(super) async fn to_an_agent(State(agents): State<Agents>, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    // Read the whole body: a client that is cut off while it sends never reads the answer.
    body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok())).count().await;
    let cluster = agents.cluster.borrow().clone();
    let takes_runs = |member: &&Member| {
        let is_open = |sessions: &watch::Receiver<Sessions>| {
            sessions
                .borrow()
                .get(&member.id)
                .is_some_and(|it| !it.report.leaving && !it.report.lacks_database)
        };
        member.takes_work() && agents.sessions.as_ref().is_none_or(is_open)
    };
    let any = || cluster.members.iter().find(|member| member.up).ok_or(Error::NoNodes);
    let for_a_run = || cluster.members.iter().find(takes_runs);
    // A node that lacks the database still takes runs that are not durable, and explains the rest.
    let at_worst = || {
        cluster
            .members
            .iter()
            .find(|it| it.takes_work() && cluster.database.is_some())
            .ok_or(Error::NoNodes)
    };
    let agent = match head.uri.path().split('/').collect::<Vec<_>>()[..] {
        ["", "" | "openapi.json"]
        | ["", "v1", "runs" | "usage" | "schedules"]
        | ["", "v1", "runs", "cancel" | "redrive"]
        | ["", "v1", "workflows", _, "schedules", _] => for_a_run().map_or_else(any, Ok)?,
        ["", "run"] | ["", "v1", "hooks", _] => for_a_run().map_or_else(at_worst, Ok)?,
        // Any node can find the run, which may have another home by now.
        ["", "v1", "runs", id, ..] if cluster.database.is_some() => {
            let first_home = id.parse().ok().and_then(|run: RunId| cluster.member(run.home));
            first_home.filter(takes_runs).or_else(for_a_run).map_or_else(any, Ok)?
        }
        ["", "v1", "runs", id, ..] => {
            let home = id.parse().ok().and_then(|run: RunId| cluster.member(run.home));
            let home = home.ok_or_else(|| Problem::not_found(format!("no run `{id}` is known")))?;
            let is_down = || {
                Problem::unavailable(format!(
                    "node {}, which is this run's home, is down",
                    home.name
                ))
            };
            Some(home).filter(|home| home.up).ok_or_else(is_down)?
        }
        ["", "v1", "workflows", name, _] => {
            let plan = &cluster.active(name).ok_or_else(|| views::unknown_workflow(name))?.plan;
            let nearest = plan.nodes().filter_map(|node| cluster.member(node));
            nearest.chain(&cluster.members).find(takes_runs).map_or_else(at_worst, Ok)?
        }
        _ => return Err(Problem::not_found("there is no such route")),
    };
    let path = head.uri.path_and_query().map_or("", |path| path.as_str());
    let there = format!("{}{path}", url(agent.address));
    let why = Problem::new(
        StatusCode::TEMPORARY_REDIRECT,
        format!("agents serve that: ask {there}, with the token"),
    );
    Ok(([(axum::http::header::LOCATION, there)], why).into_response())
}
