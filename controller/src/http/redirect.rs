//! Sends the requests that only agents serve to the right agent.

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use levada_api::{Problem, views};
use levada_proto::RunId;
use levada_proto::cluster::{Member, url};

use super::respond::Answer;
use crate::error::Error;
use crate::handle::ClusterHandle;

/// Answers with a redirect, since the controller is in no run's path.
pub(super) async fn to_an_agent(State(handle): State<ClusterHandle>, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    // Read the whole body: a client that is cut off while it sends never reads the answer.
    body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok())).count().await;
    let cluster = handle.current();
    let takes_runs = |member: &&Member| {
        let sessions = handle.sessions.borrow();
        member.takes_work() && sessions.get(&member.id).is_some_and(|it| !it.report.leaving)
    };
    let agent = match head.uri.path().split('/').collect::<Vec<_>>()[..] {
        ["", "" | "openapi.json"] | ["", "v1", "runs" | "usage"] => {
            let any = cluster.members.iter().find(|member| member.up);
            cluster.members.iter().find(takes_runs).or(any).ok_or(Error::NoNodes)?
        }
        ["", "run"] | ["", "v1", "hooks", _] => {
            cluster.members.iter().find(takes_runs).ok_or(Error::NoNodes)?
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
            nearest.chain(&cluster.members).find(takes_runs).ok_or(Error::NoNodes)?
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
