//! The routes that describe the cluster. Agents answer them without the controller.

use std::time::SystemTime;

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use levada_proto::cluster::{Cluster, Deployment, Member, Stage, scheme, url};
use levada_proto::{Group, Plan, Token};
use serde_json::{Value, json};

use crate::{ClusterView, Problem, Segments, json_response};

/// The controller sees a change only as often as Prometheus scrapes.
const SCRAPE_INTERVAL: &str = "2s";

pub(crate) fn routes(cluster: ClusterView) -> Router {
    let view = |describe: fn(&Cluster) -> Value| {
        get(async move |State(cluster): State<ClusterView>| {
            json_response(describe(&cluster.borrow().clone()))
        })
    };
    Router::new()
        .route("/v1/workflows", view(workflows))
        .route("/v1/workflows/{name}/plan", get(plan))
        .route("/v1/nodes", view(nodes))
        .route(
            "/v1/tokens",
            view(|cluster| json!({"tokens": Value::from_iter(cluster.tokens.iter().map(token))})),
        )
        .route("/v1/secrets", view(secrets))
        .route("/v1/prometheus/targets", view(targets))
        .with_state(cluster)
}

pub fn unknown_workflow(name: &str) -> Problem {
    Problem::not_found(format!(
        "no workflow `{name}` is deployed; `levada workflows` lists those that are"
    ))
}

pub fn workflow(Deployment { workflow, version, .. }: &Deployment) -> Value {
    json!({"name": workflow, "version": version.id, "deployed_at": time(version.deployed_at)})
}

pub fn token(token: &Token) -> Value {
    let expires_at = token.expires_at.map(time);
    json!({"id": token.id(), "role": token.role, "workflow": token.workflow, "expires_at": expires_at})
}

fn workflows(cluster: &Cluster) -> Value {
    let mut active: Vec<_> = cluster.in_stage(Stage::Active).collect();
    active.sort_by_key(|deployment| &deployment.workflow);
    json!({"workflows": Value::from_iter(active.into_iter().map(|deployment| workflow(deployment)))})
}

async fn plan(
    State(cluster): State<ClusterView>,
    name: Segments<String>,
) -> Result<Response, Problem> {
    let (cluster, name) = (cluster.borrow().clone(), name?.0);
    let deployment = cluster.active(&name).ok_or_else(|| unknown_workflow(&name))?;
    let Plan { strategy, groups, explanation } = &deployment.plan;
    let groups = groups.iter().map(|Group { steps, nodes, spread }| {
        let names = nodes.iter().filter_map(|node| Some(&*cluster.member(*node)?.name));
        json!({"steps": steps, "nodes": Value::from_iter(names), "spread": spread.is_some()})
    });
    let unmeasured =
        cluster.measuring_problem.iter().map(|why| format!("the plan cannot improve: {why}"));
    Ok(json_response(json!({
        "version": deployment.version.id,
        "revision": deployment.revision,
        "strategy": strategy,
        "reason": deployment.reason,
        "groups": Value::from_iter(groups),
        "estimated_seconds": explanation.estimated_seconds,
        "critical_path": explanation.critical_path,
        "edges": explanation.edges,
        "warnings": Value::from_iter(explanation.warnings.iter().cloned().chain(unmeasured)),
    })))
}

fn nodes(cluster: &Cluster) -> Value {
    let nodes =
        cluster.members.iter().map(|Member { name, address, capacity, up, draining, .. }| {
            json!({
                "name": name,
                "status": if !up { "down" } else if *draining { "draining" } else { "up" },
                "url": url(*address),
                "cores": capacity.cores,
                "slots": capacity.slots,
                "memory_bytes": capacity.memory_bytes,
                "store_quota_bytes": capacity.quota_bytes,
            })
        });
    json!({"nodes": Value::from_iter(nodes), "warnings": Value::from_iter(cluster.measuring_problem.as_deref())})
}

fn secrets(cluster: &Cluster) -> Value {
    let secrets = cluster
        .secrets
        .iter()
        .map(|(name, secret)| json!({"name": name, "set_at": time(secret.set_at)}));
    json!({"secrets": Value::from_iter(secrets)})
}

fn targets(cluster: &Cluster) -> Value {
    let agents = cluster.members.iter().map(|member| (member.address, member.name.as_str()));
    let daemons = agents.chain(cluster.controller.map(|address| (address, "")));
    let target = |(address, node)| {
        let labels = json!({
            "__scheme__": scheme(address),
            "__scrape_interval__": SCRAPE_INTERVAL,
            "__scrape_timeout__": SCRAPE_INTERVAL,
            "levada_cluster": cluster.id,
            "levada_node": node,
        });
        json!({"targets": [address], "labels": labels})
    };
    daemons.map(target).collect()
}

fn time(at: SystemTime) -> String {
    humantime::format_rfc3339_seconds(at).to_string()
}
