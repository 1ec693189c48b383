//! Starts instances, and clears away those of an agent that has died.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use levada_system::blocking;
use tokio::net::unix::pipe;

use crate::disk::DiskGuard;
use crate::sandbox::{Running, Sandbox};
use crate::{Error, Kind, Launch, Options, ask_python, containerd, network, process, stage};

/// Starts an agent's instances, as processes or as containers.
pub struct Runtime {
    backend: Backend,
    disk: DiskGuard,
}

enum Backend {
    Processes(Arc<process::Processes>),
    Containerd(Box<containerd::Containerd>),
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
                Backend::Containerd(containerd::Containerd::connect(options).await?.into())
            }
        };
        Ok(Runtime { backend, disk: DiskGuard::default() })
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
            // An image's variables can say where packages come from.
            Backend::Containerd(containerd) => {
                let layers = containerd.image(launch).await?.layers;
                Ok(format!("{} {:?}", layers.top(), layers.defaults.env))
            }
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
                let (processes, launch) = (processes.clone(), launch.clone());
                blocking(move || processes.start(&launch))
                    .await
                    .map(|(group, streams)| (Running::Group(group.into()), streams))
            }
            Backend::Containerd(containerd) => Box::pin(containerd.start(launch.clone()))
                .await
                .map(|(task, streams)| (Running::Task(task), streams)),
        };
        if started.is_err() {
            let _ = tokio::fs::remove_dir(&tmp_dir).await;
        }
        started.map(|(running, (output, pipes))| {
            (Sandbox::new(running, pipes, &launch, &self.disk), output)
        })
    }

    /// Opens a port on the loopback that the instance will have. Where that is a container's own,
    /// it sets `launch.namespace`.
    pub async fn listen(&self, launch: &mut Launch) -> io::Result<TcpListener> {
        if let Backend::Containerd(containerd) = &self.backend {
            let namespace = containerd.networks.take(launch.network).await;
            launch.namespace = namespace.map_err(io::Error::other)?.map(Arc::new);
        }
        match launch.namespace.clone() {
            Some(namespace) => blocking(move || namespace.listen()).await,
            None => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)),
        }
    }

    /// Finds the digest that an image's tag has now. `None` stands for the default image. Returns
    /// the name with that digest, and a warning if it is that of this node's own copy.
    pub async fn pin_image(&self, image: Option<&str>) -> Result<(String, Option<String>), Error> {
        match &self.backend {
            Backend::Processes(_) => Err(Error::NoCommand),
            Backend::Containerd(containerd) => containerd.pin_image(image).await,
        }
    }

    /// Gives up the pinned images that are not `wanted`, unless they were used after `as_of`. Each
    /// is removed unless another agent on this host wants it.
    pub async fn keep_images(&self, wanted: &BTreeSet<String>, as_of: Instant) -> io::Result<()> {
        let Backend::Containerd(containerd) = &self.backend else { return Ok(()) };
        let kept = containerd.keep_images(wanted, as_of).await;
        kept.map_err(|error| io::Error::other(format!("{error:#}")))
    }

    /// Undoes its changes to the host's network. Call it once its instances have ended.
    pub async fn close(&self) {
        if let Backend::Containerd(containerd) = &self.backend {
            let networks = containerd.networks.clone();
            blocking(move || networks.close()).await;
        }
    }
}

/// Removes every task, container, snapshot, lease, shim and cgroup of `options.owner`, whatever its
/// agents were doing when they died, and firewall rules that no agent needs. Images stay.
///
/// It works however late it comes, and whether or not the instances' folders still exist.
pub async fn sweep(options: &Options) -> Result<(), Error> {
    match options.kind {
        Kind::Process => {
            let owner = options.owner.clone();
            blocking(move || process::sweep(owner)).await
        }
        Kind::Containerd => {
            containerd::sweep(options).await?;
            blocking(network::sweep).await.map_err(Error::network)
        }
    }
}

/// Says which limits the `process` runtime can enforce here, or why none and what to do about it.
/// Changes nothing.
pub fn process_cgroups() -> Result<String, String> {
    levada_cgroup::Parent::describe()
}
