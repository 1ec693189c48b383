//! Has this node use the database that the controller names.
//!
//! A node with a journal waits for its turn, since it takes no durable runs while it moves that in.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use levada_api::ClusterView;
use levada_database::{Client, Purpose, packs};
use levada_proto::NodeId;
use levada_proto::cluster::Cluster;
use levada_proto::control::DatabaseAddress;
use levada_system::blocking;
use tokio::sync::watch;

use crate::database::{AddressFile, DatabaseHandle};
use crate::home::Home;
use crate::triggers::Timetables;

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct MovingIn {
    pub node: NodeId,
    pub cluster: ClusterView,
    /// The address that the controller last gave.
    pub offered: watch::Receiver<Option<DatabaseAddress>>,
    pub file: Arc<AddressFile>,
    pub database: DatabaseHandle,
    pub home: Arc<Home>,
    pub timetables: Arc<Timetables>,
    pub packs_dir: PathBuf,
    pub history_age: Duration,
}

impl MovingIn {
    pub async fn run(mut self) {
        let mut last_problem = None;
        while self.offered.changed().await.is_ok() {
            let Some(address) = self.offered.borrow_and_update().clone() else { continue };
            let problem = self.take_up(address).await.err().map(|error| error.to_string());
            if let Some(problem) = &problem {
                if last_problem.as_ref() != Some(problem) {
                    tracing::error!("cannot use the cluster's database yet: {problem}");
                }
                tokio::time::sleep(RETRY_DELAY).await;
                self.offered.mark_changed();
            }
            last_problem = problem;
        }
    }

    async fn take_up(&mut self, address: DatabaseAddress) -> io::Result<()> {
        let client = Client::new(&address)?;
        // An address that does not work from here must not replace one that does, or the journal.
        client.query(Purpose::Heartbeat, "select", &[]).await?;
        if let Some(known) = self.database.get() {
            known.move_to(&address)?;
            return self.save(address).await;
        }
        let node = self.node;
        _ = self.cluster.wait_for(|cluster| has_turn(cluster, node)).await.is_ok();
        // Whichever node goes on with these runs and schedules will need them.
        for version in self.home.needed_versions() {
            let path = self.packs_dir.join(format!("{version}.tar"));
            match blocking(move || std::fs::read(path)).await {
                Ok(pack) => packs::put(&client, &version, &pack).await?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        self.timetables.copy_to(&client).await?;
        self.save(address).await?;
        self.home.share(self.database.set(client, self.history_age));
        Ok(())
    }

    async fn save(&self, address: DatabaseAddress) -> io::Result<()> {
        let file = self.file.clone();
        blocking(move || file.save(&address)).await
    }
}

/// Returns true unless a node that is up and has a lower id is yet to move in.
fn has_turn(cluster: &Cluster, node: NodeId) -> bool {
    let is_up = |other: &NodeId| cluster.member(*other).is_some_and(|member| member.up);
    cluster.database.as_ref().is_some_and(|database| !database.journals.range(..node).any(is_up))
}
