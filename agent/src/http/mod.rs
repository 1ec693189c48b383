//! The agent's HTTP API: runs here, and all else by way of `levada_api` or the controller.

mod budget;
mod describe;
mod forward;
mod input;
mod keys;
mod list;
mod outsiders;
mod runs;
mod starting;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Router, middleware};
pub(crate) use budget::Budget;
use forward::{FromPeer, to_controller};
use levada_api::{
    ClusterView, Problem, Segments, json_response, metrics_response, views, with_body_limit,
};
use levada_proto::NodeId;
use levada_workflow::pack::MAX_TAR_BYTES;

use crate::catalog::{CatalogView, Deployed};
use crate::control::{ControllerHandle, Handed};
use crate::home::Home;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::rates::Rates;
use crate::scheduler;

pub(crate) struct Api {
    pub node: NodeId,
    pub cluster: ClusterView,
    pub catalog: CatalogView,
    pub scheduler: scheduler::Handle,
    pub controller: ControllerHandle,
    pub peers: Peers,
    pub home: Arc<Home>,
    pub handed: Handed,
    pub rates: Arc<Rates>,
    pub inputs: Arc<Budget>,
    pub metrics: Arc<Metrics>,
    /// The agent is about to exit, and has only runs that wait.
    pub closing: tokio_util::sync::CancellationToken,
}

impl Api {
    /// For clients, and for peers. What a peer passes on has its token checked again.
    pub fn routes(self: Arc<Self>) -> (Router, Router) {
        let api = self;
        let deploy = with_body_limit(put(to_controller), MAX_TAR_BYTES);
        let own = Router::new()
            .route("/v1/runs/{id}", get(runs::show))
            .route("/v1/runs/{id}/blobs/{blob}", get(runs::blob))
            .route("/v1/runs/{id}/cancel", post(runs::cancel))
            .route("/v1/runs/{id}/redrive", post(runs::redrive))
            .route("/v1/runs/{id}/signals/{name}", post(runs::signal))
            .route_layer(middleware::from_fn_with_state(api.clone(), forward::to_home))
            .route("/v1/runs", get(list::list))
            .route("/v1/workflows/{name}/runs", post(starting::create))
            .route("/v1/workflows/{name}/invoke", post(starting::invoke))
            .route("/v1/hooks/{token}", post(outsiders::hook))
            .route("/run", post(outsiders::gateway))
            .route("/v1/secrets/{name}", put(to_controller).delete(to_controller))
            .route("/metrics", get(metrics))
            .route("/v1/workflows/{name}", deploy.delete(to_controller))
            .route("/v1/workflows/{name}/rollback", post(to_controller))
            .route("/v1/workflows/{name}/memory", get(to_controller))
            .route("/v1/tokens", post(to_controller))
            .route("/v1/tokens/{id}", delete(to_controller))
            .route("/v1/nodes/{name}", delete(to_controller))
            .route("/v1/nodes/{name}/drain", post(to_controller).delete(to_controller))
            .with_state(api.clone());
        let public =
            levada_api::complete(own, get(ready).with_state(api.clone()), api.cluster.clone());
        let for_peers = Router::new()
            .route("/peer/keys/{workflow}/{since}", get(keys::hand_on))
            .route("/peer/turns/{workflow}/{function}/{nanos}", post(grant_turn))
            .with_state(api);
        (public.clone(), public.merge(for_peers).layer(Extension(FromPeer)))
    }

    fn check_open(&self) -> Result<(), Problem> {
        self.catalog.borrow().closed.map_or(Ok(()), |why| Err(Problem::unavailable(why)))
    }

    fn active(&self, workflow: &str) -> Result<Deployed, Problem> {
        self.check_open()?;
        match self.catalog.borrow().active.get(workflow) {
            Some(deployed) => Ok(deployed.clone()),
            None if self.cluster.borrow().active(workflow).is_some() => {
                Err(Problem::unavailable(format!("`{workflow}` is not loaded on this node yet")))
            }
            None => Err(views::unknown_workflow(workflow)),
        }
    }
}

async fn ready(State(api): State<Arc<Api>>) -> Result<&'static str, Problem> {
    api.check_open().map(|()| "ready\n")
}

async fn grant_turn(
    State(api): State<Arc<Api>>,
    path: Segments<(String, String, u64)>,
) -> Result<Response, Problem> {
    let (workflow, function, nanos) = path?.0;
    Ok(json_response(serde_json::json!(api.rates.grant(
        workflow,
        function,
        Duration::from_nanos(nanos)
    ))))
}

async fn metrics(State(api): State<Arc<Api>>) -> Result<Response, Problem> {
    api.scheduler.measure().await;
    metrics_response(&api.metrics.registry)
}
