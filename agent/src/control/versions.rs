//! Gets versions of workflows ready to run here: their code on disk, and their graphs compiled.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_proto::cluster::{self, Cluster};
use levada_proto::{aside, stored};
use levada_workflow::pack::{self, Pack};
use levada_workflow::{FILE_NAME, Workflow};
use tokio::task::JoinSet;

use super::ControllerHandle;
use crate::catalog::Version;
use crate::instances::Site;
use crate::metrics::{Meters, Metrics};
use crate::store::Store;

const RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) enum Load {
    UnderWay,
    Done(Arc<Version>),
    Failed(String, Instant),
}

pub(crate) struct Versions {
    loader: Arc<Loader>,
    /// By id.
    loads: BTreeMap<String, Load>,
    tasks: JoinSet<(String, io::Result<Version>)>,
    last_number: u32,
}

struct Loader {
    site: Arc<Site>,
    store: Arc<Store>,
    metrics: Arc<Metrics>,
    controller: ControllerHandle,
    /// Outlives this process.
    packs_dir: PathBuf,
    /// Functions may have written to these, so they are made afresh at each start.
    folders_dir: PathBuf,
}

impl Versions {
    pub fn new(
        site: Arc<Site>,
        store: Arc<Store>,
        metrics: Arc<Metrics>,
        controller: ControllerHandle,
        [packs_dir, folders_dir]: [PathBuf; 2],
    ) -> Self {
        let loader = Arc::new(Loader { site, store, metrics, controller, packs_dir, folders_dir });
        Self { loader, loads: BTreeMap::new(), tasks: JoinSet::new(), last_number: 0 }
    }

    /// Begins to load it, if that is yet to be done.
    pub(super) fn get(&mut self, version: &cluster::Version) -> Load {
        let load = self.loads.entry(version.id.clone()).or_insert_with(|| {
            self.last_number += 1;
            let (loader, version, number) =
                (self.loader.clone(), version.clone(), self.last_number);
            self.tasks
                .spawn(async move { (version.id.clone(), loader.load(version, number).await) });
            Load::UnderWay
        });
        load.clone()
    }

    /// Returns when a load has ended.
    pub(super) async fn progress(&mut self) {
        let Some(Ok((id, loaded))) = self.tasks.join_next().await else {
            return std::future::pending().await;
        };
        let load = loaded.map(Arc::new).map_or_else(
            |error| {
                tracing::error!("cannot load version {id}: {error}");
                Load::Failed(error.to_string(), Instant::now())
            },
            Load::Done,
        );
        self.loads.insert(id, load);
    }

    /// Removes what nothing uses any more, and lets failed loads be tried again.
    pub(super) async fn tidy(&mut self, cluster: &Cluster) {
        self.loads.retain(|id, load| {
            let is_deployed =
                cluster.deployments.iter().any(|deployment| deployment.version.id == *id);
            match load {
                Load::UnderWay => true,
                Load::Done(version) => is_deployed || Arc::strong_count(version) > 1,
                Load::Failed(_, at) => is_deployed && at.elapsed() < RETRY_DELAY,
            }
        });
        let deployed = cluster.deployments.iter().map(|deployment| &deployment.version.id);
        let (wanted, loader): (Vec<String>, _) =
            (self.loads.keys().chain(deployed).cloned().collect(), self.loader.clone());
        let is_loading = !self.tasks.is_empty();
        aside(move || {
            let entries = [&loader.packs_dir, &loader.folders_dir].map(std::fs::read_dir);
            for path in entries.into_iter().flatten().flatten().flatten().map(|entry| entry.path())
            {
                let name = path.file_stem().and_then(|name| name.to_str()).unwrap_or_default();
                // A hidden file is a pack that is being written.
                if !(wanted.iter().any(|id| id == name) || is_loading && name.starts_with('.')) {
                    _ = std::fs::remove_dir_all(&path).or_else(|_| std::fs::remove_file(&path));
                }
            }
        })
        .await;
    }
}

impl Loader {
    async fn load(&self, version: cluster::Version, number: u32) -> io::Result<Version> {
        let cluster::Version { id, source, folder, .. } = version;
        let workflow = aside(move || Workflow::parse(&source, FILE_NAME.as_ref())).await;
        let workflow = Arc::new(workflow.map_err(io::Error::other)?);
        let own_folder = self.folders_dir.join(&id);
        let folder = match folder {
            Some(folder) => {
                self.site.runtime.stage(&folder, &own_folder).await.map_err(io::Error::other)?
            }
            None => {
                let pack = self.pack(&id).await?;
                aside(move || Pack::unpack(&pack, &own_folder).map(|()| own_folder)).await?
            }
        };
        let (buffers, meters) = (self.store.new_pool(), Meters::new(&self.metrics, &workflow));
        let footprints = workflow.functions.iter().map(|_| Default::default()).collect();
        Ok(Version { number, id, workflow, folder, buffers, meters, footprints })
    }

    /// From the disk, or if it is missing or damaged there, from the controller.
    async fn pack(&self, id: &str) -> io::Result<Vec<u8>> {
        let (path, id) = (self.packs_dir.join(format!("{id}.tar")), id.to_owned());
        let read = |path: &Path, id: &str| {
            std::fs::read(path).ok().filter(|pack| pack::version_of(pack) == id)
        };
        let (kept, path, id) = aside(move || (read(&path, &id), path, id)).await;
        if let Some(pack) = kept {
            return Ok(pack);
        }
        let pack = self.controller.fetch_pack(&id).await?;
        self.metrics.packs_fetched.inc();
        aside(move || {
            if pack::version_of(&pack) != id {
                return Err(io::Error::other(
                    "the controller's copy of its code is missing or damaged",
                ));
            }
            stored::replace(&path, &pack).map(|()| pack)
        })
        .await
    }
}
