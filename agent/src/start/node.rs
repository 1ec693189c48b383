//! The first part of a start: the data folder, the ports, and this node's place in its cluster.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use levada_net::link;
use levada_net::tls::{Admit, Credentials, Pin};
use levada_proto::cluster::{Capacity, Cluster};
use levada_proto::control::Membership;
use levada_proto::{NodeId, Offer};
use levada_runtime::Runtime;
use levada_system::stored;
use quinn::Endpoint;

use crate::cluster::{Saved, next_boot};
use crate::database::AddressFile;
use crate::error::Error;
use crate::host::{self, Allowance, Budget};
use crate::options::{Mode, Options, RunSettings};

/// What is settled about this node before any of its parts starts.
pub(super) struct Node {
    pub membership: Membership,
    /// The boot number, which is higher than at any earlier start.
    pub boot: u64,
    /// The address at which others reach this node.
    pub address: SocketAddr,
    pub endpoint: Endpoint,
    pub credentials: Arc<Credentials>,
    pub capacity: Capacity,
    pub offer: Arc<Offer>,
    pub budget: Budget,
    pub allowance: Allowance,
    pub runs: RunSettings,
    pub runtime: levada_runtime::Options,
    pub data_dir: PathBuf,
    pub kept_dir: Option<PathBuf>,
    /// The state files in the data folder. None unless this is a daemon.
    pub saved: Option<Saved>,
    /// What the controller last said before this start.
    pub saved_cluster: Option<Arc<Cluster>>,
    _lock: File,
}

impl Node {
    /// Locks the data folder, binds the ports, and joins the cluster if that is yet to be done.
    pub async fn open(options: Options) -> Result<(Self, TcpListener), Error> {
        let Options {
            mode,
            data_dir,
            kept_dir,
            listen,
            advertise,
            allowance,
            runs,
            certificate,
            mut runtime,
        } = options;
        let lock = stored::lock(&data_dir)?;
        host::raise_priority();
        let (tcp, udp) = link::bind(listen)?;
        let listen = tcp.local_addr()?;
        let address = |controller| link::advertised(listen, advertise, Some(controller));
        let (capacity, budget) = allowance.divide()?;
        let (membership, saved) = match mode {
            Mode::Local(membership) => (membership, None),
            Mode::Daemon(joining) => {
                // This comes first, so that a node that can run nothing never becomes a member.
                Runtime::connect(runtime.clone()).await?;
                let saved = Saved(data_dir.clone());
                let membership = joining.membership(&saved, address, capacity).await?;
                runtime.owner =
                    format!("{}-{}", Pin::of(&membership.identity.root), membership.node.0);
                clear_leftovers(&runtime, &work_dir(&data_dir)).await?;
                (membership, Some(saved))
            }
        };
        let address = address(membership.controller)?;
        let credentials = Credentials::new(&membership.identity).map_err(io::Error::other)?;
        credentials.serve_operator_certificate(certificate, address.ip())?;
        let node = Self {
            boot: next_boot(kept_dir.as_deref())?,
            saved_cluster: saved.as_ref().map(Saved::cluster).transpose()?.flatten().map(Arc::new),
            endpoint: link::endpoint(udp, &credentials, Admit::Members)?,
            offer: Arc::new(allowance.equipment.offer(runtime.kind)),
            membership,
            address,
            credentials,
            capacity,
            budget,
            allowance,
            runs,
            runtime,
            data_dir,
            kept_dir,
            saved,
            _lock: lock,
        };
        Ok((node, tcp))
    }

    pub fn id(&self) -> NodeId {
        self.membership.node
    }

    pub fn database_file(&self) -> AddressFile {
        AddressFile::new(&self.data_dir, &self.membership.identity.key)
    }

    /// Returns the folder that each start empties.
    pub fn work_dir(&self) -> PathBuf {
        work_dir(&self.data_dir)
    }

    /// Returns a folder for files that a later start may use again.
    pub fn cache_dir(&self, name: &str) -> PathBuf {
        self.kept_dir.as_ref().unwrap_or(&self.data_dir).join(name)
    }
}

fn work_dir(data_dir: &Path) -> PathBuf {
    data_dir.join("work")
}

/// Removes the containers and files that a daemon leaves when it is killed.
async fn clear_leftovers(runtime: &levada_runtime::Options, work_dir: &Path) -> Result<(), Error> {
    levada_runtime::sweep(runtime).await?;
    Ok(levada_system::remove_work_dir(work_dir).map_err(stored::at("clear", work_dir))?)
}
