//! The versions of workflows: deploying, going back, deleting, and keeping their packs.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use levada_partition::{Measurements, Partitioner};
use levada_proto::cluster::Version;
use levada_system::stored;
use levada_workflow::pack::{self, IGNORE_FILE, Pack};
use levada_workflow::{FILE_NAME, Workflow};

use crate::feedback::Tended;
use crate::ledger::State;
use crate::rollout::{Check, Rollout, retire};
use crate::{Controller, Error};
use levada_system::blocking;

/// How many versions of a workflow are kept, the active one included.
const KEPT_VERSIONS: usize = 10;
/// How often a deploy starts over because a node went down under it.
const ATTEMPTS: usize = 3;

impl Controller {
    /// Takes any tar of a workflow's folder. False if that is the active version already.
    pub async fn deploy(
        &self,
        name: &str,
        tar: impl AsRef<[u8]> + Send + 'static,
        check: Check,
    ) -> Result<bool, Error> {
        let scratch = self.packs_dir.clone();
        let (workflow, pack) = blocking(move || inspect(tar.as_ref(), &scratch)).await?;
        if workflow.name != name {
            return Err(Error::Invalid(format!(
                "{FILE_NAME} names it `{}`, not `{name}`",
                workflow.name
            )));
        }
        let mut tended = self.lock_for_change(name).await;
        let version = new_version(&workflow, pack.version(), None);
        if self.ledger.cluster().active(name).is_some_and(|active| active.version.id == version.id)
        {
            return Ok(false);
        }
        let deployed = {
            let _in_use = self.pack_use.read().await;
            let path = self.pack_path(&version.id);
            blocking(move || stored::replace(&path, &pack.into_bytes())).await?;
            self.switch(&mut tended, workflow, version, check, |_| {}).await
        };
        self.remove_unused_packs().await?;
        deployed.map(|()| true)
    }

    /// Deploys a folder that every agent can read where it lies.
    pub async fn deploy_in_place(&self, workflow: Workflow, folder: PathBuf) -> Result<(), Error> {
        let version =
            new_version(&workflow, pack::version_of(workflow.source.as_bytes()), Some(folder));
        let tended = self.tended(&workflow.name);
        self.switch(&mut *tended.lock().await, workflow, version, Check::Nothing, |_| {}).await
    }

    pub(crate) async fn roll_back(&self, name: &str) -> Result<(), Error> {
        let mut tended = self.lock_for_change(name).await;
        let versions = self.ledger.read(|state| state.versions.get(name).cloned()).await;
        let versions = versions.ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
        let [.., earlier, _] = &versions[..] else {
            return Err(Error::Conflict(format!("`{name}` has no earlier version")));
        };
        let version = Version { deployed_at: SystemTime::now(), ..earlier.clone() };
        let forget_both = |versions: &mut Vec<Version>| versions.truncate(versions.len() - 2);
        self.switch(&mut tended, compile(earlier).await?, version, Check::Handlers, forget_both)
            .await
    }

