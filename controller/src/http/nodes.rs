//! The routes that drain and remove nodes.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use levada_api::{Segments, json_response, shapes};

use super::auditing::Actor;
use super::respond::{Answer, no_content, run_detached};
use crate::draining::Drainer;

type Shared = State<Arc<Drainer>>;

pub(super) async fn drain(State(drainer): Shared, actor: Actor, name: Segments<String>) -> Answer {
    let name = name?.0;
    run_detached(async move {
        // A client asks again until the node is drained, which is still one change.
        let cluster = drainer.cluster.current();
        if cluster.members.iter().any(|member| member.name == name && !member.draining) {
            drainer.set_draining(&name, true).await?;
            actor.did("drain", &name, None).await;
        }
        let draining = drainer.drain(&name).await?;
        let status = if draining.drained { StatusCode::OK } else { StatusCode::ACCEPTED };
        Ok((status, json_response(draining)).into_response())
    })
    .await
}

pub(super) async fn undrain(
    State(drainer): Shared,
    actor: Actor,
    name: Segments<String>,
) -> Answer {
    let name = name?.0;
    run_detached(async move {
        drainer.set_draining(&name, false).await?;
        actor.did("drain --undo", &name, None).await;
        Ok(no_content())
    })
    .await
}

pub(super) async fn remove(
    State(drainer): Shared,
    actor: Actor,
    name: Segments<String>,
    query: Result<Query<shapes::RemovingNode>, QueryRejection>,
) -> Answer {
    let (name, lose_runs) = (name?.0, query?.lose_runs);
    run_detached(async move {
        drainer.remove_member(&name, lose_runs).await?;
        let action = if lose_runs { "drain --remove --lose-runs" } else { "drain --remove" };
        actor.did(action, &name, None).await;
        Ok(no_content())
    })
    .await
}
