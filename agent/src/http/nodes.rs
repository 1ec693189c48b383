//! Asks other daemons: the controller for changes to the cluster, and one node or all for what
//! they have.

mod outages;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use futures_util::future::{join, join_all};
use levada_api::{ClusterView, Problem};
use levada_api::{WholeBody, join_chunks};
use levada_proto::cluster::Member;
use levada_proto::{NodeId, control};
use levada_steplog::Micros;
use levada_system::{blocking_if_large, wall_clock};
pub(super) use outages::Outage;
use outages::Outages;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::controller::ControllerHandle;
use crate::peers::Peers;

/// How long a node may take to give its part of a gathered answer.
const PATIENCE: Duration = Duration::from_secs(4);

pub(crate) struct Nodes {
    pub own: NodeId,
    pub cluster: ClusterView,
    pub peers: Peers,
    pub controller: ControllerHandle,
    /// When this agent started.
    pub started_at: Micros,
    outages: watch::Receiver<Outages>,
}

/// Marks a request that another agent has passed on.
#[derive(Clone)]
pub(super) struct FromPeer;

/// The answers of all nodes to one question.
pub(super) struct Gathered<T> {
    /// Each node's answer, in the order of the nodes' ids.
    pub answers: Vec<(Member, T)>,
    /// The names of the nodes that gave no answer.
    pub missing_nodes: Vec<String>,
}

impl Nodes {
    pub fn new(
        own: NodeId,
        cluster: ClusterView,
        peers: Peers,
        controller: ControllerHandle,
    ) -> Self {
        let outages = Outages::watch(cluster.clone(), controller.clone());
        Self { own, cluster, peers, controller, started_at: wall_clock(), outages }
    }

    /// Returns the outages that this agent has seen, newest first.
    pub(super) fn outages(&self) -> Vec<Outage> {
        self.outages.borrow().list.iter().rev().cloned().collect()
    }

    /// Asks every node. `own` answers for this one, and `ask` for each of the others.
    pub(super) async fn gather<T, F: Future<Output = Option<T>>>(
        &self,
        own: impl Future<Output = T>,
        ask: impl Fn(NodeId) -> F,
    ) -> Gathered<T> {
        let members = self.cluster.borrow().members.clone();
        let others = members.iter().filter(|member| member.id != self.own);
        let asked: Vec<_> =
            others.map(|member| tokio::time::timeout(PATIENCE, ask(member.id))).collect();
        let (own, theirs) = join(own, join_all(asked)).await;
        let (mut own, mut theirs) =
            (Some(own), theirs.into_iter().map(|answer| answer.ok().flatten()));
        let mut gathered = Gathered { answers: Vec::new(), missing_nodes: Vec::new() };
        for member in members {
            match if member.id == self.own { own.take() } else { theirs.next().flatten() } {
                Some(answer) => gathered.answers.push((member, answer)),
                None => gathered.missing_nodes.push(member.name),
            }
        }
        gathered
    }

    /// Sends a node a request with no body. Answers are JSON, so that a newer node may add to them.
    pub(super) async fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        node: NodeId,
        request: Parts,
    ) -> Option<T> {
        let response =
            self.peers.ask(node, Request::from_parts(request, Body::empty())).await.ok()?;
        let body =
            Some(response).filter(|response| response.status() == StatusCode::OK)?.into_body();
        let text = join_chunks(body.into_data_stream().try_collect().await.ok()?).await;
        blocking_if_large(text.len() as u64, move || serde_json::from_slice(&text).ok()).await
    }

    pub(super) async fn ask_for<T: DeserializeOwned + Send + 'static>(
        &self,
        node: NodeId,
        uri: String,
    ) -> Option<T> {
        self.ask(node, Request::get(uri).body(()).ok()?.into_parts().0).await
    }
}

/// Passes a request on to a node. `role` says why that node was chosen, for an error message.
pub(super) async fn to_agent(
    nodes: &Nodes,
    node: NodeId,
    request: Request,
    role: &str,
) -> Result<Response, Problem> {
    nodes.peers.ask(node, request).await.map_err(|error| {
        let name = nodes
            .cluster
            .borrow()
            .member(node)
            .map(|member| member.name.clone())
            .unwrap_or_default();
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
    State(nodes): State<Arc<Nodes>>,
    Parts { method, uri, headers, .. }: Parts,
    WholeBody(body): WholeBody,
) -> Result<Response, Problem> {
    let authorization = headers.get(header::AUTHORIZATION).map(|value| value.as_bytes().to_vec());
    let request = control::Request::Http {
        method: method.to_string(),
        uri: uri.path_and_query().map_or(uri.path(), |path| path.as_str()).to_owned(),
        authorization: authorization.unwrap_or_default(),
    };
    let (status, body) = nodes.controller.forward(&request, body).await.map_err(|error| {
        Problem::unavailable(format!("that needs the controller, which cannot be reached: {error}"))
    })?;
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let kind = if status.is_success() { "application/json" } else { "application/problem+json" };
    Ok((status, [(header::CONTENT_TYPE, kind)], body).into_response())
}
