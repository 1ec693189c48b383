//! The controller's state, and the one way to change it: on disk first, and then for all to see.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use levada_api::ClusterView;
use levada_proto::NodeId;
use levada_proto::cluster::{Cluster, Version};
use levada_proto::control::KeptRuns;
use levada_system::stored;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::Error;
use crate::authority::Authority;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    pub authority: Authority,
    pub cluster: Cluster,
    /// The members' public keys, in hex. A member that only other nodes have told of has none yet.
    pub keys: BTreeMap<NodeId, String>,
    /// Ids are never used again, so a removed node's certificate names nobody.
    pub next_node: u16,
    /// By workflow, the versions that `rollback` goes back through. The last is the active one.
    pub versions: BTreeMap<String, Vec<Version>>,
    /// The secrets' values, by name.
    pub sealed: BTreeMap<String, String>,
    /// The nodes that have finished draining, with the runs that they kept then. They accept no
    /// more, so this stays true while they are down.
    #[serde(default)]
    pub drained: BTreeMap<NodeId, KeptRuns>,
    /// The revision at which the controller last found that it had been restored from a backup.
    #[serde(default)]
    pub restored_at: u64,
    /// By workflow, former coordinators whose keys the present coordinator has yet to fetch. Only a restore
    /// leaves any.
    #[serde(default, rename = "former_keepers")]
    pub former_coordinators: BTreeMap<String, BTreeSet<NodeId>>,
    /// False in files that were written before `Cluster::removed` existed.
    #[serde(default)]
    pub lists_removed: bool,
}

impl State {
    /// Fills in what an older release did not store.
    pub fn migrate(&mut self) {
        if !std::mem::replace(&mut self.lists_removed, true) {
            let given = (0..self.next_node).map(NodeId);
            self.cluster.removed = given.filter(|id| self.cluster.member(*id).is_none()).collect();
        }
    }
}

pub(crate) struct Ledger {
    /// None keeps the state in memory alone.
    file: Option<PathBuf>,
    state: Mutex<State>,
    cluster: watch::Sender<Arc<Cluster>>,
}

impl Ledger {
    pub fn new(file: Option<PathBuf>, state: State) -> Self {
        Self {
            file,
            cluster: watch::Sender::new(Arc::new(state.cluster.clone())),
            state: state.into(),
        }
    }

    pub fn cluster(&self) -> Arc<Cluster> {
        self.cluster.borrow().clone()
    }

    pub fn view(&self) -> ClusterView {
        self.cluster.subscribe()
    }

    pub async fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&*self.state.lock().await)
    }

    /// After an error nothing has changed.
    pub async fn change<T>(
        &self,
        change: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut current = self.state.lock().await;
        let mut next = current.clone();
        next.cluster.revision += 1;
        let result = change(&mut next)?;
        if let Some(file) = self.file.clone() {
            next =
                levada_system::blocking(move || stored::save(&file, &next).map(|()| next)).await?;
        }
        self.cluster.send_replace(Arc::new(next.cluster.clone()));
        *current = next;
        Ok(result)
    }

    /// For what will be seen again after a restart, and must get through even if the disk is full.
    pub async fn observe(&self, change: impl FnOnce(&mut Cluster)) {
        let cluster = &mut self.state.lock().await.cluster;
        cluster.revision += 1;
        change(cluster);
        self.cluster.send_replace(Arc::new(cluster.clone()));
    }
}
