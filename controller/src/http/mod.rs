//! The routes that change the cluster. Agents forward such requests to the controller.

mod redirect;
mod respond;

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use levada_api::{
    Problem, Segments, json_response, metrics_response, shapes, views, with_body_limit,
};
use levada_proto::cluster::Cluster;
use levada_workflow::Function;
use levada_workflow::pack::MAX_TAR_BYTES;
use redirect::to_an_agent;
use respond::{Answer, no_content, run_detached};

use crate::draining::Drainer;
use crate::error::Error;
use crate::feedback::Usage;
use crate::handle::ClusterHandle;
use crate::metrics::Metrics;
use crate::rollout::Check;
use crate::secrets::Secrets;
use crate::tokens;
use crate::versions::Versions;

/// The parts behind the routes. Each route gets only its own.
pub(crate) struct Parts {
    pub cluster: ClusterHandle,
    pub versions: Arc<Versions>,
    pub secrets: Arc<Secrets>,
    pub drainer: Arc<Drainer>,
    pub usage: Arc<Usage>,
    pub metrics: Arc<Metrics>,
}

pub(crate) fn routes(parts: Parts) -> Router {
    let Parts { cluster, versions, secrets, drainer, usage, metrics } = parts;
    let workflow = with_body_limit(put(deploy), MAX_TAR_BYTES).delete(remove_workflow);
    let own = Router::new()
        .route("/v1/workflows/{name}", workflow)
        .route("/v1/workflows/{name}/rollback", post(roll_back))
        .with_state(versions.clone())
        .route("/v1/workflows/{name}/memory", get(memory))
        .with_state((versions, usage))
        .route("/v1/secrets/{name}", put(set_secret).delete(delete_secret))
        .with_state(secrets)
        .route("/v1/nodes/{name}", delete(remove_node))
        .route("/v1/nodes/{name}/drain", post(drain).delete(undrain))
        .with_state(drainer)
        .route("/metrics", get(show_metrics))
        .with_state((cluster.clone(), metrics))
        .route("/v1/tokens", post(create_token))
        .route("/v1/tokens/{id}", delete(revoke_token))
        .route("/v1/workflows/{name}/runs", any(to_an_agent))
        .route("/v1/workflows/{name}/invoke", any(to_an_agent))
        .route("/v1/hooks/{token}", any(to_an_agent))
        .route("/run", any(to_an_agent))
        .route("/v1/runs", any(to_an_agent))
        .route("/v1/runs/{*rest}", any(to_an_agent))
        .route("/v1/workflows/{name}/graph", any(to_an_agent))
        .route("/v1/usage", any(to_an_agent))
        .route("/openapi.json", any(to_an_agent))
        .with_state(cluster.clone());
    let guarded = levada_api::complete(own.into(), get("ready\n"), cluster.ledger.view());
    guarded.router.route("/", get(to_an_agent).with_state(cluster))
}

async fn show_metrics(State((cluster, metrics)): State<(ClusterHandle, Arc<Metrics>)>) -> Answer {
    metrics.count_nodes(&cluster.current());
    metrics_response(&metrics.registry)
}

async fn deploy(
    State(versions): State<Arc<Versions>>,
    name: Segments<String>,
    tar: Result<Bytes, BytesRejection>,
) -> Answer {
    let (name, tar) = (name?.0, tar?);
    run_detached(async move {
        let changed = versions.deploy(&name, tar, Check::Handlers).await?;
        describe(&versions.cluster.current(), &name, changed)
    })
    .await
}

async fn roll_back(State(versions): State<Arc<Versions>>, name: Segments<String>) -> Answer {
    let name = name?.0;
    run_detached(async move {
        versions
            .roll_back(&name)
            .await
            .and_then(|()| describe(&versions.cluster.current(), &name, true))
    })
    .await
}

fn describe(cluster: &Cluster, name: &str, changed: bool) -> Result<Response, Error> {
    let active = cluster.active(name).ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
    let mut warnings = active.plan.explanation.warnings.clone();
    warnings.extend(cluster.why_no_coordinator(name));
    Ok(json_response(shapes::Deployed { workflow: views::workflow(active), changed, warnings }))
}

