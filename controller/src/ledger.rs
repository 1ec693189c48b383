//! The one way to change the controller's state. A change is saved first, and then announced.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use levada_api::ClusterView;
use levada_proto::cluster::Cluster;
use levada_system::{blocking, plans, stored};
use tokio::sync::{Mutex, watch};

use crate::error::Error;
use crate::state::State;

/// Returns the folder of large plans. It lies among the packs, so that a backup of those has it
/// too.
pub(crate) fn plans_dir(file: &Path) -> PathBuf {
    file.with_file_name("packs").join("plans")
}

/// Owns the controller's state, and applies one change to it at a time.
pub(crate) struct Ledger {
    /// Where the state is saved. With `None` it is only in memory.
    file: Option<PathBuf>,
    state: Mutex<State>,
    cluster: watch::Sender<Arc<Cluster>>,
    /// Keeps other controllers out of the data folder.
    _lock: File,
}

impl Ledger {
    pub fn new(file: Option<PathBuf>, state: State, lock: File) -> Self {
        Self {
            file,
            cluster: watch::Sender::new(Arc::new(state.cluster.clone())),
            state: state.into(),
            _lock: lock,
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

    /// Applies a change, saves it and announces it. After an error nothing has changed.
    pub async fn change<T>(
        &self,
        change: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut current = self.state.lock().await;
        let mut next = current.clone();
        next.cluster.revision += 1;
        let result = change(&mut next)?;
        if let Some(file) = self.file.clone() {
            // Use up the revision even if the save fails, since that may leave a plan named by it.
            current.cluster.revision += 1;
            let save = move || {
                plans::save(&plans_dir(&file), &next.cluster, || stored::save(&file, &next))?;
                std::io::Result::Ok(next)
            };
            next = blocking(save).await?;
        }
        self.cluster.send_replace(Arc::new(next.cluster.clone()));
        *current = next;
        Ok(result)
    }

    /// Announces a change without saving it, so it gets through even if the disk is full. Use it
    /// for what the controller would observe again after a restart.
    pub async fn change_unsaved(&self, change: impl FnOnce(&mut Cluster)) {
        let cluster = &mut self.state.lock().await.cluster;
        cluster.revision += 1;
        change(cluster);
        self.cluster.send_replace(Arc::new(cluster.clone()));
    }
}
