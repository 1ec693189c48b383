//! Gathers the secrets that a run's values may hold. The home has them only while it masks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::extract::State;
use axum::response::Response;
use levada_api::{Problem, Segments, json_response};
use levada_home::Run;
use levada_instance::{EVERY_WORKFLOW, GivenSecret, Mask};
use levada_system::blocking;
use levada_workflow::OpKind;
use tokio::time::timeout;

use super::sources::Sources;
use crate::http::nodes::Gathered;
use crate::http::problems::refused;
use crate::http::state::Records;
use crate::version::Version;

const CONTROLLER_PATIENCE: Duration = Duration::from_secs(4);

/// The workflows between which a run's values may have passed, and the secrets that they list.
#[derive(Default)]
struct Family {
    workflows: BTreeSet<String>,
    /// Each secret's name, with a workflow that lists it.
    listed: BTreeSet<(String, String)>,
}

/// Returns a mask for every value that a node has given to the run's family of workflows, and for
/// the present value of each secret that those list. It fails rather than leave one of those out.
pub(super) async fn mask_for(
    sources: &Sources,
    run: &Run,
    version: Option<&Arc<Version>>,
) -> Result<Mask, Problem> {
    let (Family { workflows, listed }, records) =
        (family(sources, run, version).await?, &*sources.records);
    let (workflows, nodes) = (Vec::from_iter(workflows), &records.nodes);
    let path = format!("/peer/given-secrets/{}", workflows.join(","));
    let given =
        nodes.gather(given_here(records, workflows), |node| nodes.ask_for(node, path.clone()));
    let Gathered { answers, missing_nodes } = given.await;
    let given = Vec::from_iter(answers.into_iter().flat_map(|(_, given)| given));
    let mut values = BTreeSet::from_iter(given.iter().map(|secret| secret.value.clone()));
    let secrets = records.recorder.secrets.wait().await;
    for (name, workflow) in listed {
        let known = nodes.cluster.borrow().secrets.get(&name).cloned();
        let created_at = UNIX_EPOCH + Duration::from_micros(run.head.created_at);
        if let Some(node) = missing_nodes.first()
            && known.as_ref().is_none_or(|known| known.set_at > created_at)
        {
            return Err(Problem::unavailable(format!(
                "the secret {name} has changed since the run began, and node {node}, which may have the value to mask, cannot be reached"
            )));
        }
        let revision = known.map(|known| known.revision);
        if given.iter().any(|secret| secret.name == name && Some(secret.revision) == revision) {
            continue;
        }
        let Ok(Ok(value)) = timeout(CONTROLLER_PATIENCE, secrets.peek(&name, &workflow)).await
        else {
            return Err(Problem::unavailable(format!(
                "the secret {name} must be masked, and the controller, which has it, cannot be reached"
            )));
        };
        values.extend(value);
    }
    Ok(blocking(move || Mask::new(values.iter())).await)
}

/// Follows the run's parents, and the children that each of these workflows may start. If one of
/// those runs or its version is gone, its children are unknown, and the family is every workflow.
async fn family(
    sources: &Sources,
    run: &Run,
    version: Option<&Arc<Version>>,
) -> Result<Family, Problem> {
    let (mut names, mut parent) = (vec![run.head.workflow.to_string()], run.head.parent.clone());
    let catalog = sources.starter.admission.serving.borrow().catalog.clone();
    let is_active = |run: &Run| {
        let active = catalog.active.get(&*run.head.workflow);
        active.is_some_and(|active| *active.version.loaded.id == *run.head.version)
    };
    let mut is_known = version.is_some();
    while let Some(id) = parent.map(|parent| parent.run) {
        let found = sources.records.home.locate(id).await.map_err(refused)?;
        is_known &= found.as_ref().is_some_and(is_active);
        names.extend(found.as_ref().map(|parent| parent.head.workflow.to_string()));
        parent = found.and_then(|parent| parent.head.parent);
    }
    let (mut family, mut next) = (Family::default(), version.cloned());
    family.workflows.extend((!is_known).then(|| EVERY_WORKFLOW.to_owned()));
    loop {
        if let Some(Version { workflow, .. }) = next.as_deref() {
            let listed = workflow.functions.iter().flat_map(|function| &function.secrets);
            family.listed.extend(listed.map(|name| (name.clone(), workflow.name.clone())));
            names.extend(workflow.graph.ops().filter_map(|(_, op)| match &op.kind {
                OpKind::Child { workflow, .. } => Some(workflow.to_string()),
                _ => None,
            }));
        }
        let Some(name) = names.pop() else { return Ok(family) };
        let active = catalog.active.get(&name).map(|deployed| deployed.version.clone());
        next = family.workflows.insert(name).then_some(active).flatten();
    }
}

async fn given_here(records: &Records, workflows: Vec<String>) -> Vec<GivenSecret> {
    let secrets = records.recorder.secrets.wait().await.clone();
    blocking(move || secrets.given_to(&workflows)).await
}

pub(super) async fn tell_peer(
    State(records): State<Arc<Records>>,
    workflows: Segments<String>,
) -> Result<Response, Problem> {
    let workflows = workflows?.0.split(',').map(str::to_owned).collect();
    let given = given_here(&records, workflows).await;
    Ok(blocking(move || json_response(given)).await)
}
