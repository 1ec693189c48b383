//! Asks every node the same thing.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::future::{join, join_all};
use levada_api::Problem;
use levada_proto::NodeId;
use levada_proto::cluster::Member;
use levada_system::blocking_if_large;
use serde::de::DeserializeOwned;

use super::Api;

const PATIENCE: Duration = Duration::from_secs(4);

pub(super) struct Gathered<T> {
    /// In the order of the nodes' ids.
    pub answers: Vec<(Member, T)>,
    /// The names of those that gave none.
    pub missing_nodes: Vec<String>,
}

impl Api {
    /// `own` stands for this node, and `ask` for each of the others.
    pub(super) async fn gather<T, F: Future<Output = Option<T>>>(
        &self,
        own: impl Future<Output = T>,
        ask: impl Fn(NodeId) -> F,
    ) -> Gathered<T> {
        let members = self.cluster.borrow().members.clone();
        let others = members.iter().filter(|member| member.id != self.node);
        let asked: Vec<_> =
            others.map(|member| tokio::time::timeout(PATIENCE, ask(member.id))).collect();
        let (own, theirs) = join(own, join_all(asked)).await;
        let (mut own, mut theirs) =
            (Some(own), theirs.into_iter().map(|answer| answer.ok().flatten()));
        let mut gathered = Gathered { answers: Vec::new(), missing_nodes: Vec::new() };
        for member in members {
            match if member.id == self.node { own.take() } else { theirs.next().flatten() } {
                Some(answer) => gathered.answers.push((member, answer)),
                None => gathered.missing_nodes.push(member.name),
            }
        }
        gathered
    }

    /// Answers are JSON, so that a newer node may add to them.
    pub(super) async fn ask<T: DeserializeOwned + Send + 'static>(
        &self,
        node: NodeId,
        request: Parts,
    ) -> Option<T> {
        let response =
            self.peers.ask(node, Request::from_parts(request, Body::empty())).await.ok()?;
        let body =
            Some(response).filter(|response| response.status() == StatusCode::OK)?.into_body();
        let text = to_bytes(body, usize::MAX).await.ok()?;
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

/// How many entries a page should have.
pub(super) fn page_size(limit: Option<usize>, usual: usize, most: usize) -> Result<usize, Problem> {
    let limit = Some(limit.unwrap_or(usual)).filter(|limit| (1..=most).contains(limit));
    limit.ok_or_else(|| Problem::bad_request(format!("`limit` must be from 1 to {most}")))
}

pub(super) fn not_a_cursor() -> Problem {
    Problem::bad_request("`cursor` must be the `next` of an earlier page")
}
