//! The routes that change the cluster. Agents forward such requests to the controller.

mod access;
mod auditing;
mod nodes;
mod redirect;
mod respond;
mod schedules;
mod workflows;

use std::sync::Arc;

use axum::extract::State;
use axum::routing::{any, delete, get, post, put};
use axum::{Extension, Router};
use levada_api::{Caller, ClusterView, metrics_response, with_body_limit};
use levada_workflow::pack::MAX_TAR_BYTES;
use redirect::{Agents, to_an_agent};
use respond::Answer;

use crate::audit::AuditLog;
use crate::draining::Drainer;
use crate::feedback::Usage;
use crate::handle::ClusterHandle;
use crate::metrics::Metrics;
use crate::schedules::Schedules;
use crate::secrets::Secrets;
use crate::versions::Versions;

/// The parts behind the routes. Each route gets only its own.
pub(crate) struct Parts {
    pub cluster: ClusterHandle,
    pub versions: Arc<Versions>,
    pub schedules: Arc<Schedules>,
    pub secrets: Arc<Secrets>,
    pub drainer: Arc<Drainer>,
    pub audit: AuditLog,
    pub usage: Arc<Usage>,
    pub metrics: Arc<Metrics>,
}

pub(crate) fn routes(parts: Parts) -> Router {
    let Parts { cluster, versions, schedules, secrets, drainer, audit, usage, metrics } = parts;
    let workflow = with_body_limit(put(workflows::deploy), MAX_TAR_BYTES).delete(workflows::remove);
    let own = Router::new()
        .route("/v1/workflows/{name}", workflow)
        .route("/v1/workflows/{name}/rollback", post(workflows::roll_back))
        .route("/v1/workflows/{name}/versions", get(workflows::list_versions))
        .with_state(versions.clone())
        .route("/v1/workflows/{name}/schedules/pause", post(schedules::pause))
        .route("/v1/workflows/{name}/schedules/resume", post(schedules::resume))
        .with_state(schedules)
        .route("/v1/workflows/{name}/memory", get(workflows::memory))
        .with_state((versions, usage))
        .route("/v1/secrets/{name}", put(access::set_secret).delete(access::delete_secret))
        .with_state(secrets)
        .route("/v1/nodes/{name}", delete(nodes::remove))
        .route("/v1/nodes/{name}/drain", post(nodes::drain).delete(nodes::undrain))
        .with_state(drainer)
        .route("/metrics", get(show_metrics))
        .with_state((cluster.clone(), metrics))
        .route("/v1/tokens", post(access::create_token))
        .route("/v1/tokens/{id}", delete(access::revoke_token))
        .route("/v1/audit", get(auditing::list))
        .with_state(cluster.clone())
        .layer(Extension(audit));
    complete(
        own,
        Agents { cluster: cluster.ledger.view(), sessions: Some(cluster.sessions.subscribe()) },
    )
}

/// Returns the routes of a controller that does not lead, from the cluster as it last knew it.
pub(crate) fn standby_routes(cluster: ClusterView) -> Result<Router, prometheus::Error> {
    let registry = crate::metrics::of_standby()?;
    let metrics = async move |caller: Caller| metrics_response(&registry, &caller);
    let own = Router::new().route("/metrics", get(metrics));
    Ok(complete(own, Agents { cluster, sessions: None }))
}

/// Adds the routes that every controller has.
fn complete(own: Router, agents: Agents) -> Router {
    let redirects = Router::new()
        .route("/v1/workflows/{name}/runs", any(to_an_agent))
        .route("/v1/workflows/{name}/invoke", any(to_an_agent))
        .route("/v1/hooks/{token}", any(to_an_agent))
        .route("/run", any(to_an_agent))
        .route("/v1/runs", any(to_an_agent))
        .route("/v1/runs/{*rest}", any(to_an_agent))
        .route("/v1/workflows/{name}/graph", any(to_an_agent))
        .route("/v1/workflows/{name}/schedules/backfill", any(to_an_agent))
        .route("/v1/schedules", any(to_an_agent))
        .route("/v1/usage", any(to_an_agent))
        .route("/openapi.json", any(to_an_agent))
        .with_state(agents.clone());
    let guarded =
        levada_api::complete(own.merge(redirects).into(), get("ready\n"), agents.cluster.clone());
    guarded.router.route("/", get(to_an_agent).with_state(agents))
}

async fn show_metrics(
    State((cluster, metrics)): State<(ClusterHandle, Arc<Metrics>)>,
    caller: Caller,
) -> Answer {
    metrics.describe(&cluster.current());
    metrics_response(&metrics.registry, &caller)
}
