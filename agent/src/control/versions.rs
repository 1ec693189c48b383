//! Gets versions of workflows ready to run here: their code on disk, and their graphs compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_proto::cluster::{self, Cluster};
use levada_system::{blocking, stored};
use levada_workflow::pack::{self, Pack};
use levada_workflow::{FILE_NAME, Workflow};
use tokio::sync::{mpsc, oneshot};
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
    Failed { cause: String, at: Instant, is_final: bool },
}

type Request = (String, oneshot::Sender<Result<Arc<Version>, String>>);

/// For runs that are recovered or redriven, whose version may be deployed no longer.
#[derive(Clone)]
pub(crate) struct VersionsHandle(mpsc::UnboundedSender<Request>);

impl VersionsHandle {
    /// Waits out whatever may pass, such as a full disk.
    pub async fn load(&self, id: &str) -> Result<Arc<Version>, String> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send((id.to_owned(), reply));
        match answer.await {
            Ok(loaded) => loaded,
            // The agent is stopping, which must not fail the run.
            Err(_) => std::future::pending().await,
        }
    }
}

pub(crate) struct Versions {
    loader: Arc<Loader>,
    /// By id.
    loads: BTreeMap<String, Load>,
    tasks: JoinSet<(String, io::Result<Version>)>,
    last_number: u32,
    handle: VersionsHandle,
    requests: mpsc::UnboundedReceiver<Request>,
    asked: Vec<Request>,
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
        let (handle, requests) = mpsc::unbounded_channel();
        let (handle, asked) = (VersionsHandle(handle), Vec::new());
        Self {
            loader,
            loads: BTreeMap::new(),
            tasks: JoinSet::new(),
            last_number: 0,
            handle,
            requests,
            asked,
        }
    }

    pub fn handle(&self) -> VersionsHandle {
        self.handle.clone()
    }

    /// Begins to load it, if that is yet to be done. One that is not deployed is known by its pack alone.
    pub(super) fn get(&mut self, id: &str, deployed: Option<&cluster::Version>) -> Load {
        let load = self.loads.entry(id.to_owned()).or_insert_with(|| {
            self.last_number += 1;
            let (loader, id, deployed, number) =
                (self.loader.clone(), id.to_owned(), deployed.cloned(), self.last_number);
            self.tasks.spawn(async move { (id.clone(), loader.load(id, deployed, number).await) });
            Load::UnderWay
        });
        load.clone()
    }

    /// Returns when a load has ended, or one is asked for.
    pub(super) async fn progress(&mut self) {
        let (id, loaded) = tokio::select! {
            Some(Ok(ended)) = self.tasks.join_next() => ended,
            _ = self.requests.recv_many(&mut self.asked, usize::MAX) => return,
        };
        let failed = |error: io::Error| {
            tracing::error!("cannot load version {id}: {error}");
            let is_final = error.kind() == io::ErrorKind::InvalidData;
            Load::Failed { cause: error.to_string(), at: Instant::now(), is_final }
        };
        let load = loaded.map(Arc::new).map_or_else(failed, Load::Done);
        self.loads.insert(id, load);
    }

    /// Answers the handle's requests, as far as it can.
    pub(super) fn answer(&mut self) {
        for (id, reply) in
            std::mem::take(&mut self.asked).into_iter().filter(|(_, reply)| !reply.is_closed())
        {
            match self.get(&id, None) {
                Load::Done(version) => _ = reply.send(Ok(version)),
                Load::Failed { cause, is_final: true, .. } => _ = reply.send(Err(cause)),
                _ => self.asked.push((id, reply)),
            }
        }
    }

    /// Removes what nothing uses any more, and lets failed loads be tried again. Runs that are
    /// kept may yet need the packs of `pinned`.
    pub(super) async fn tidy(&mut self, cluster: &Cluster, pinned: BTreeSet<Arc<str>>) {
        self.loads.retain(|id, load| {
            let is_deployed =
                cluster.deployments.iter().any(|deployment| deployment.version.id == *id);
            match load {
                Load::UnderWay => true,
                Load::Done(version) => is_deployed || Arc::strong_count(version) > 1,
                Load::Failed { at, .. } => is_deployed && at.elapsed() < RETRY_DELAY,
            }
        });
        let deployed = cluster.deployments.iter().map(|deployment| &deployment.version.id);
        let (wanted, loader): (Vec<String>, _) =
            (self.loads.keys().chain(deployed).cloned().collect(), self.loader.clone());
        let is_loading = !self.tasks.is_empty();
        blocking(move || {
            let entries = [&loader.packs_dir, &loader.folders_dir].map(std::fs::read_dir);
            for path in entries.into_iter().flatten().flatten().flatten().map(|entry| entry.path())
            {
                let name = path.file_stem().and_then(|name| name.to_str()).unwrap_or_default();
                // A hidden file is a pack that is being written.
                let is_pinned = path.starts_with(&loader.packs_dir) && pinned.contains(name);
                if !(wanted.iter().any(|id| id == name)
                    || is_pinned
                    || is_loading && name.starts_with('.'))
                {
                    _ = std::fs::remove_dir_all(&path).or_else(|_| std::fs::remove_file(&path));
                }
            }
        })
        .await;
    }
}

impl Loader {
    async fn load(
        &self,
        id: String,
        deployed: Option<cluster::Version>,
        number: u32,
    ) -> io::Result<Version> {
        let (source, folder) =
            deployed.map_or((None, None), |version| (Some(version.source), version.folder));
        let own_folder = self.folders_dir.join(&id);
        let folder = match folder {
            Some(folder) => {
                self.site.runtime.stage(&folder, &own_folder).await.map_err(io::Error::other)?
            }
            None => {
                let pack = self.pack(&id).await?;
                blocking(move || Pack::unpack(&pack, &own_folder).map(|()| own_folder)).await?
            }
        };
        let file = folder.join(FILE_NAME);
        let compile = move || {
            let source =
                source.map_or_else(|| std::fs::read_to_string(file).map(Into::into), Ok)?;
            Workflow::parse(&source, FILE_NAME.as_ref())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
        };
        let workflow = Arc::new(blocking(compile).await?);
        let (buffers, meters) = (self.store.new_pool(), Meters::new(&self.metrics, &workflow));
        let footprints = workflow.functions.iter().map(|_| Default::default()).collect();
        Ok(Version {
            number,
            id,
            workflow,
            folder,
            buffers,
            meters,
            footprints,
            packages: Default::default(),
        })
    }

    /// From the disk, or if it is missing or damaged there, from the controller.
    async fn pack(&self, id: &str) -> io::Result<Vec<u8>> {
        let (path, id) = (self.packs_dir.join(format!("{id}.tar")), id.to_owned());
        let read = |path: &Path, id: &str| {
            std::fs::read(path).ok().filter(|pack| pack::version_of(pack) == id)
        };
        let (kept, path, id) = blocking(move || (read(&path, &id), path, id)).await;
        if let Some(pack) = kept {
            return Ok(pack);
        }
        let pack = self.controller.fetch_pack(&id).await?;
        self.metrics.packs_fetched.inc();
        blocking(move || {
            if pack::version_of(&pack) != id {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "the controller's copy of its code is missing or damaged",
                ));
            }
            stored::replace(&path, &pack).map(|()| pack)
        })
        .await
    }
}
