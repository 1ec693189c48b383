//! Gathers the secrets that a run's values, errors and printed lines may hold. The home has them
//! only while it masks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::extract::State;
use axum::response::Response;
use levada_api::{Problem, Segments, json_response};
use levada_home::{End, Run};
use levada_instance::{EVERY_WORKFLOW, GivenSecret, Mask};
use levada_proto::{Failure, Value};
use levada_system::blocking;
use levada_workflow::OpKind;
use tokio::time::timeout;

use super::nodes::{Gathered, Nodes};
use crate::admission::Admission;
use crate::observe::{MESSAGE_BYTES, Recorder};
use crate::version::Version;

const CONTROLLER_PATIENCE: Duration = Duration::from_secs(4);

pub(crate) struct Masks {
    pub admission: Arc<Admission>,
    pub nodes: Arc<Nodes>,
    pub recorder: Arc<Recorder>,
}

/// The workflows between which a run's values may have passed, and the secrets that they list.
struct Family {
    workflows: BTreeSet<String>,
    /// Each secret's name, with a workflow that lists it.
    listed: BTreeSet<(String, String)>,
    /// When the run's first ancestor began.
    began: SystemTime,
    /// True if one of the workflows may have listed other secrets at that time.
    may_have_changed: bool,
}

/// What to do about a listed secret that no node has given out, while the controller is down.
#[derive(Clone, Copy, PartialEq)]
enum IfUnreachable {
    Fail,
    LeaveOut,
}

impl Masks {
    /// Returns a mask for every value that a node has given to the run's family of workflows, and
    /// for the present value of each secret that those list. It fails rather than leave one out.
    pub(super) async fn for_values(
        &self,
        run: &Run,
        version: Option<&Arc<Version>>,
    ) -> Result<Mask, Problem> {
        let family = self.family(run, version).await;
        self.mask(self.given(&family).await, family, IfUnreachable::Fail).await
    }

    /// Returns a mask for what a run's functions raised and printed. An instance masks only its own
    /// secrets, and may have been passed another's. While all nodes answer, this does without the
    /// controller.
    pub(super) async fn for_messages(&self, run: &Run) -> Result<Mask, Problem> {
        let mut family = self.family(run, self.loaded_version(run).as_ref()).await;
        if family.listed.is_empty() && !family.may_have_changed {
            return Ok(Mask::default());
        }
        let given = self.given(&family).await;
        if given.missing_nodes.is_empty() {
            return self.mask(given, family, IfUnreachable::LeaveOut).await;
        }
        if family.may_have_changed {
            let (secrets, workflow) = (&self.nodes.cluster.borrow().secrets, &*run.head.workflow);
            let allowed = secrets.iter().filter(|(name, it)| it.check_for(name, workflow).is_ok());
            family.listed.extend(allowed.map(|(name, _)| (name.clone(), workflow.to_owned())));
        }
        self.mask(given, family, IfUnreachable::Fail).await
    }

    /// Returns a run's end with its error masked. If that cannot be done now, the error has the
    /// reason as its message, and neither data nor a trace.
    pub(super) async fn mask_error(&self, run: &Run, end: Arc<End>) -> Arc<End> {
        let mask = match self.for_messages(run).await {
            Ok(mask) if mask.is_empty() => return end,
            mask => mask.map_err(|problem| format!("its error cannot be shown: {problem}")),
        };
        blocking(move || {
            let Some(mut failure) = end.failure.clone() else { return end };
            match mask {
                Ok(mask) => {
                    mask.hide_in(&mut failure);
                    let data = end.value.to_value();
                    let data = data.and_then(|data| Ok(mask.value(&data, false)?.unwrap_or(data)));
                    failure.data = data.unwrap_or_default();
                }
                Err(message) => {
                    *failure = Failure { message, data: Value::Null, trace: None, ..*failure }
                }
            }
            End::new(Err(failure), end.ended.at).into()
        })
        .await
    }

    /// Returns the run's version if it is deployed.
    pub(super) fn loaded_version(&self, run: &Run) -> Option<Arc<Version>> {
        let serving = self.admission.serving.borrow();
        let mut loaded = serving.catalog.plans.values().map(|deployed| &deployed.version);
        loaded.find(|version| *version.loaded.id == *run.head.version).cloned()
    }

