//! The routes that pause and resume a workflow's schedules.

use std::sync::Arc;

use axum::extract::State;
use levada_api::{Segments, json_response, shapes};

use super::auditing::Actor;
use super::respond::{Answer, run_detached};
use crate::schedules::{Schedules, coordinator_of};

type Shared = State<Arc<Schedules>>;

pub(super) async fn pause(
    State(schedules): Shared,
    actor: Actor,
    name: Segments<String>,
) -> Answer {
    set_paused(schedules, actor, name?.0, true).await
}

pub(super) async fn resume(
    State(schedules): Shared,
    actor: Actor,
    name: Segments<String>,
) -> Answer {
    set_paused(schedules, actor, name?.0, false).await
}

async fn set_paused(
    schedules: Arc<Schedules>,
    actor: Actor,
    workflow: String,
    paused: bool,
) -> Answer {
    run_detached(async move {
        let changed = schedules.set_paused(&workflow, paused).await?;
        if changed {
            let action = if paused { "schedules pause" } else { "schedules resume" };
            actor.did(action, &workflow, Some(&workflow)).await;
        }
        let cluster = schedules.cluster.current();
        let warning = coordinator_of(&cluster, &workflow).filter(|node| !node.up).map(|node| {
            format!("node {}, which fires these schedules, is down; it learns of this when it next reaches the controller", node.name)
        });
        Ok(json_response(shapes::Paused { workflow, paused, changed, warnings: Vec::from_iter(warning) }))
    })
    .await
}
