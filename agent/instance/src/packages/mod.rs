//! Installs a workflow's `requirements.txt`, once on this node for each content and interpreter.
//!
//! Workflows share what is installed, so nothing of a workflow but its requirements may shape it.
//! An install is the folder `KEY`. An empty file `KEY.VERSION` says that a version uses it.

mod installer;
mod requirements;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use levada_runtime::{Launch, Runtime};
use levada_system::{blocking, stored};
use levada_workflow::Function;
use parking_lot::Mutex;
use requirements::Requirements;

use crate::output::Printer;
use crate::version::LoadedVersion;

/// How long an install is kept that no version has claimed.
const MAX_UNCLAIMED_AGE: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct Packages {
    dir: PathBuf,
    /// A folder that the agents of `run` and `dev` share, where installs outlast their versions.
    cache: Option<PathBuf>,
    /// For each install's key, a lock that is held while it is made, claimed or removed.
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Packages {
    /// Opens the cache, and removes what installs and removals that were cut short have left.
    pub fn open(dir: PathBuf, cache: Option<PathBuf>) -> Self {
        for name in names(&dir).into_iter().filter(|name| name.starts_with('.')) {
            _ = fs::remove_dir_all(dir.join(name));
        }
        let cache = cache
            .filter(|cache| DirBuilder::new().recursive(true).mode(0o700).create(cache).is_ok());
        for path in
            cache.iter().flat_map(|cache| names(cache).into_iter().map(|name| cache.join(name)))
        {
            if is_stale(&path) {
                remove(&path);
            }
        }
        Self { dir, cache, locks: Mutex::default() }
    }

    /// Removes each install once no version that uses it is `wanted`. Blocks.
    pub fn remove_unused(&self, is_wanted: impl Fn(&str) -> bool) {
        let claims = |all: &[String], key: &str| {
            let versions = all.iter().filter_map(|name| name.strip_prefix(key)?.strip_prefix('.'));
            Vec::from_iter(versions.map(|version| (is_wanted(version), format!("{key}.{version}"))))
        };
        let all = names(&self.dir);
        for key in all.iter().filter(|name| !name.contains('.')) {
            let (install, seen) = (self.dir.join(key), claims(&all, key));
            if seen.iter().all(|(is_wanted, _)| *is_wanted)
                && (!seen.is_empty() || !is_stale(&install))
            {
                continue;
            }
            let lock = self.lock_for(key.clone());
            let Ok(_held) = lock.try_lock() else { continue };
            // A version may have claimed it before the lock was taken.
            let (kept, dropped): (Vec<_>, Vec<_>) =
                claims(&names(&self.dir), key).into_iter().partition(|(is_wanted, _)| *is_wanted);
            if kept.is_empty() {
                remove(&install);
            }
            dropped.iter().for_each(|(_, claim)| _ = fs::remove_file(self.dir.join(claim)));
        }
    }

    /// Returns where the requirements are installed, or None if the function needs none.
    pub(crate) async fn get(
        &self,
        runtime: &Runtime,
        version: &LoadedVersion,
        function: &Function,
        launch: &Launch,
        printer: impl Fn(&str) -> Printer,
    ) -> io::Result<Option<PathBuf>> {
        // A program's own image may have no Python.
        let runs_python = function.handler.is_some()
            || function.command.is_some() && function.program().starts_with("python");
        if !(runs_python || function.image.is_none()) || !Requirements::may_be_in(&version.folder) {
            return Ok(None);
        }
        let once = version.packages.lock().entry(function.image.clone()).or_default().clone();
        let install = || {
            tokio::time::timeout(
                function.start_timeout,
                self.find_or_install(runtime, version, launch, &printer),
            )
        };
        let too_slow =
            |_| io::Error::other("installing its packages took longer than `start_timeout`");
        once.get_or_try_init(|| async { install().await.map_err(too_slow)? }).await.cloned()
    }

    async fn find_or_install(
        &self,
        runtime: &Runtime,
        version: &LoadedVersion,
        launch: &Launch,
        printer: &impl Fn(&str) -> Printer,
    ) -> io::Result<Option<PathBuf>> {
        let folder = version.folder.clone();
        let requirements = blocking(move || Requirements::read(&folder)).await;
        let unreadable = |why| io::Error::other(format!("cannot read its requirements: {why}"));
        let Some(requirements) = requirements.map_err(unreadable)? else { return Ok(None) };
        let source = requirements.source();
        let interpreter = runtime.interpreter(launch).await.map_err(io::Error::other)?;
        let key = requirements.key(&interpreter, &version.id);
        // Under `run` a version's id says nothing of the folder's other files.
        let cache = self.cache.as_ref().filter(|_| !requirements.need_the_folder);
        let dir = cache.unwrap_or(&self.dir);
        let (installed, lock) = (dir.join(&key), self.lock_for(key));
        let _held = lock.lock().await;
        if !installed.exists() {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
            let scratch = made
                .and_then(|()| tempfile::tempdir_in(dir))
                .map_err(stored::at("write to", dir))?;
            let mut folder = version.folder.clone();
            if !requirements.need_the_folder {
                folder = scratch.path().join("folder");
                requirements.write_to(&folder)?;
            }
            tracing::info!("installing {source} of {}", version.workflow.name);
            let launch =
                installer::describe(runtime, launch, folder, scratch.path().join("instance")).await;
            let outcome = installer::run(runtime, &launch, printer(source)).await;
            let (made, installed) = (launch.tmp_dir().join("packages"), installed.clone());
            blocking(move || {
                // Removing what a failed install has left takes long too.
                let _scratch = scratch;
                outcome.and_then(|()| keep(&made, &installed))
            })
            .await?;
        }
        match cache {
            Some(_) => File::open(&installed)?.set_modified(SystemTime::now())?,
            None => _ = File::create(installed.with_extension(&version.id))?,
        }
        Ok(Some(installed))
    }

    fn lock_for(&self, key: String) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&lock));
        lock
    }
}

fn is_stale(install: &Path) -> bool {
    let age = || fs::metadata(install).ok()?.modified().ok()?.elapsed().ok();
    age() > Some(MAX_UNCLAIMED_AGE)
}

/// Renames the folder first, so that half of it is never taken for the whole.
fn remove(install: &Path) {
    let doomed = install.with_file_name(format!(".{}", levada_system::random_hex(8)));
    _ = fs::rename(install, &doomed).and_then(|()| fs::remove_dir_all(doomed));
}

fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Makes a finished install durable, and moves it into the cache.
fn keep(made: &Path, installed: &Path) -> io::Result<()> {
    // A package's build could have left a link to any folder of the host.
    if !fs::symlink_metadata(made)?.is_dir() {
        return Err(io::Error::other("the installer made no folder of packages"));
    }
    rustix::fs::syncfs(File::open(made)?)?;
    // Another agent may have made the same install meanwhile.
    fs::rename(made, installed).or_else(|error| installed.exists().then_some(()).ok_or(error))
}
