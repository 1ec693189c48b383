//! The HTTP API.

mod cluster;
mod input;
mod problem;
mod runs;

use std::io;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use levada_proto::NodeId;
use problem::Problem;
use tokio::net::TcpListener;

use crate::catalog::{CatalogView, Deployed};
use crate::history::History;
use crate::metrics::Metrics;
use crate::scheduler;

pub(crate) struct Api {
    pub node: NodeId,
    pub catalog: CatalogView,
    pub scheduler: scheduler::Handle,
    pub history: Arc<History>,
    pub metrics: Arc<Metrics>,
}

impl Api {
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let api = Arc::new(self);
        let wrong_method = async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        };
        let routes = Router::new()
            .route("/v1/workflows/{name}/runs", post(runs::create))
            .route("/v1/workflows/{name}/invoke", post(runs::invoke))
            .route("/v1/runs/{id}", get(runs::show))
            .route("/v1/runs/{id}/blobs/{blob}", get(runs::blob))
            .route("/v1/workflows/{name}/plan", get(cluster::plan))
            .route("/v1/nodes", get(cluster::nodes))
            .route("/metrics", get(metrics))
            .fallback(async || Problem::not_found("there is no such route"))
            .method_not_allowed_fallback(wrong_method)
            .layer(middleware::from_fn_with_state(api.clone(), admit))
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(ready))
            .with_state(api);
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        axum::serve(listener, routes.into_make_service()).await
    }

    fn active(&self, workflow: &str) -> Result<Deployed, Problem> {
        let catalog = self.catalog.borrow();
        catalog.active.get(workflow).cloned().ok_or_else(|| match catalog.ready {
            true => Problem::not_found(format!("no workflow `{workflow}` is deployed")),
            false => not_ready(),
        })
    }
}

async fn admit(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = given
        .and_then(|text| text.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let admitted = bearer.is_some_and(|(_, token)| {
        api.catalog.borrow().tokens.iter().any(|known| known.admits(token.trim().as_bytes()))
    });
    if admitted {
        return next.run(request).await;
    }
    let detail = "send a valid token, as `Authorization: Bearer TOKEN`";
    Problem::new(StatusCode::UNAUTHORIZED, detail).into_response()
}

async fn ready(State(api): State<Arc<Api>>) -> Result<&'static str, Problem> {
    api.catalog.borrow().ready.then_some("ready\n").ok_or_else(not_ready)
}

fn not_ready() -> Problem {
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the agent is starting")
}

async fn metrics(State(api): State<Arc<Api>>) -> Result<Response, Problem> {
    api.scheduler.measure().await;
    let text = api.metrics.text();
    let text = text.map_err(|e| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, e.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

fn json_response(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}
