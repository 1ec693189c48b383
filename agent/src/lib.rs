//! The agent: runs its share of each workflow on one node, and serves the HTTP API.
//!
//! Everything on a run's path happens on one thread, since waking another costs as much as a hop.
//!
//! This crate is internal to Levada and promises no stable API.

mod catalog;
mod control;
mod disk;
mod history;
mod host;
mod http;
mod instances;
mod metrics;
mod peers;
mod scheduler;
mod store;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use control::Follower;
use disk::{Disk, Reactor};
use instances::{Instances, Site};
use levada_proto::control::Member;
use levada_proto::{NodeId, link};
use levada_runtime::Runtime;
use metrics::Metrics;
use peers::Peers;
use scheduler::{Input, Scheduler};
use serde::{Deserialize, Serialize};
use store::Store;
use tokio::sync::watch;

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub node: NodeId,
    pub identity: link::Identity,
    pub controller: SocketAddr,
    /// For both HTTP and QUIC.
    pub listen: SocketAddr,
    /// Private to the agent's user.
    pub work_dir: PathBuf,
    pub runtime: levada_runtime::Options,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot write to {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot start the agent: {0}")]
    Start(io::Error),
    #[error("lost the controller: {0}")]
    Controller(io::Error),
    #[error(transparent)]
    Runtime(#[from] levada_runtime::Error),
}

/// Takes over this thread until `stop` is ready, and then ends every instance.
pub fn run(options: Options, stop: impl Future<Output = ()>) -> Result<(), Error> {
    Reactor::new().map_err(Error::Start)?.run(async |disk| serve(options, disk, stop).await)
}

async fn serve(options: Options, disk: Disk, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let Options { node, identity, controller, listen, work_dir, runtime } = options;
    let (tcp, udp) =
        link::bind(listen).map_err(|cause| Error::Listen { address: listen, cause })?;
    let address = tcp.local_addr().map_err(Error::Start)?;
    let listener = tokio::net::TcpListener::from_std(tcp).map_err(Error::Start)?;
    let endpoint = link::endpoint(udp, &identity).map_err(Error::Start)?;
    let sdk_dir = work_dir.join("sdk");
    instances::sdk::unpack(&sdk_dir)
        .map_err(|cause| Error::Write { path: sdk_dir.clone(), cause })?;

    let metrics = Metrics::new();
    metrics.io_uring.set(disk.uses_io_uring().into());
    let store = Store::new(host::store_limits(), disk, metrics.store_bytes.clone());
    let history = Arc::<history::History>::default();
    let (scheduler, inbox) = scheduler::Handle::new();
    let (publish, catalog) = watch::channel(Arc::default());
    let (report_drained, drained) = watch::channel(Vec::new());
    let reports = scheduler.clone();
    let site = Arc::new(Site {
        runtime: Runtime::connect(runtime).await?,
        node_name: format!("node-{}", node.0),
        sdk_dir,
        instances_dir: work_dir.join("instances"),
        report: Box::new(move |id, report| reports.tell(Input::Instance(id, report))),
    });
    let ends = peers::Ends {
        node,
        endpoint: endpoint.clone(),
        catalog: catalog.clone(),
        scheduler: scheduler.clone(),
    };
    let peers = Peers::start(ends, metrics.peer_messages.clone());

    let parts = scheduler::Parts {
        own_handle: scheduler.clone(),
        instances: Instances::new(site.clone(), host::room()),
        peers: peers.clone(),
        store: store.clone(),
        history: history.clone(),
        metrics: metrics.clone(),
        catalog: publish,
        drained: report_drained,
    };
    let boot = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let mut scheduling = tokio::spawn(Scheduler::new(node, boot, parts).run(inbox));
    let api = http::Api {
        node,
        catalog: catalog.clone(),
        scheduler: scheduler.clone(),
        history,
        metrics: metrics.clone(),
    };
    tokio::spawn(api.serve(listener));
    let follower = Follower {
        site,
        versions_dir: work_dir.join("versions"),
        store,
        metrics,
        peers,
        scheduler: scheduler.clone(),
        catalog,
        drained,
        last_version: 0,
    };

    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = follower.follow(endpoint.clone(), controller, Member { id: node, address }) => {
            Err(Error::Controller(error))
        }
        Err(panic) = &mut scheduling => std::panic::resume_unwind(panic.into_panic()),
    };
    scheduler.tell(Input::Stop);
    _ = scheduling.await;
    endpoint.close(0u32.into(), b"");
    outcome
}