async fn memory(
    State((versions, usage)): State<(Arc<Versions>, Arc<Usage>)>,
    name: Segments<String>,
) -> Answer {
    let (cluster, name) = (versions.cluster.current(), name?.0);
    let active = cluster.active(&name).ok_or_else(|| views::unknown_workflow(&name))?;
    let describe = |&Function { name: ref function, memory_bytes, .. }| {
        let peak_bytes = usage.peak_bytes(&name, function);
        // Suggest 1.5 times the peak, as later inputs may be larger.
        let suggested_bytes = peak_bytes.map(|peak| (peak + peak / 2).next_multiple_of(32 << 20));
        shapes::FunctionMemory { name: function.clone(), memory_bytes, peak_bytes, suggested_bytes }
    };
    let workflow = versions.packs.workflow(&active.version.id).await?;
    Ok(json_response(shapes::Memory {
        functions: workflow.functions.iter().map(describe).collect(),
    }))
}

async fn remove_workflow(State(versions): State<Arc<Versions>>, name: Segments<String>) -> Answer {
    let name = name?.0;
    run_detached(async move { versions.delete(&name).await.map(no_content) }).await
}

async fn set_secret(
    State(secrets): State<Arc<Secrets>>,
    name: Segments<String>,
    value: Result<Bytes, BytesRejection>,
) -> Answer {
    let (name, value) = (name?.0, value?);
    run_detached(async move { secrets.set(&name, &value).await.map(no_content) }).await
}

async fn delete_secret(
    State(secrets): State<Arc<Secrets>>,
    name: Segments<String>,
    query: Result<Query<shapes::DeletingSecret>, QueryRejection>,
) -> Answer {
    let (name, force) = (name?.0, query?.force);
    run_detached(async move { secrets.delete(&name, force).await.map(no_content) }).await
}

async fn create_token(
    State(cluster): State<ClusterHandle>,
    body: Result<Bytes, BytesRejection>,
) -> Answer {
    let wanted =
        serde_json::from_slice(&body?).map_err(|error| Problem::bad_request(error.to_string()));
    let shapes::WantedToken { role, workflow, ttl } = wanted?;
    let not_a_duration = || Problem::bad_request("`ttl` must be a duration such as `1h`");
    let ttl = ttl
        .map(|text| {
            levada_workflow::parse_duration(text.to_string().trim_matches('"'))
                .ok_or_else(not_a_duration)
        })
        .transpose()?;
    run_detached(async move {
        let (text, token) = tokens::create(&cluster, role, workflow, ttl).await?;
        let token = shapes::NewToken { about: views::token(&token), token: text };
        Ok((StatusCode::CREATED, json_response(token)).into_response())
    })
    .await
}

async fn revoke_token(State(cluster): State<ClusterHandle>, id: Segments<String>) -> Answer {
    let id = id?.0;
    run_detached(async move { tokens::revoke(&cluster, &id).await.map(no_content) }).await
}

async fn drain(State(drainer): State<Arc<Drainer>>, name: Segments<String>) -> Answer {
    let name = name?.0;
    run_detached(async move {
        let draining = drainer.drain(&name).await?;
        let status = if draining.drained { StatusCode::OK } else { StatusCode::ACCEPTED };
        Ok((status, json_response(draining)).into_response())
    })
    .await
}

async fn undrain(State(drainer): State<Arc<Drainer>>, name: Segments<String>) -> Answer {
    let name = name?.0;
    run_detached(async move { drainer.set_draining(&name, false).await.map(no_content) }).await
}

async fn remove_node(
    State(drainer): State<Arc<Drainer>>,
    name: Segments<String>,
    query: Result<Query<shapes::RemovingNode>, QueryRejection>,
) -> Answer {
    let (name, lose_runs) = (name?.0, query?.lose_runs);
    run_detached(async move { drainer.remove_member(&name, lose_runs).await.map(no_content) }).await
}
