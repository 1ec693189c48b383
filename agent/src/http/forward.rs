//! Passes requests on: changes to the cluster to the controller, and those about a run to its home.

use std::io;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{self, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use levada_api::Problem;
use levada_proto::control::Request;
use levada_proto::{NodeId, RunId};

use super::{Api, runs};

/// On a request that another agent has passed on.
#[derive(Clone)]
pub(super) struct FromPeer;

pub(super) async fn to_home(
    State(api): State<Arc<Api>>,
    request: extract::Request,
    next: Next,
) -> Result<Response, Problem> {
    let run = request.uri().path().split('/').nth(3).and_then(|id| id.parse::<RunId>().ok());
    match run.filter(|run| run.home != api.node) {
        None => Ok(next.run(request).await),
        Some(run) if api.cluster.borrow().member(run.home).is_none() => {
            Err(match api.controller.is_connected() {
                true => runs::unknown(&run.to_string()),
                false => {
                    Problem::unavailable("this node knows no such home, but it may be out of date")
                }
            })
        }
        Some(run) => to_agent(&api, run.home, request, "is this run's home").await,
    }
}

/// `role` says why it is that one.
pub(super) async fn to_agent(
    api: &Api,
    node: NodeId,
    request: extract::Request,
    role: &str,
) -> Result<Response, Problem> {
    api.peers.ask(node, request).await.map_err(|error| {
        let name =
            api.cluster.borrow().member(node).map(|member| member.name.clone()).unwrap_or_default();
        match error.kind() {
            io::ErrorKind::WouldBlock => Problem::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!("too many requests are waiting for node {name}"),
            ),
            _ => Problem::unavailable(format!("node {name}, which {role}, cannot be reached")),
        }
    })
}

pub(super) async fn to_controller(
    State(api): State<Arc<Api>>,
    Parts { method, uri, headers, .. }: Parts,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Problem> {
    let authorization = headers.get(header::AUTHORIZATION).map(|value| value.as_bytes().to_vec());
    let request = Request::Http {
        method: method.to_string(),
        uri: uri.path_and_query().map_or(uri.path(), |path| path.as_str()).to_owned(),
        authorization: authorization.unwrap_or_default(),
    };
    let (status, body) = api.controller.forward(&request, body?).await.map_err(|error| {
        Problem::unavailable(format!("that needs the controller, which cannot be reached: {error}"))
    })?;
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let kind = if status.is_success() { "application/json" } else { "application/problem+json" };
    Ok((status, [(header::CONTENT_TYPE, kind)], body).into_response())
}
