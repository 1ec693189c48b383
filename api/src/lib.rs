//! The part of the HTTP API that agents and the controller share: errors, access, TLS, and the
//! routes that describe the cluster.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod access;
mod body;
mod listener;
pub mod openapi;
mod problem;
mod routes;
pub mod shapes;
mod unread;
pub mod views;

use std::sync::Arc;

pub use access::{Caller, token_of};
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, header};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::MethodRouter;
pub use body::{WholeBody, body_chunks, declared_length, join_chunks, with_body_limit};
use levada_proto::cluster::Cluster;
pub use listener::{raise_open_files, serve};
pub use problem::Problem;
pub use routes::{Content, Operation, Routes};
use serde::Serialize;

pub type ClusterView = tokio::sync::watch::Receiver<Arc<Cluster>>;

/// The variables in a request's path. Unlike axum's own rejection, the error becomes a `Problem`.
pub type Segments<T> = Result<Path<T>, PathRejection>;

/// Adds the shared routes to a daemon's own, and puts all but the health routes behind a token.
pub fn complete(own: Routes, ready: MethodRouter, cluster: ClusterView) -> Routes {
    let wrong_method =
        async || Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method");
    let health = |path, id, summary| {
        Operation::get(path, id, summary).without_bearer().answers(200, Content::TEXT)
    };
    own.merge(views::routes(cluster.clone()))
        .map(|router| {
            router
                .fallback(async || Problem::not_found("there is no such route"))
                .method_not_allowed_fallback(wrong_method)
                .layer(middleware::from_fn_with_state(cluster, access::admit))
        })
        .add("ok\n", health("/healthz", "isAlive", "Whether this process runs"))
        .add_layered((), health("/readyz", "isReady", "Whether it takes runs"), |_| ready)
}

pub fn json_response(value: impl Serialize) -> Response {
    let text = serde_json::to_vec(&value).expect("its maps have text for keys");
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

/// Answers with the metrics, but for those of workflows that the token does not reach.
pub fn metrics_response(
    registry: &prometheus::Registry,
    caller: &Caller,
) -> Result<Response, Problem> {
    let mut families = registry.gather();
    for family in &mut families {
        family.mut_metric().retain(|metric| {
            let mut labels = metric.get_label().iter();
            labels.all(|label| label.name() != "workflow" || caller.reaches(label.value()))
        });
    }
    families.retain(|family| !family.get_metric().is_empty());
    let text = prometheus::TextEncoder::new().encode_to_string(&families);
    let text = text.map_err(|e| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, e.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}
