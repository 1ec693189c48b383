//! The agent's HTTP API: runs here, and all else by way of `levada_api` or the controller.

mod forward;
mod input;
mod runs;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use forward::to_controller;
use levada_api::{ClusterView, Problem, metrics_response, views};
use levada_proto::NodeId;
use levada_workflow::pack::MAX_TAR_BYTES;

use crate::catalog::{CatalogView, Deployed};
use crate::control::ControllerHandle;
use crate::history::History;
use crate::metrics::Metrics;
use crate::scheduler;

pub(crate) struct Api {
    pub node: NodeId,
    pub cluster: ClusterView,
    pub catalog: CatalogView,
    pub scheduler: scheduler::Handle,
    pub controller: ControllerHandle,
    pub history: Arc<History>,
    pub metrics: Arc<Metrics>,
}

impl Api {
    pub fn routes(self) -> Router {
        let api = Arc::new(self);
        let deploy = put(to_controller).layer(DefaultBodyLimit::max(MAX_TAR_BYTES));
        let own = Router::new()
            .route("/v1/workflows/{name}/runs", post(runs::create))
            .route("/v1/workflows/{name}/invoke", post(runs::invoke))
            .route("/v1/runs/{id}", get(runs::show))
            .route("/v1/runs/{id}/blobs/{blob}", get(runs::blob))
            .route("/metrics", get(metrics))
            .route("/v1/workflows/{name}", deploy.delete(to_controller))
            .route("/v1/workflows/{name}/rollback", post(to_controller))
            .route("/v1/workflows/{name}/memory", get(to_controller))
            .route("/v1/tokens", post(to_controller))
            .route("/v1/tokens/{id}", delete(to_controller))
            .route("/v1/nodes/{name}", delete(to_controller))
            .route("/v1/nodes/{name}/drain", post(to_controller).delete(to_controller))
            .with_state(api.clone());
        levada_api::complete(own, get(ready).with_state(api.clone()), api.cluster.clone())
    }

    fn active(&self, workflow: &str) -> Result<Deployed, Problem> {
        let catalog = self.catalog.borrow();
        match (catalog.closed, catalog.active.get(workflow)) {
            (Some(why), _) => Err(Problem::unavailable(why)),
            (None, Some(deployed)) => Ok(deployed.clone()),
            (None, None) if self.cluster.borrow().active(workflow).is_some() => {
                Err(Problem::unavailable(format!("`{workflow}` is not loaded on this node yet")))
            }
            (None, None) => Err(views::unknown_workflow(workflow)),
        }
    }
}

async fn ready(State(api): State<Arc<Api>>) -> Result<&'static str, Problem> {
    api.catalog.borrow().closed.map_or(Ok("ready\n"), |why| Err(Problem::unavailable(why)))
}

async fn metrics(State(api): State<Arc<Api>>) -> Result<Response, Problem> {
    api.scheduler.measure().await;
    metrics_response(&api.metrics.registry)
}
