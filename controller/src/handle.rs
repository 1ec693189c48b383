//! The handle through which the controller's parts read and change the cluster.

use std::sync::Arc;

use levada_proto::cluster::Cluster;
use tokio::sync::watch;

use crate::coordinators;
use crate::error::Error;
use crate::ledger::Ledger;
use crate::sessions::Sessions;
use crate::state::State;

/// The cluster as the controller has decided it, and as the agents report it.
#[derive(Clone)]
pub(crate) struct ClusterHandle {
    pub ledger: Arc<Ledger>,
    pub sessions: watch::Sender<Sessions>,
}

impl ClusterHandle {
    /// Returns the cluster's current description.
    pub fn current(&self) -> Arc<Cluster> {
        self.ledger.cluster()
    }

    /// Makes a change, and returns once every agent that is up has it in force and on disk.
    pub async fn publish<T>(
        &self,
        change: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = self.ledger.change(change).await?;
        let revision = self.current().revision;
        let announced = self.wait_for(|cluster, sessions| {
            let has_it = |node| {
                sessions.get(node).is_some_and(|session| session.report.revision >= revision)
            };
            cluster.members.iter().all(|member| !member.up || has_it(&member.id)).then_some(())
        });
        self.ledger.deposed.run_until_cancelled(announced).await.ok_or(Error::Deposed)?;
        Ok(result)
    }

    /// Calls `look` now and after each change or report, until it returns a value.
    pub async fn wait_for<T>(&self, look: impl Fn(&Cluster, &Sessions) -> Option<T>) -> T {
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

    /// Gives each workflow the coordinator that it should have now.
    pub fn review_coordinators(&self, cluster: &mut Cluster) {
        cluster.coordinators = coordinators::review(cluster, &self.sessions.borrow());
    }
}
