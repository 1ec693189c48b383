//! The versions of workflows: deploying, going back, deleting, and keeping their packs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use levada_api::shapes::RollingBack;
use levada_partition::{Measurements, Partitioner};
use levada_proto::Token;
use levada_proto::cluster::{Cluster, Version};
use levada_system::blocking;
use levada_workflow::{FILE_NAME, OpKind, Workflow};

use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::packs::{Packs, Upload};
use crate::planner::{Locked, Planner, is_awaited};
use crate::rollout::{Check, Proposal, retire, roll_out};
use crate::state::{KeptVersion, State};
use crate::{images, needs};

/// How many versions of a workflow are kept, the active one included.
const KEPT_VERSIONS: usize = 10;
/// How many times a deploy is tried if nodes go down during it.
const ATTEMPTS: usize = 3;

pub(crate) struct Versions {
    pub cluster: ClusterHandle,
    pub packs: Arc<Packs>,
    pub planner: Arc<Planner>,
}

/// What a deploy has done.
pub(crate) struct Outcome {
    /// False if that was the active version already.
    pub changed: bool,
    pub warnings: Vec<String>,
}

impl Versions {
    /// Deploys any tar of a workflow's folder.
    pub async fn deploy(
        &self,
        name: &str,
        tar: impl AsRef<[u8]> + Send + 'static,
        check: Check,
        token: Option<&Token>,
    ) -> Result<Outcome, Error> {
        let Upload { workflow, pack } = self.packs.check(tar).await?;
        if workflow.name != name {
            return Err(Error::Invalid(format!(
                "{FILE_NAME} names it `{}`, not `{name}`",
                workflow.name
            )));
        }
        check_reach(&self.cluster.current(), &workflow, token)?;
        let (pinned, warnings) = match images::pin(&self.cluster, &workflow).await {
            // The runs that need the image will show what is wrong.
            Err(_) if check == Check::Nothing => Default::default(),
            pinned => pinned?,
        };
        let images = pinned.values().cloned().collect();
        let finish = move || pack.with_images(&pinned).map(|pack| (pack.version(), pack));
        let (id, pack) = blocking(finish).await.map_err(|why| Error::Invalid(why.to_string()))?;
        let mut locked = self.planner.lock(name).await;
        // Write the pack even if it is active, so that deploying again replaces a damaged one.
        let adding = self.packs.add(&id, pack).await?;
        if self.cluster.current().active(name).is_some_and(|active| active.version.id == id) {
            return Ok(Outcome { changed: false, warnings });
        }
        let version = Version { id, folder: None, images, deployed_at: SystemTime::now() };
        let deploy = async {
            if check == Check::Handlers {
                needs::check_loadable(&self.cluster.current(), &workflow)?;
            }
            self.switch(&mut locked, workflow, KeptVersion::new(version, token), check, |_| {})
                .await
        };
        let deployed = deploy.await;
        drop(adding);
        if let Err(error) = self.remove_unused_packs().await {
            tracing::warn!("cannot remove unused packs: {error}");
        }
        deployed.map(|()| Outcome { changed: true, warnings })
    }

    /// Deploys a folder that every agent can read where it lies.
    pub async fn deploy_in_place(&self, workflow: Workflow, folder: PathBuf) -> Result<(), Error> {
        let (id, workflow) = self.packs.add_source(workflow).await;
        let version =
            Version { id, folder: Some(folder), images: [].into(), deployed_at: SystemTime::now() };
        let mut locked = self.planner.lock(&workflow.name).await;
        self.switch(&mut locked, workflow, KeptVersion::new(version, None), Check::Nothing, |_| {})
            .await
    }