    /// Its runs that are under way end as usual.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        let mut tended = self.lock_for_change(name).await;
        let delete = |state: &mut State| {
            state.versions.remove(name).ok_or_else(|| Error::UnknownWorkflow(name.to_owned()))?;
            retire(&mut state.cluster, name);
            Ok(())
        };
        self.publish(delete).await?;
        tracing::info!("{name} is deleted");
        *tended = Tended::default();
        Ok(())
    }

    async fn switch(
        &self,
        tended: &mut Tended,
        workflow: Workflow,
        version: Version,
        check: Check,
        edit_history: impl Fn(&mut Vec<Version>),
    ) -> Result<(), Error> {
        let (workflow, measured) = (Arc::new(workflow), tended.measured.clone());
        let (known, reason) = match (&measured, Measurements::estimated(&workflow)) {
            (Some(_), _) => (measured.clone(), "planned from the runs of the version before"),
            (None, Some(estimated)) => {
                (Some(Arc::new(estimated)), "planned from the estimates of its steps")
            }
            (None, None) => (None, "no runs have been measured yet"),
        };
        for _ in 0..ATTEMPTS {
            let nodes = self.nodes_for(&workflow.name)?;
            let (graph, known) = (workflow.clone(), known.clone());
            let current = self.ledger.cluster().active(&workflow.name).cloned();
            // Most deploys change code and not the graph, so what is known of its steps carries over.
            let plan = blocking(move || match known {
                Some(known) => {
                    Partitioner::new(&graph, &known, &nodes).best(current.as_ref().map(|d| &d.plan))
                }
                None => Partitioner::new(&graph, &Measurements::default(), &nodes).by_hash(),
            });
            let rollout = Rollout {
                workflow: &workflow,
                version: version.clone(),
                plan: plan.await,
                reason: reason.to_owned(),
                check,
                measured: measured.as_deref(),
            };
            let record = |state: &mut State| {
                let versions = state.versions.entry(workflow.name.clone()).or_default();
                edit_history(versions);
                versions.push(version.clone());
                versions.drain(..versions.len().saturating_sub(KEPT_VERSIONS));
            };
            match self.roll_out(rollout, record).await {
                Err(Error::NodeLost) => self.mend(&workflow.name, tended).await,
                outcome => return outcome.inspect(|()| tended.begin_version(workflow.clone())),
            }
        }
        Err(Error::NodeLost)
    }

    pub(crate) async fn read_pack(&self, version: &str) -> io::Result<Vec<u8>> {
        hex::decode(version).map_err(io::Error::other)?;
        tokio::fs::read(self.pack_path(version)).await
    }

    /// Leaves them for another time while a deploy is under way.
    pub(crate) async fn remove_unused_packs(&self) -> Result<(), Error> {
        let Ok(_alone) = self.pack_use.try_write() else { return Ok(()) };
        let in_use = |State { cluster, versions, .. }: &State| {
            let deployed = cluster.deployments.iter().map(|deployment| &deployment.version);
            deployed
                .chain(versions.values().flatten())
                .map(|version| self.pack_path(&version.id))
                .collect()
        };
        let (in_use, dir): (Vec<PathBuf>, _) =
            (self.ledger.read(in_use).await, self.packs_dir.clone());
        let remove = move || {
            let paths =
                std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
            paths
                .filter(|path| path.is_file() && !in_use.contains(path))
                .try_for_each(std::fs::remove_file)
        };
        Ok(blocking(remove).await?)
    }

    fn pack_path(&self, version: &str) -> PathBuf {
        self.packs_dir.join(format!("{version}.tar"))
    }
}

pub(crate) async fn compile(version: &Version) -> Result<Workflow, Error> {
    let source = version.source.clone();
    blocking(move || Workflow::parse(&source, FILE_NAME.as_ref()))
        .await
        .map_err(|e| Error::Invalid(e.to_string()))
}

fn new_version(workflow: &Workflow, id: String, folder: Option<PathBuf>) -> Version {
    Version { id, source: workflow.source.as_str().into(), folder, deployed_at: SystemTime::now() }
}

/// Checks the folder as agents will have it.
fn inspect(tar: &[u8], scratch: &Path) -> Result<(Workflow, Pack), Error> {
    let pack = Pack::of_tar(tar).map_err(|error| {
        Error::Invalid(format!("not an uncompressed tar of a workflow's folder: {error}"))
    })?;
    std::fs::create_dir_all(scratch).map_err(stored::at("write", scratch))?;
    let folder = tempfile::tempdir_in(scratch).map_err(stored::at("write", scratch))?;
    Pack::unpack(tar, folder.path())?;
    let workflow = Workflow::load(folder.path()).map_err(|error| {
        let has_ignore_file = folder.path().join(IGNORE_FILE).exists();
        let note =
            has_ignore_file.then(|| format!("\n  note: this is without what {IGNORE_FILE} lists"));
        let text = error.to_string().replace(&format!("{}/", folder.path().display()), "");
        Error::Invalid(text + &note.unwrap_or_default())
    })?;
    Ok((workflow, pack))
}
