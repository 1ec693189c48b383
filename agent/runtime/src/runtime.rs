//! Starts instances, and clears away those of an agent that has died.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use levada_system::blocking;
use tokio::net::unix::pipe;

use crate::sandbox::{Running, Sandbox};
use crate::{Error, Kind, Launch, Options, ask_python, containerd, process, stage};

/// Starts an agent's instances, as processes or as containers.
pub struct Runtime {
    backend: Backend,
}

enum Backend {
    Processes(Arc<process::Processes>),
    Containerd(containerd::Containerd),
}

impl Runtime {
    /// Opens the runtime. For containerd, fails quickly when its socket is missing, refused or
    /// forbidden.
    pub async fn connect(options: Options) -> Result<Runtime, Error> {
        let backend = match options.kind {
            Kind::Process => Backend::Processes(Arc::new(process::Processes::new(
                options.owner,
                options.hidden_variables,
            ))),
            Kind::Containerd => {
                Backend::Containerd(containerd::Containerd::connect(options).await?)
            }
        };
        Ok(Runtime { backend })
    }

    /// Returns the folder that instances of a workflow version will run in: `folder` itself for
    /// processes, and a copy at `copy_to` for containers. The caller removes `copy_to`.
    ///
    /// Any user can read the copy, so `copy_to` belongs in a private folder.
    pub async fn stage(&self, folder: &Path, copy_to: &Path) -> Result<PathBuf, Error> {
        if matches!(self.backend, Backend::Processes(_)) {
            return Ok(folder.to_owned());
        }
        let (folder, copy_to) = (folder.to_owned(), copy_to.to_owned());
        blocking(move || stage::copy(&folder, &copy_to).map(|()| copy_to)).await
    }

    pub fn kind(&self) -> Kind {
        if let Backend::Processes(_) = self.backend { Kind::Process } else { Kind::Containerd }
    }

    /// Returns the workflow's folder and `TMPDIR`, as the instance will see them.
    pub fn paths_inside(&self, launch: &Launch) -> Result<[PathBuf; 2], Error> {
        match self.backend {
            Backend::Processes(_) => {
                launch.with_absolute_paths().map(|launch| [launch.folder.clone(), launch.tmp_dir()])
            }
            Backend::Containerd(_) => Ok(containerd::FOLDER_AND_TMP.map(PathBuf::from)),
        }
    }

    /// Prepares for a later start: pulls the image, or looks for the program.
    pub async fn prepare(&self, launch: &Launch) -> Result<(), Error> {
        match &self.backend {
            Backend::Processes(_) => process::command_line(launch).map(drop),
            Backend::Containerd(containerd) => containerd.image(launch).await.map(drop),
        }
    }

    /// Returns a text that identifies the instance's Python. It differs between Pythons that may
    /// need different builds of a package.
    pub async fn interpreter(&self, launch: &Launch) -> Result<String, Error> {
        match &self.backend {
            Backend::Processes(_) => ask_python("import sys, sysconfig; print(sys.version, sys.base_prefix, sysconfig.get_platform())").await,
            Backend::Containerd(containerd) => Ok(containerd.image(launch).await?.layers.top().into()),
        }
    }

    /// Starts an instance. The receiver gives its stderr, and its stdout unless that has a pipe of
    /// its own, until it has ended.
    ///
    /// An error leaves nothing behind once containerd answers, but dropping the future may leave
    /// work for [`sweep`].
    pub async fn start(&self, launch: &Launch) -> Result<(Sandbox, pipe::Receiver), Error> {
        let launch = launch.with_absolute_paths()?;
        let tmp_dir = launch.tmp_dir();
        tokio::fs::create_dir_all(&tmp_dir)
            .await
            .map_err(|error| Error::prepare(&tmp_dir, error))?;
        let started = match &self.backend {
            Backend::Processes(processes) => {
                let processes = processes.clone();
                blocking(move || processes.start(&launch))
                    .await
                    .map(|(group, streams)| (Running::Group(group.into()), streams))
            }
            Backend::Containerd(containerd) => Box::pin(containerd.start(launch))
                .await
                .map(|(task, streams)| (Running::Task(task), streams)),
        };
        if started.is_err() {
            let _ = tokio::fs::remove_dir(&tmp_dir).await;
        }
        started.map(|(running, (output, pipes))| (Sandbox::new(running, pipes), output))
    }
}

/// Removes every task, container, snapshot, lease, shim and cgroup of `options.owner`, whatever its
/// agents were doing when they died. Images stay, as a cache.
///
/// It works however late it comes, and whether or not the instances' folders still exist.
pub async fn sweep(options: &Options) -> Result<(), Error> {
    match options.kind {
        Kind::Process => {
            let owner = options.owner.clone();
            blocking(move || process::sweep(owner)).await
        }
        Kind::Containerd => containerd::sweep(options).await,
    }
}

/// Says which limits the `process` runtime can enforce here, or why none and what to do about it.
/// Changes nothing.
pub fn process_cgroups() -> Result<String, String> {
    levada_cgroup::Parent::describe()
}
