//! The one way to change the controller's state. A change is saved first, and then announced.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use levada_api::ClusterView;
use levada_database::Client;
use levada_proto::cluster::Cluster;
use levada_system::{blocking, plans, stored};
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::state::State;
use crate::tables::StateTable;

const SAVE_PATIENCE: Duration = Duration::from_secs(60);

/// Returns the folder of large plans. It lies among the packs, so that a backup of those has it
/// too.
pub(crate) fn plans_dir(file: &Path) -> PathBuf {
    file.with_file_name("packs").join("plans")
}

/// Where the state is saved.
pub(crate) enum Saving {
    Nowhere,
    File(PathBuf),
    /// In the database, for as long as this controller leads in that term.
    Database(Arc<StateTable>, u64),
}

/// Owns the controller's state, and applies one change to it at a time.
pub(crate) struct Ledger {
    saving: Saving,
    state: Mutex<State>,
    cluster: watch::Sender<Arc<Cluster>>,
    /// Cancelled when this controller leads no more.
    pub deposed: CancellationToken,
    /// Keeps other controllers out of the data folder.
    _lock: Arc<File>,
}

impl Ledger {
    pub fn new(saving: Saving, state: State, lock: Arc<File>) -> Self {
        Self {
            saving,
            cluster: watch::Sender::new(Arc::new(state.cluster.clone())),
            state: state.into(),
            deposed: CancellationToken::new(),
            _lock: lock,
        }
    }

    pub fn database(&self) -> Option<&Client> {
        if let Saving::Database(table, _) = &self.saving { Some(&table.client) } else { None }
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

    /// Applies a change, saves it and announces it. After an error but `Deposed`, nothing has
    /// changed.
    pub async fn change<T>(
        &self,
        change: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut current = self.state.lock().await;
        let mut next = current.clone();
        next.cluster.revision += 1;
        let result = change(&mut next)?;
        // Use up the revision even if the save fails, since that may leave a plan named by it.
        current.cluster.revision += 1;
        match &self.saving {
            Saving::Nowhere => {}
            Saving::File(file) => {
                let file = file.clone();
                let save = move || {
                    plans::save(&plans_dir(&file), &next.cluster, || stored::save(&file, &next))?;
                    std::io::Result::Ok(next)
                };
                next = blocking(save).await?;
            }
            Saving::Database(table, term) => {
                // If the outcome stays unknown, only a fresh look at the database can tell it.
                let save = timeout(SAVE_PATIENCE, table.save(*term, &next, &current.cluster));
                if self.deposed.run_until_cancelled(save).await != Some(Ok(true)) {
                    self.deposed.cancel();
                    return Err(Error::Deposed);
                }
            }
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