    /// Makes a mask for the given values, and for the listed secrets that are not among those.
    async fn mask(
        &self,
        Gathered { answers, missing_nodes }: Gathered<Vec<GivenSecret>>,
        Family { listed, began, .. }: Family,
        if_unreachable: IfUnreachable,
    ) -> Result<Mask, Problem> {
        let given = Vec::from_iter(answers.into_iter().flat_map(|(_, given)| given));
        let mut values = BTreeSet::from_iter(given.iter().map(|secret| secret.value.clone()));
        let secrets = self.recorder.secrets.wait().await;
        for (name, workflow) in listed {
            let known = self.nodes.cluster.borrow().secrets.get(&name).cloned();
            if let Some(node) = missing_nodes.first()
                && known.as_ref().is_none_or(|known| known.set_at > began)
            {
                return Err(Problem::unavailable(format!(
                    "the secret {name} has changed since the run began, and node {node}, which may have the value to mask, cannot be reached"
                )));
            }
            let revision = known.map(|known| known.revision);
            if given.iter().any(|secret| secret.name == name && Some(secret.revision) == revision) {
                continue;
            }
            match timeout(CONTROLLER_PATIENCE, secrets.peek(&name, &workflow)).await {
                Ok(Ok(value)) => values.extend(value),
                _ if if_unreachable == IfUnreachable::LeaveOut => break,
                _ => {
                    return Err(Problem::unavailable(format!(
                        "the secret {name} must be masked, and the controller, which has it, cannot be reached"
                    )));
                }
            }
        }
        Ok(blocking(move || Mask::new(values.iter())).await)
    }

    /// Follows the run's parents, and the children that each of these workflows may start. If one of
    /// those runs or its version is missing, its children are unknown, and the family is every workflow.
    async fn family(&self, run: &Run, version: Option<&Arc<Version>>) -> Family {
        let (mut names, mut parent) =
            (vec![run.head.workflow.to_string()], run.head.parent.clone());
        let catalog = self.admission.serving.borrow().catalog.clone();
        let is_active = |run: &Run| {
            let active = catalog.active.get(&*run.head.workflow);
            active.is_some_and(|active| *active.version.loaded.id == *run.head.version)
        };
        let (mut is_known, mut began) = (version.is_some(), created_at(run));
        while let Some(id) = parent.map(|parent| parent.run) {
            let found = self.admission.home.locate(id).await.ok().flatten();
            is_known &= found.as_ref().is_some_and(is_active);
            began = found.as_ref().map_or(began, created_at);
            names.extend(found.as_ref().map(|parent| parent.head.workflow.to_string()));
            parent = found.and_then(|parent| parent.head.parent);
        }
        let workflows = BTreeSet::from_iter((!is_known).then(|| EVERY_WORKFLOW.to_owned()));
        let mut family =
            Family { workflows, listed: [].into(), began, may_have_changed: !is_known };
        let mut next = version.cloned();
        loop {
            if let Some(Version { workflow, .. }) = next.as_deref() {
                let listed = workflow.functions.iter().flat_map(|function| &function.secrets);
                family.listed.extend(listed.map(|name| (name.clone(), workflow.name.clone())));
                names.extend(workflow.graph.ops().filter_map(|(_, op)| match &op.kind {
                    OpKind::Child { workflow, .. } => Some(workflow.to_string()),
                    _ => None,
                }));
            }
            let Some(name) = names.pop() else { return family };
            let active = catalog.active.get(&name);
            family.may_have_changed |=
                active.is_none_or(|it| it.deployment.version.deployed_at > began);
            let active = active.map(|deployed| deployed.version.clone());
            next = family.workflows.insert(name).then_some(active).flatten();
        }
    }

    /// Asks every node what it has given to the family.
    async fn given(&self, family: &Family) -> Gathered<Vec<GivenSecret>> {
        let (workflows, nodes) = (Vec::from_iter(family.workflows.iter().cloned()), &self.nodes);
        let path = format!("/peer/given-secrets/{}", workflows.join(","));
        nodes.gather(self.given_here(workflows), |node| nodes.ask_for(node, path.clone())).await
    }

    async fn given_here(&self, workflows: Vec<String>) -> Vec<GivenSecret> {
        let secrets = self.recorder.secrets.wait().await.clone();
        blocking(move || secrets.given_to(&workflows)).await
    }
}

/// Masks a message from the step log, which may have been cut short without a mark.
pub(super) fn mask_logged(mask: &Mask, message: &str) -> String {
    match message.len() + size_of::<char>() > MESSAGE_BYTES {
        true => mask.start_of_text(message),
        false => mask.text_with_cuts(message),
    }
}

fn created_at(run: &Run) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(run.head.created_at)
}

pub(super) async fn tell_peer(
    State(masks): State<Arc<Masks>>,
    workflows: Segments<String>,
) -> Result<Response, Problem> {
    let workflows = workflows?.0.split(',').map(str::to_owned).collect();
    let given = masks.given_here(workflows).await;
    Ok(blocking(move || json_response(given)).await)
}
