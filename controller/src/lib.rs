//! The controller: keeps the members, tokens and versions, and gives each workflow a plan. It is in
//! no run's path.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod authority;
mod coordinators;
mod draining;
mod feedback;
mod http;
mod ledger;
mod link;
mod local;
mod members;
mod metrics;
mod restore;
mod rollout;
mod secrets;
mod start;
mod tokens;
mod versions;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use feedback::Tended;
use ledger::{Ledger, State};
use levada_proto::NodeId;
use levada_proto::cluster::Cluster;
use levada_system::Sealer;
use members::Sessions;
use parking_lot::Mutex;
pub use rollout::Check;
pub use start::{ADMIN_TOKEN_FILE, Options, Tuning};
use tokio::sync::{Notify, RwLock, watch};
use tokio::time::Interval;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Conflict(String),
    #[error("it cannot start on node {node}: {cause}")]
    Refused { node: String, cause: String },
    #[error("no node is up to take work; `levada nodes` shows them")]
    NoNodes,
    #[error("a node went down meanwhile; try again")]
    NodeLost,
    #[error("no workflow `{0}` is deployed")]
    UnknownWorkflow(String),
    #[error("no node is named {0}; `levada nodes` shows them")]
    UnknownNode(String),
    #[error("no token has the id {0}; `levada token list` shows them")]
    UnknownToken(String),
    #[error("no secret is named {0}; `levada secret list` shows them")]
    UnknownSecret(String),
    #[error("the join token is wrong or has expired; `levada token create --role join` makes one")]
    BadJoinToken,
    #[error(
        "this node was removed from the cluster; keep its data folder, which has the only copy of its runs, and join as a new node with another --data-dir"
    )]
    Removed,
    #[error(
        "the controller was restored, and has since given this node's id to {0}; keep this data folder, which has the only copy of its runs, and join as a new node with another --data-dir"
    )]
    IdTaken(String),
}

pub struct Controller {
    ledger: Ledger,
    sessions: watch::Sender<Sessions>,
    /// Told when an agent has connected.
    arrivals: Notify,
    tended: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Tended>>>>,
    /// By workflow, a mark that each change waiting for its lock holds.
    waiting: Mutex<HashMap<String, Arc<()>>>,
    /// Set for `run` and `dev`, whose agents cannot leave.
    is_local: AtomicBool,
    /// The highest that a call has used, by workflow and function.
    peaks: Mutex<HashMap<(String, String), u64>>,
    /// Instances that are busy, by node and workflow.
    busy: Mutex<HashMap<(NodeId, String), f64>>,
    sealer: Sealer,
    packs_dir: PathBuf,
    /// Read while a pack is on disk but not yet in the state.
    pack_use: RwLock<()>,
    metrics: metrics::Metrics,
    certificate_lifetime: Duration,
    cooling_off: Duration,
    _lock: std::fs::File,
}

impl Controller {
    pub fn cluster(&self) -> Arc<Cluster> {
        self.ledger.cluster()
    }

    /// Makes a change, and returns once every agent that is up has it in force and on disk.
    async fn publish<T>(
        &self,
        change: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = self.ledger.change(change).await?;
        let revision = self.cluster().revision;
        self.wait_for(|cluster, sessions| {
            let has_it = |node| {
                sessions.get(node).is_some_and(|session| session.report.revision >= revision)
            };
            cluster.members.iter().all(|member| !member.up || has_it(&member.id)).then_some(())
        })
        .await;
        Ok(result)
    }

    async fn wait_for<T>(&self, look: impl Fn(&Cluster, &Sessions) -> Option<T>) -> T {
        let (mut cluster, mut sessions) = (self.ledger.view(), self.sessions.subscribe());
        loop {
            let now = cluster.borrow_and_update().clone();
            if let Some(found) = look(&now, &sessions.borrow_and_update()) {
                return found;
            }
            tokio::select! {
                _ = cluster.changed() => {}
                _ = sessions.changed() => {}
            }
        }
    }

    /// Ticks whenever a third of a certificate's life has passed.
    fn renewals(&self) -> Interval {
        let period = self.certificate_lifetime / 3;
        tokio::time::interval_at(tokio::time::Instant::now() + period, period)
    }
}
