//! What this agent knows of the cluster.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};

use super::problem::Problem;
use super::{Api, json_response};

pub(super) async fn plan(
    State(api): State<Arc<Api>>,
    workflow: Result<Path<String>, PathRejection>,
) -> Result<Response, Problem> {
    let deployed = api.active(&workflow?.0)?;
    let groups = deployed.plan.groups.iter();
    let groups = groups.map(
        |group| json!({"steps": group.steps, "nodes": [format!("node-{}", group.nodes[0].0)]}),
    );
    let plan = json!({
        "version": deployed.version.id,
        "revision": 1,
        "strategy": "hash",
        "reason": "first plan",
        "groups": groups.collect::<Value>(),
    });
    Ok(json_response(plan.to_string()))
}

pub(super) async fn nodes(State(api): State<Arc<Api>>) -> Response {
    let catalog = api.catalog.borrow();
    let nodes = catalog.members.iter();
    let nodes = nodes.map(|node| json!({"name": format!("node-{}", node.id.0), "url": format!("http://{}", node.address)}));
    json_response(json!({"nodes": nodes.collect::<Value>()}).to_string())
}
