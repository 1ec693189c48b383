//! The packs of workflow versions on disk, and the graphs that are compiled from them.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use levada_database::{Client, packs};
use levada_system::{LARGE_BYTES, blocking, stored};
use levada_workflow::pack::{self, IGNORE_FILE, Pack};
use levada_workflow::{FILE_NAME, Overrides, Workflow};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::io::{AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{RwLock, RwLockReadGuard, Semaphore, SemaphorePermit};

use crate::error::Error;

/// How many large workflows are compiled at once. Each may take hundreds of megabytes.
const LARGE_COMPILES: usize = 2;
const SCRATCH_PREFIX: &str = ".tmp";
const CHUNK_BYTES: usize = 256 << 10;

pub(crate) struct Packs {
    dir: PathBuf,
    /// With a database, that has every pack, and the folder only copies.
    database: Option<Client>,
    /// A lock that is held for reading while a pack is on disk but not yet in the state.
    adding: RwLock<()>,
    /// The `levada.yaml` of each version that has a folder instead of a pack.
    sources: Mutex<HashMap<String, Arc<str>>>,
    /// The compiled workflows that are in use, by version.
    compiled: Mutex<HashMap<String, Weak<Workflow>>>,
    large_compiles: Semaphore,
}

/// A workflow's folder that has been checked, but not yet stored.
pub(crate) struct Upload {
    pub workflow: Arc<Workflow>,
    pub pack: Pack,
}

impl Packs {
    pub fn open(dir: PathBuf, database: Option<Client>) -> io::Result<Self> {
        // Create the folder now, so that a backup always finds it.
        fs::create_dir_all(&dir).map_err(stored::at("create", &dir))?;
        for entry in fs::read_dir(&dir)?.flatten() {
            // A crash during a deploy leaves its scratch folder behind.
            if entry.file_name().to_string_lossy().starts_with(SCRATCH_PREFIX) {
                _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(Self {
            dir,
            database,
            adding: RwLock::default(),
            sources: Mutex::default(),
            compiled: Mutex::default(),
            large_compiles: Semaphore::new(LARGE_COMPILES),
        })
    }

    /// Packs and compiles any tar of a workflow's folder.
    pub async fn check(&self, tar: impl AsRef<[u8]> + Send + 'static) -> Result<Upload, Error> {
        let (_permit, scratch) = (self.permit(tar.as_ref().len()).await, self.dir.clone());
        let (mut workflow, pack) = blocking(move || check(tar.as_ref(), &scratch)).await?;
        // It is not shared by its id, which is too short to vouch for what the caller will check.
        workflow.source = String::new();
        Ok(Upload { workflow: Arc::new(workflow), pack })
    }

    /// Writes a pack to disk. It is safe from `remove_unused` until the guard is dropped.
    pub async fn add(&self, version: &str, pack: Pack) -> io::Result<RwLockReadGuard<'_, ()>> {
        let (guard, path) = (self.adding.read().await, self.path(version));
        let pack = pack.into_bytes();
        if let Some(client) = &self.database {
            packs::put(client, version, &pack).await?;
        }
        blocking(move || stored::replace(&path, &pack)).await?;
        Ok(guard)
    }

    /// Keeps the `levada.yaml` of a version that has no pack. Returns its id and the workflow.
    pub async fn add_source(&self, mut workflow: Workflow) -> (String, Arc<Workflow>) {
        let source = std::mem::take(&mut workflow.source);
        let (version, source) =
            blocking(move || (pack::version_of(source.as_bytes()), source.into())).await;
        self.sources.lock().insert(version.clone(), source);
        let workflow = self.share(&version, workflow);
        (version, workflow)
    }

    /// Returns a version's workflow, and compiles it unless it is in use already.
    pub async fn workflow(&self, version: &str) -> Result<Arc<Workflow>, Error> {
        let in_use = || self.compiled.lock().get(version).and_then(Weak::upgrade);
        if let Some(workflow) = in_use() {
            return Ok(workflow);
        }
        self.fetch(version).await?;
        let (kept, path) = (self.sources.lock().get(version).cloned(), self.path(version));
        let read = move || read_source(&path).map_err(stored::at("read", &path));
        let (source, overrides) = match kept {
            Some(source) => (source.to_string(), Overrides::default()),
            None => blocking(read).await?,
        };
        let _permit = self.permit(source.len()).await;
        if let Some(workflow) = in_use() {
            return Ok(workflow);
        }
        let compiled = blocking(move || Workflow::parse(&source, FILE_NAME.as_ref())).await;
        let mut workflow = compiled.map_err(|error| Error::Invalid(error.to_string()))?;
        overrides.apply_to(&mut workflow);
        Ok(self.share(version, workflow))
    }

    /// Writes a version's pack to an agent, or its `levada.yaml` if it has no pack.
    pub async fn send(&self, version: &str, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let source = self.sources.lock().get(version).cloned();
        if let Some(source) = source {
            return to.write_all(source.as_bytes()).await;
        }
        hex::decode(version).map_err(io::Error::other)?;
        self.fetch(version).await?;
        let file = tokio::fs::File::open(self.path(version)).await?;
        tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK_BYTES, file), to).await.map(drop)
    }

    /// Removes every pack whose version is not `in_use`. Does nothing while a pack is being added.
    pub async fn remove_unused(
        &self,
        in_use: impl Future<Output = BTreeSet<String>>,
    ) -> io::Result<()> {
        let Ok(_alone) = self.adding.try_write() else { return Ok(()) };
        let in_use: BTreeSet<PathBuf> = in_use.await.iter().map(|id| self.path(id)).collect();
        let dir = self.dir.clone();
        blocking(move || {
            let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
            paths
                .filter(|path| path.is_file() && !in_use.contains(path))
                .try_for_each(fs::remove_file)
        })
        .await
    }

    /// Copies a pack from the database, unless the folder has it.
    async fn fetch(&self, version: &str) -> io::Result<()> {
        let (path, id) = (self.path(version), version.to_owned());
        let Some(client) = self.database.as_ref().filter(|_| !path.exists()) else { return Ok(()) };
        let _adding = self.adding.read().await;
        let pack = packs::get(client, version).await?;
        let copy = move || {
            let whole = pack.filter(|pack| pack::version_of(pack) == id);
            whole.map_or(Ok(()), |pack| stored::replace(&path, &pack))
        };
        blocking(copy).await
    }

    /// Returns the one shared copy of a version's workflow. It lacks its text, which planning does
    /// not need.
    fn share(&self, version: &str, mut workflow: Workflow) -> Arc<Workflow> {
        let mut compiled = self.compiled.lock();
        compiled.retain(|_, workflow| workflow.strong_count() > 0);
        compiled.get(version).and_then(Weak::upgrade).unwrap_or_else(|| {
            workflow.source = String::new();
            let workflow = Arc::new(workflow);
            compiled.insert(version.to_owned(), Arc::downgrade(&workflow));
            workflow
        })
    }

    /// Waits until that many bytes may be compiled. A small workflow never waits.
    async fn permit(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if bytes as u64 <= LARGE_BYTES { None } else { self.large_compiles.acquire().await.ok() }
    }

    fn path(&self, version: &str) -> PathBuf {
        self.dir.join(format!("{version}.tar"))
    }
}

