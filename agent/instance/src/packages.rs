//! Installs a workflow's `requirements.txt`, once on this node for each content and interpreter.
//!
//! Workflows share what is installed, so nothing of a workflow but that file may shape it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use levada_runtime::{Exit, Kind, Launch, Program, Runtime, ask_python, find_on_path};
use levada_system::{blocking, stored};
use levada_workflow::Function;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::output::{Output, Printer};
use crate::version::LoadedVersion;

const FILE: &str = "requirements.txt";
const INSTALLER_BYTES: u64 = 4 << 30;
const MAX_UNUSED_AGE: Duration = Duration::from_secs(30 * 24 * 3600);

/// The prefixes of the node's variables that say where packages come from. `SETTING_FILES` lists
/// the files that do.
const SETTINGS: [&str; 6] = ["PIP_", "UV_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];
const SETTING_FILES: [&str; 3] =
    ["/etc/pip.conf", "/etc/uv/uv.toml", "/etc/ssl/certs/ca-certificates.crt"];

pub struct Packages {
    dir: PathBuf,
    /// For each install's key, a lock that is held during the install.
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Packages {
    /// Opens the cache, and removes what has long been unused and installs that were cut short.
    pub fn open(dir: PathBuf) -> Self {
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            let age = entry
                .metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            if entry.file_name().to_string_lossy().starts_with('.') || age > Some(MAX_UNUSED_AGE) {
                // The folder is renamed first, so that half of it is never taken for the whole.
                let doomed = dir.join(format!(".{}", levada_system::random_hex(8)));
                _ = fs::rename(entry.path(), &doomed).and_then(|()| fs::remove_dir_all(doomed));
            }
        }
        Self { dir, locks: Mutex::default() }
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
        if !(runs_python || function.image.is_none()) || !version.folder.join(FILE).is_file() {
            return Ok(None);
        }
        let once = version.packages.lock().entry(function.image.clone()).or_default().clone();
        let install = || {
            tokio::time::timeout(
                function.start_timeout,
                self.find_or_install(runtime, version, launch, printer(FILE)),
            )
        };
        let too_slow =
            |_| io::Error::other(format!("installing {FILE} took longer than `start_timeout`"));
        once.get_or_try_init(|| async { install().await.map_err(too_slow)? })
            .await
            .cloned()
            .map(Some)
    }

    async fn find_or_install(
        &self,
        runtime: &Runtime,
        version: &LoadedVersion,
        launch: &Launch,
        printer: Printer,
    ) -> io::Result<PathBuf> {
        let requirements = tokio::fs::read(version.folder.join(FILE))
            .await
            .map_err(stored::at("read", FILE.as_ref()))?;
        let own = names_files(&String::from_utf8_lossy(&requirements)).then_some(&*version.id);
        let interpreter = runtime.interpreter(launch).await.map_err(io::Error::other)?;
        let key = Sha256::new_with_prefix(format!("{interpreter}\n{own:?}\n"))
            .chain_update(&requirements)
            .finalize();
        let key = hex::encode(&key[..16]);
        let (installed, lock) = (self.dir.join(&key), self.lock_for(key));
        let _held = lock.lock().await;
        if !installed.exists() {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.dir);
            let scratch = made
                .and_then(|()| tempfile::tempdir_in(&self.dir))
                .map_err(stored::at("write to", &self.dir))?;
            let folder = own.map_or_else(
                || folder_of(&requirements, scratch.path()),
                |_| Ok(version.folder.clone()),
            )?;
            tracing::info!("installing {FILE} of {}", version.workflow.name);
            let launch = installer(runtime, launch, folder, scratch.path().join("instance")).await;
            let outcome = run(runtime, &launch, printer).await;
            let (made, installed) = (launch.tmp_dir().join("packages"), installed.clone());
            blocking(move || {
                // Removing what a failed install has left takes long too.
                let _scratch = scratch;
                outcome.and_then(|()| keep(&made, &installed))
            })
            .await?;
        }
        File::open(&installed)?.set_modified(SystemTime::now())?;
        Ok(installed)
    }

    fn lock_for(&self, key: String) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key, Arc::downgrade(&lock));
        lock
    }
}

