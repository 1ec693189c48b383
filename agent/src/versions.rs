//! Gets versions of workflows ready to run here: their code on disk, and their graphs compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_instance::{InstanceContext, LoadedVersion};
use levada_memory::FunctionMemory;
use levada_proto::cluster::{self, Cluster};
use levada_store::Store;
use levada_system::blocking;
use levada_workflow::pack::{self, Pack};
use levada_workflow::{FILE_NAME, Overrides, Workflow};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::images::ImageKeeper;
use crate::observe::Metrics;
use crate::packs::Packs;
use crate::version::Version;

const RETRY_DELAY: Duration = Duration::from_secs(5);

/// How far the loading of a version has got.
pub(crate) enum Load<V = Version> {
    UnderWay,
    Done(Arc<V>),
    Failed { cause: String, at: Instant, is_final: bool },
}

impl<V> Clone for Load<V> {
    fn clone(&self) -> Self {
        match self {
            Self::UnderWay => Self::UnderWay,
            Self::Done(version) => Self::Done(version.clone()),
            Self::Failed { cause, at, is_final } => {
                Self::Failed { cause: cause.clone(), at: *at, is_final: *is_final }
            }
        }
    }
}

type Request = (String, oneshot::Sender<Result<Arc<Version>, String>>);

/// Loads versions for runs that are recovered or redriven, whose version may be deployed no longer.
#[derive(Clone)]
pub(crate) struct VersionsHandle(mpsc::UnboundedSender<Request>);

impl VersionsHandle {
    /// Loads a version. It waits out trouble that may pass, such as a full disk.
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
    images: ImageKeeper,
    /// The state of each version's load, by the version's id.
    loads: BTreeMap<String, Load>,
    tasks: JoinSet<(String, io::Result<Version>)>,
    last_number: u32,
    handle: VersionsHandle,
    requests: mpsc::UnboundedReceiver<Request>,
    asked: Vec<Request>,
}

/// What it takes to load a version.
pub(crate) struct Loader {
    pub instances: Arc<InstanceContext>,
    pub store: Store,
    pub metrics: Arc<Metrics>,
    pub packs: Arc<Packs>,
    /// The folder of unpacked versions. Functions may have written to them, so each start makes
    /// them afresh.
    pub folders_dir: PathBuf,
}

