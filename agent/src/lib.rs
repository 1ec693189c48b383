//! The agent: runs its share of each workflow on one node, and serves the HTTP API.
//!
//! Everything on a run's path happens on one thread, since waking another costs as much as a hop.
//!
//! This crate is internal to Levada and promises no stable API.

mod catalog;
mod control;
mod disk;
pub mod doctor;
mod home;
mod host;
mod http;
mod instances;
mod journal;
mod memory;
mod metrics;
mod peers;
mod rates;
mod recorder;
mod scheduler;
mod schedules;
mod secrets;
mod start;
mod store;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

pub use control::Joining;
pub use home::RunSettings;
pub use host::Allowance;
use levada_net::tls::OwnCertificate;
use levada_proto::control::Membership;
pub use recorder::TraceSettings;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub life: Life,
    pub data_dir: PathBuf,
    /// For what must outlive this process: the journal and the code that it needs. Without it, no
    /// run is durable.
    pub kept_dir: Option<PathBuf>,
    /// For both HTTP and QUIC.
    pub listen: SocketAddr,
    /// Where others reach it, if `listen` does not say.
    pub advertise: Option<IpAddr>,
    pub allowance: Allowance,
    pub runs: RunSettings,
    pub certificate: Option<OwnCertificate>,
    /// A daemon's `owner` is made unique to its node.
    pub runtime: levada_runtime::Options,
}

#[derive(Serialize, Deserialize)]
pub enum Life {
    /// Keeps its state on disk, and comes back by itself.
    Daemon(Joining),
    /// Of `run` or `dev`, which clear its files away.
    Local(Membership),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Runtime(#[from] levada_runtime::Error),
    #[error(
        "this node is in no cluster yet; give it --join and a token from `levada token create --role join`"
    )]
    NotAMember,
    #[error("that is not a join token; `levada token create --role join` makes one")]
    NotAJoinToken,
    #[error(
        "the join token is for another cluster than this data folder, which may hold the only copy of its runs; start without --join to stay in the old cluster, or with a new --data-dir to join the other"
    )]
    OtherCluster,
    #[error("cannot join the controller at {controller}: {cause}")]
    Join { controller: SocketAddr, cause: io::Error },
    #[error("--store-floor leaves nothing of --memory for functions")]
    FloorTooHigh,
    #[error(
        "the journal in {} has lost data: {damage}; restore it from a backup, or copy it and start once with --salvage-journal to go on without that",
        path.display()
    )]
    Damaged { path: PathBuf, damage: String },
    #[error("the controller refuses: {0}")]
    Refused(String),
}

/// Takes over this thread until `stop` returns, and then ends every instance. A daemon first finishes
/// its work, unless `stop` returns again.
pub fn run(options: Options, mut stop: impl AsyncFnMut()) -> Result<(), Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let agent = tokio::select! {
            biased;
            () = stop() => return Ok(()),
            agent = start::Agent::start(options) => agent?,
        };
        agent.serve(stop).await
    })
}
