//! The routes that list and change a workflow's versions.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::Response;
use levada_api::{Segments, WholeBody, json_response, shapes, views};
use levada_workflow::{Function, Protocol};

use super::auditing::Actor;
use super::respond::{Answer, no_content, run_detached};
use crate::error::Error;
use crate::feedback::Usage;
use crate::rollout::Check;
use crate::state::KeptVersion;
use crate::versions::{Outcome, Versions};

type Shared = State<Arc<Versions>>;

pub(super) async fn deploy(
    State(versions): Shared,
    actor: Actor,
    name: Segments<String>,
    WholeBody(tar): WholeBody,
) -> Answer {
    let name = name?.0;
    run_detached(async move {
        let outcome = versions.deploy(&name, tar, Check::Handlers, Some(&actor.caller)).await?;
        report(&versions, &actor, "deploy", &name, outcome).await
    })
    .await
}

pub(super) async fn roll_back(
    State(versions): Shared,
    actor: Actor,
    name: Segments<String>,
    query: Result<Query<shapes::RollingBack>, QueryRejection>,
) -> Answer {
    let (name, wanted) = (name?.0, query?.0);
    run_detached(async move {
        let changed = versions.roll_back(&name, wanted, &actor.caller).await?;
        report(&versions, &actor, "rollback", &name, Outcome { changed, warnings: Vec::new() })
            .await
    })
    .await
}

pub(super) async fn list_versions(State(versions): Shared, name: Segments<String>) -> Answer {
    let image = |pinned: &String| {
        let (image, digest) = pinned.rsplit_once('@').unwrap_or((pinned, ""));
        shapes::Image { image: image.to_owned(), digest: digest.to_owned() }
    };
    let describe = |(age, KeptVersion { version, token_id, token_name })| shapes::Version {
        active: age == 0,
        deployed_at: shapes::Time::to_the_second(version.deployed_at),
        images: version.images.iter().map(image).collect(),
        version: version.id,
        token_id,
        token_name,
    };
    let newest_first = versions.kept(&name?.0).await?.into_iter().rev();
    Ok(json_response(shapes::Versions {
        versions: newest_first.enumerate().map(describe).collect(),
    }))
}

/// Describes the active version, and records it if it is new.
async fn report(
    versions: &Versions,
    actor: &Actor,
    action: &str,
    name: &str,
    Outcome { changed, mut warnings }: Outcome,
) -> Result<Response, Error> {
    let cluster = versions.cluster.current();
    let active = cluster.active(name).ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
    if changed {
        actor.did(action, &format!("{name} {}", active.version.id), Some(name)).await;
    }
    warnings.extend(active.plan.explanation.warnings.clone());
    warnings.extend(cluster.why_no_coordinator(name));
    Ok(json_response(shapes::Deployed { workflow: views::workflow(active), changed, warnings }))
}

pub(super) async fn remove(
    State(versions): Shared,
    actor: Actor,
    name: Segments<String>,
) -> Answer {
    let name = name?.0;
    run_detached(async move {
        versions.delete(&name).await?;
        actor.did("delete", &name, Some(&name)).await;
        Ok(no_content())
    })
    .await
}

pub(super) async fn memory(
    State((versions, usage)): State<(Arc<Versions>, Arc<Usage>)>,
    name: Segments<String>,
) -> Answer {
    let (cluster, name) = (versions.cluster.current(), name?.0);
    let active = cluster.active(&name).ok_or_else(|| views::unknown_workflow(&name))?;
    let describe =
        |all @ &Function {
             name: ref function, memory_bytes, protocol, calls_per_instance, ..
         }| {
            let peak_bytes = usage.peak_bytes(&name, function);
            // Suggest 1.5 times the peak, as later inputs may be larger.
            let suggested_bytes =
                peak_bytes.map(|peak| (peak + peak / 2).next_multiple_of(32 << 20));
            let could_share = protocol == Protocol::Native && calls_per_instance == 1;
            let suggested_calls_per_instance =
                usage.calls_for_a_core(&name, function).filter(|_| could_share);
            shapes::FunctionMemory {
                name: function.clone(),
                memory_bytes,
                peak_bytes,
                counted_bytes: levada_partition::counted_bytes(all, peak_bytes),
                suggested_bytes,
                suggested_calls_per_instance,
            }
        };
    let workflow = versions.packs.workflow(&active.version.id).await?;
    Ok(json_response(shapes::Memory {
        functions: workflow.functions.iter().map(describe).collect(),
    }))
}