impl Versions {
    pub fn new(loader: Loader) -> Self {
        let loader = Arc::new(loader);
        let (handle, requests) = mpsc::unbounded_channel();
        let (handle, asked) = (VersionsHandle(handle), Vec::new());
        Self {
            images: ImageKeeper::start(loader.instances.runtime.clone()),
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

    pub fn packs(&self) -> Arc<Packs> {
        self.loader.packs.clone()
    }

    pub fn loaded(&self) -> impl Iterator<Item = &Arc<Version>> {
        self.loads
            .values()
            .filter_map(|load| if let Load::Done(it) = load { Some(it) } else { None })
    }

    /// Returns the state of a version's load, and begins the load if there is none. A version that
    /// is not deployed is known by its pack alone.
    pub fn get(&mut self, id: &str, deployed: Option<&cluster::Version>) -> Load {
        let load = self.loads.entry(id.to_owned()).or_insert_with(|| {
            self.last_number += 1;
            let (loader, id, deployed, number) =
                (self.loader.clone(), id.to_owned(), deployed.cloned(), self.last_number);
            self.tasks.spawn(async move { (id.clone(), loader.load(id, deployed, number).await) });
            Load::UnderWay
        });
        load.clone()
    }

    /// Waits until a load ends, or one is requested.
    pub async fn progress(&mut self) {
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
    pub fn answer_requests(&mut self) {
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
    /// kept may yet need the packs of `pinned`. Returns the sizes of those that stay for no other
    /// reason.
    pub async fn remove_unused(
        &mut self,
        cluster: &Cluster,
        pinned: BTreeSet<Arc<str>>,
    ) -> BTreeMap<Arc<str>, u64> {
        let unused = self.loads.extract_if(.., |id, load| {
            let is_deployed =
                cluster.deployments.iter().any(|deployment| deployment.version.id == *id);
            match load {
                Load::UnderWay => false,
                Load::Done(version) => {
                    let is_held =
                        Arc::strong_count(version) + Arc::strong_count(&version.loaded) > 2;
                    !is_deployed && !is_held
                }
                Load::Failed { at, .. } => !is_deployed || at.elapsed() >= RETRY_DELAY,
            }
        });
        let unused: Vec<_> = unused.collect();
        if !unused.is_empty() {
            self.images.invalidate();
        }
        let deployed = cluster.deployments.iter().map(|deployment| &deployment.version.id);
        let (wanted, loader): (Vec<String>, _) =
            (self.loads.keys().chain(deployed).cloned().collect(), self.loader.clone());
        let is_loading = !self.tasks.is_empty();
        // The images of a version that is loading are not known yet.
        if !is_loading {
            let loaded = self.loaded().flat_map(|version| version.loaded.images.values());
            let images = loaded.chain(&cluster.kept_images).cloned().collect();
            self.images.keep_only(images);
        }
        blocking(move || {
            // A large graph takes long to free.
            drop(unused);
            loader.metrics.forget_unloaded();
            loader
                .instances
                .packages
                .remove_unused(|version| wanted.iter().any(|id| id == version));
            let entries = [&loader.packs.dir, &loader.folders_dir].map(std::fs::read_dir);
            let mut sizes = BTreeMap::new();
            for path in entries.into_iter().flatten().flatten().flatten().map(|entry| entry.path())
            {
                let name = path.file_stem().and_then(|name| name.to_str()).unwrap_or_default();
                // A hidden file is a pack that is being written.
                if wanted.iter().any(|id| id == name) || is_loading && name.starts_with('.') {
                    continue;
                }
                match pinned.get(name).filter(|_| path.starts_with(&loader.packs.dir)) {
                    Some(id) => sizes.extend(path.metadata().map(|pack| (id.clone(), pack.len()))),
                    None => {
                        _ = std::fs::remove_dir_all(&path).or_else(|_| std::fs::remove_file(&path))
                    }
                }
            }
            sizes
        })
        .await
    }
}

impl Loader {
    async fn load(
        &self,
        id: String,
        deployed: Option<cluster::Version>,
        number: u32,
    ) -> io::Result<Version> {
        let own_folder = self.folders_dir.join(&id);
        let (source, folder) = match deployed.and_then(|version| version.folder) {
            // The folder's `levada.yaml` may have been edited since, and every agent must compile
            // the same graph.
            Some(folder) => {
                let source = self.packs.controller.fetch_pack(&id).await?;
                let staged = self.instances.runtime.stage(&folder, &own_folder).await;
                (Some(source), staged.map_err(io::Error::other)?)
            }
            None => {
                let pack = self.packs.get(&id).await?;
                let unpack = move || Pack::unpack(&pack, &own_folder).map(|()| own_folder);
                (None, blocking(unpack).await?)
            }
        };
        let (file, is_unpacked, unpacked) =
            (folder.join(FILE_NAME), source.is_none(), folder.clone());
        let read =
            move || io::Result::Ok((pack::pinned_images(&unpacked)?, Overrides::read(&unpacked)?));
        let (images, overrides) = match is_unpacked {
            true => blocking(read).await?,
            false => Default::default(),
        };
        let compile = move || {
            let source = source.map_or_else(|| std::fs::read(file), Ok)?;
            Workflow::parse(str::from_utf8(&source).map_err(io::Error::other)?, FILE_NAME.as_ref())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
        };
        let mut workflow = blocking(compile).await?;
        overrides.apply_to(&mut workflow);
        let workflow = Arc::new(workflow);
        let (all_metrics, counted) = (self.metrics.clone(), workflow.clone());
        let metrics = blocking(move || all_metrics.add_version(&counted)).await;
        let memory = workflow.functions.iter().enumerate().map(|(index, function)| {
            FunctionMemory::new(function.memory_bytes, Box::new(metrics.memory_gauges(index)))
        });
        let loaded = Arc::new(LoadedVersion {
            id,
            workflow: workflow.clone(),
            folder,
            is_unpacked,
            images,
            buffers: self.store.new_pool(),
            memory: memory.collect(),
            note_waiting: Box::new(metrics.waiting_gauges()),
            packages: Default::default(),
        });
        Ok(Version { number, workflow, loaded, metrics })
    }
}