/// Reads `levada.yaml` and its overrides from a pack, and skips its other files.
fn read_source(pack: &Path) -> io::Result<(String, Overrides)> {
    let mut overrides = Overrides::default();
    for entry in tar::Archive::new(File::open(pack)?).entries_with_seek()? {
        let entry = entry?;
        // A pack is in the order of its names, so the overrides come first.
        if *entry.path_bytes() == *Overrides::FILE.as_bytes() {
            overrides = Overrides::parse(io::read_to_string(entry)?.as_bytes())?;
        } else if *entry.path_bytes() == *FILE_NAME.as_bytes() {
            return Ok((io::read_to_string(entry)?, overrides));
        }
    }
    Err(io::Error::other(format!("it has no {FILE_NAME}")))
}

/// Checks the folder as agents will have it. Returns its workflow and pack.
fn check(tar: &[u8], scratch: &Path) -> Result<(Workflow, Pack), Error> {
    let pack = Pack::of_tar(tar).map_err(|error| {
        Error::Invalid(format!("not an uncompressed tar of a workflow's folder: {error}"))
    })?;
    fs::create_dir_all(scratch).map_err(stored::at("write", scratch))?;
    let folder =
        TempDir::with_prefix_in(SCRATCH_PREFIX, scratch).map_err(stored::at("write", scratch))?;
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