    /// Returns a workflow's kept versions. The last is the active one.
    pub async fn kept(&self, name: &str) -> Result<Vec<KeptVersion>, Error> {
        let kept = self.cluster.ledger.read(|state| state.versions.get(name).cloned()).await;
        kept.ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))
    }

    /// Makes an earlier version active, and drops all later ones. Returns false if the wanted
    /// version is active already.
    pub async fn roll_back(
        &self,
        name: &str,
        RollingBack { from, to }: RollingBack,
        token: &Token,
    ) -> Result<bool, Error> {
        let mut locked = self.planner.lock(name).await;
        let kept = self.kept(name).await?;
        let (active, earlier) =
            kept.split_last().ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
        let active = &active.version.id;
        if let Some(from) = from.filter(|from| from != active) {
            return Err(Error::Conflict(format!(
                "the active version of `{name}` is {active}, not {from}"
            )));
        } else if to.as_ref() == Some(active) {
            return Ok(false);
        }
        let is_wanted = |it: &KeptVersion| to.as_ref().is_none_or(|to| *to == it.version.id);
        let Some(place) = earlier.iter().rposition(is_wanted) else {
            return Err(Error::Conflict(match to {
                None => format!("`{name}` has no earlier version"),
                Some(to) => format!(
                    "`{name}` has no version {to}; `levada versions {name}` lists those that are kept"
                ),
            }));
        };
        let version = Version { deployed_at: SystemTime::now(), ..earlier[place].version.clone() };
        let workflow = self.packs.workflow(&version.id).await?;
        check_reach(&self.cluster.current(), &workflow, Some(token))?;
        let version = KeptVersion::new(version, Some(token));
        self.switch(&mut locked, workflow, version, Check::Handlers, |kept| kept.truncate(place))
            .await?;
        Ok(true)
    }

    /// Deletes a workflow. Its runs that are under way end as usual.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        let locked = self.planner.lock(name).await;
        let delete = |state: &mut State| {
            state.versions.remove(name).ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
            retire(&mut state.cluster, name);
            state.cluster.pauses.remove(name);
            images::review_kept(state);
            Ok(())
        };
        self.cluster.publish(delete).await?;
        tracing::info!("{name} is deleted");
        self.planner.forget(name, locked);
        Ok(())
    }

    /// Plans a version and rolls it out. `edit_history` changes the workflow's history just before
    /// the version is added to it.
    async fn switch(
        &self,
        locked: &mut Locked,
        workflow: Arc<Workflow>,
        kept: KeptVersion,
        check: Check,
        edit_history: impl Fn(&mut Vec<KeptVersion>),
    ) -> Result<(), Error> {
        needs::check(&self.cluster.current(), &workflow, check)?;
        let measured = locked.measured.clone();
        let (known, reason) = match (&measured, Measurements::estimated(&workflow)) {
            (Some(_), _) => (measured.clone(), "planned from the runs of the version before"),
            (None, Some(estimated)) => {
                (Some(Arc::new(estimated)), "planned from the estimates of its steps")
            }
            (None, None) => (None, "no runs have been measured yet"),
        };
        for _ in 0..ATTEMPTS {
            let nodes = self.planner.nodes_for(&workflow.name)?;
            let (graph, known) = (workflow.clone(), known.clone());
            let current = self.cluster.current().active(&workflow.name).cloned();
            // Most deploys change code and not the graph, so what is known of its steps carries
            // over.
            let plan = blocking(move || match known {
                Some(known) => Partitioner::new(&graph, &known, &nodes)
                    .best(current.as_ref().map(|d| &*d.plan)),
                None => Partitioner::new(&graph, &Measurements::default(), &nodes).by_hash(),
            });
            let proposal = Proposal {
                workflow: &workflow,
                version: kept.version.clone(),
                plan: plan.await,
                reason: reason.to_owned(),
                check,
                measured: measured.as_deref(),
            };
            let record = |state: &mut State| {
                let versions = state.versions.entry(workflow.name.clone()).or_default();
                edit_history(versions);
                versions.push(kept.clone());
                versions.drain(..versions.len().saturating_sub(KEPT_VERSIONS));
                images::review_kept(state);
            };
            match roll_out(&self.cluster, proposal, || is_awaited(locked), record).await {
                Err(Error::NodeLost) => self.planner.fit_to_nodes(&workflow.name, locked).await,
                outcome => return outcome.inspect(|()| locked.begin_version(workflow.clone())),
            }
        }
        Err(Error::NodeLost)
    }

    pub async fn remove_unused_packs(&self) -> Result<(), Error> {
        Ok(self.packs.remove_unused(self.cluster.ledger.read(State::version_ids)).await?)
    }
}

/// Refuses a workflow that lists a secret which is not for it. If the token has a pattern, it also
/// refuses children outside that, and secrets that nobody has given to the workflow.
fn check_reach(cluster: &Cluster, workflow: &Workflow, token: Option<&Token>) -> Result<(), Error> {
    let (own, limit) = (&workflow.name, token.and_then(|token| token.workflow.as_ref()));
    for name in workflow.functions.iter().flat_map(|function| &function.secrets) {
        match cluster.secrets.get(name) {
            Some(secret) if secret.workflow.is_some() => {
                secret.check_for(name, own).map_err(Error::Forbidden)?
            }
            _ if limit.is_some() => {
                return Err(Error::Forbidden(format!(
                    "no secret {name} is set for `{own}`; `levada secret set {name} --workflow {own}` sets one"
                )));
            }
            _ => {}
        }
    }
    for (_, op) in workflow.graph.ops() {
        if let (OpKind::Child { workflow: child, .. }, Some(limit)) = (&op.kind, limit)
            && !limit.matches(child)
        {
            return Err(Error::Forbidden(format!(
                "step `{}` starts `{child}`, and this token is limited to `{limit}`",
                op.label
            )));
        }
    }
    Ok(())
}
