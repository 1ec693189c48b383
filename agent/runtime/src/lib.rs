//! Starts instances as processes or as containers. Internal to Levada: it has no stable interface.
//!
//! Either way an instance is a program in the workflow's folder, told where its socket is
//! by `LEVADA_SOCKET` and where it may write by `TMPDIR`.

#![forbid(unsafe_code)]

mod containerd;
mod error;
mod exit;
mod launch;
mod leader;
mod process;
mod python;
mod stage;
mod template;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use levada_cgroup::Memory;
use levada_system::blocking;
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;

pub use error::Error;
pub use exit::Exit;
pub use launch::{Launch, Program};
pub use python::{ask_python, find_on_path};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Process,
    Containerd,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub kind: Kind,
    /// Marks this cluster's containers and cgroups, for [`sweep`]; `[a-z0-9-]`.
    pub owner: String,
    pub containerd_address: PathBuf,
    pub default_image: String,
}

impl Options {
    /// Reads `CONTAINERD_ADDRESS` and `LEVADA_IMAGE`; both have defaults.
    pub fn from_env(kind: Kind, owner: String) -> Options {
        let read = |name, default: &str| {
            env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.into())
        };
        let address = read("CONTAINERD_ADDRESS", "/run/containerd/containerd.sock");
        Options {
            kind,
            owner,
            containerd_address: address.trim_start_matches("unix://").into(),
            default_image: read("LEVADA_IMAGE", "docker.io/library/python:3.13-slim"),
        }
    }
}

pub struct Runtime {
    starter: Starter,
}

enum Starter {
    Processes(Arc<process::Processes>),
    Containerd(containerd::Containerd),
}

impl Runtime {
    /// For containerd, fails quickly when its socket is missing, refused or forbidden.
    pub async fn connect(options: Options) -> Result<Runtime, Error> {
        let starter = match options.kind {
            Kind::Process => Starter::Processes(Arc::new(process::Processes::new(options.owner))),
            Kind::Containerd => {
                Starter::Containerd(containerd::Containerd::connect(options).await?)
            }
        };
        Ok(Runtime { starter })
    }

    /// The folder that instances of a workflow version will run in: `folder` itself for
    /// processes, and a copy at `copy_to` for containers. The caller removes `copy_to`.
    ///
    /// Any user can read the copy, so `copy_to` belongs in a private folder.
    pub async fn stage(&self, folder: &Path, copy_to: &Path) -> Result<PathBuf, Error> {
        if matches!(self.starter, Starter::Processes(_)) {
            return Ok(folder.to_owned());
        }
        let (folder, copy_to) = (folder.to_owned(), copy_to.to_owned());
        blocking(move || stage::copy(&folder, &copy_to).map(|()| copy_to)).await
    }

    pub fn kind(&self) -> Kind {
        if let Starter::Processes(_) = self.starter { Kind::Process } else { Kind::Containerd }
    }

    /// The workflow's folder and `TMPDIR`, as the instance will see them.
    pub fn paths_inside(&self, launch: &Launch) -> Result<[PathBuf; 2], Error> {
        match self.starter {
            Starter::Processes(_) => {
                launch.with_absolute_paths().map(|launch| [launch.folder.clone(), launch.tmp_dir()])
            }
            Starter::Containerd(_) => Ok(containerd::FOLDER_AND_TMP.map(PathBuf::from)),
        }
    }

    /// Does ahead of a start what can be: pulls the image, or looks for the program.
    pub async fn prepare(&self, launch: &Launch) -> Result<(), Error> {
        match &self.starter {
            Starter::Processes(_) => process::command_line(launch).map(drop),
            Starter::Containerd(containerd) => containerd.image(launch).await.map(drop),
        }
    }

    /// Differs between Pythons that may need other builds of a package.
    pub async fn interpreter(&self, launch: &Launch) -> Result<String, Error> {
        match &self.starter {
            Starter::Processes(_) => ask_python("import sys, sysconfig; print(sys.version, sys.base_prefix, sysconfig.get_platform())").await,
            Starter::Containerd(containerd) => Ok(containerd.image(launch).await?.layers.top().into()),
        }
    }

    /// Starts an instance. The receiver gives its stderr, and its stdout unless that has a pipe of its
    /// own, until it has ended.
    ///
    /// An error leaves nothing behind once containerd answers, but dropping the future may leave
    /// work for [`sweep`].
    pub async fn start(&self, launch: &Launch) -> Result<(Sandbox, pipe::Receiver), Error> {
        let launch = launch.with_absolute_paths()?;
        let tmp_dir = launch.tmp_dir();
        tokio::fs::create_dir_all(&tmp_dir)
            .await
            .map_err(|error| Error::prepare(&tmp_dir, error))?;
        let started = match &self.starter {
            Starter::Processes(processes) => {
                let processes = processes.clone();
                blocking(move || processes.start(&launch))
                    .await
                    .map(|(group, streams)| (Running::Group(group.into()), streams))
            }
            Starter::Containerd(containerd) => Box::pin(containerd.start(launch))
                .await
                .map(|(task, streams)| (Running::Task(task), streams)),
        };
        if started.is_err() {
            let _ = tokio::fs::remove_dir(&tmp_dir).await;
        }
        started.map(|(running, (output, pipes))| (Sandbox { running, pipes, exit: None }, output))
    }
}

/// Its stdin and stdout.
pub type Pipes = (pipe::Sender, pipe::Receiver);

/// With what else it prints.
type Streams = (pipe::Receiver, Option<Pipes>);

/// The process group or the container of one instance.
pub struct Sandbox {
    running: Running,
    pipes: Option<Pipes>,
    exit: Option<Exit>,
}

enum Running {
    Group(Box<process::Group>),
    Task(containerd::Task),
}

impl Sandbox {
    pub fn take_pipes(&mut self) -> Option<Pipes> {
        self.pipes.take()
    }

    /// Its memory cgroup. A process has none where [`process_cgroups`] fails.
    pub fn memory(&self) -> Option<Arc<Memory>> {
        match &self.running {
            Running::Group(group) => group.memory().cloned(),
            Running::Task(task) => task.memory.clone(),
        }
    }

    /// Its first process, as the host sees it. `None` once [`Sandbox::exited`] has returned.
    pub fn pid(&self) -> Option<u32> {
        match &self.running {
            _ if self.exit.is_some() => None,
            Running::Group(group) => group.id(),
            Running::Task(task) => Some(task.pid),
        }
    }

    /// Cancel-safe, and may be called again after it has returned.
    pub async fn exited(&mut self) -> Exit {
        let exit = match (self.exit, &mut self.running) {
            (Some(exit), _) => exit,
            (None, Running::Group(group)) => group.exited().await,
            (None, Running::Task(task)) => task.exited().await,
        };
        *self.exit.insert(exit)
    }

    /// Kills all of it, waits, and removes what it held. Needed after it exited by itself, too.
    ///
    /// While containerd is away, only the processes are sure to have gone when this returns.
    pub async fn remove(self) {
        match self.running {
            Running::Group(group) => group.remove().await,
            Running::Task(task) => Box::pin(task.remove()).await,
        }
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

/// What the `process` runtime can enforce here, or why nothing and what to do about it. Changes
/// nothing.
pub fn process_cgroups() -> Result<String, String> {
    levada_cgroup::Parent::describe()
}