/// Returns true if the requirements may name other files of the folder. It errs towards yes.
fn names_files(requirements: &str) -> bool {
    let lines = requirements.lines().map(|line| line.split('#').next().unwrap_or_default());
    lines.flat_map(str::split_whitespace).map(|word| word.trim_start_matches('\u{feff}')).any(
        |word| {
            [
                "-r",
                "-c",
                "-e",
                "-f",
                "--requirement",
                "--constraint",
                "--editable",
                "--find-links",
                ".",
            ]
            .iter()
            .any(|start| word.starts_with(start))
                || word.contains("file:")
                || !word.contains("://")
                    && (word.contains(['/', '\0'])
                        || [".whl", ".zip", ".gz"].iter().any(|end| word.ends_with(end)))
        },
    )
}

fn folder_of(requirements: &[u8], scratch: &Path) -> io::Result<PathBuf> {
    let folder = scratch.join("folder");
    fs::create_dir(&folder)?;
    fs::write(folder.join(FILE), requirements)?;
    fs::set_permissions(folder.join(FILE), Permissions::from_mode(0o644))?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).map(|()| folder)
}

async fn installer(
    runtime: &Runtime,
    function: &Launch,
    folder: PathBuf,
    instance_dir: PathBuf,
) -> Launch {
    let mut launch = Launch {
        name: "install".into(),
        program: Program::Python("install.py"),
        folder,
        instance_dir,
        env: Vec::new(),
        mounts: Vec::new(),
        has_pipes: false,
        memory_bytes: INSTALLER_BYTES,
        cpu: 1.0,
        ..function.clone()
    };
    if runtime.kind() == Kind::Containerd {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let is_setting = |name: &str| {
            !name.contains("CACHE")
                && SETTINGS.iter().any(|start| name.to_uppercase().starts_with(start))
        };
        launch.env = variables.filter(|(name, _)| is_setting(name)).collect();
        let named = launch
            .env
            .iter()
            .map(|(_, value)| value.as_str())
            .chain(SETTING_FILES)
            .map(PathBuf::from);
        let mut files: Vec<PathBuf> =
            named.filter(|path| path.is_absolute() && path.exists()).collect();
        files.sort();
        files.dedup_by(|later, earlier| later.starts_with(earlier));
        let pip = ask_python("import os, pip; print(os.path.dirname(pip.__file__))").await.ok();
        let tools = [
            (find_on_path("uv"), "/levada/tools/uv"),
            (pip.map(PathBuf::from), "/levada/tools/pip"),
        ];
        let tools = tools.into_iter().filter_map(|(from, at)| Some((from?, at.into())));
        launch.mounts = files.into_iter().map(|path| (path.clone(), path)).chain(tools).collect();
    }
    launch
}

async fn run(runtime: &Runtime, launch: &Launch, printer: Printer) -> io::Result<()> {
    let (mut sandbox, pipe) = runtime.start(launch).await.map_err(io::Error::other)?;
    let mut output = Output::forward(pipe, printer);
    // A task waits, so that the installer is removed even if the caller gives up.
    let (wanted, given_up) = tokio::sync::oneshot::channel::<()>();
    let installing = tokio::spawn(async move {
        let exit = tokio::select! {
            exit = sandbox.exited() => exit,
            _ = given_up => Exit::Unknown,
        };
        sandbox.remove().await;
        exit
    });
    let exit = installing.await?;
    drop(wanted);
    output.finish().await;
    let said = output.tail().unwrap_or_default();
    let failed =
        || io::Error::other(format!("the installer of {FILE} {exit}:\n{}", said.trim_end()));
    (exit == Exit::Code(0)).then_some(()).ok_or_else(failed)
}

/// Makes a finished install durable, and moves it into the cache.
fn keep(made: &Path, installed: &Path) -> io::Result<()> {
    // A package's build could have left a link to any folder of the host.
    if !fs::symlink_metadata(made)?.is_dir() {
        return Err(io::Error::other("the installer made no folder of packages"));
    }
    rustix::fs::syncfs(File::open(made)?)?;
    fs::rename(made, installed)
}
