//! What the leader does for the database: it describes it to the cluster, and deletes old history.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use levada_proto::cluster::Database;
use tokio::time::{Instant, sleep};

use crate::ledger::Ledger;
use crate::state::State;
use crate::tables::{AuditTable, health, history};

const DESCRIBE_INTERVAL: Duration = Duration::from_secs(1);
const EXPIRE_INTERVAL: Duration = Duration::from_secs(2);
/// How often the history is measured, which reads all of it.
const MEASURE_INTERVAL: Duration = Duration::from_secs(60);

/// The default size of the history is this much for each member, as without a database, and at least
/// that of 16.
const MEMBER_BYTES: u64 = 1 << 30;

pub(super) struct Upkeep {
    pub ledger: Arc<Ledger>,
    pub audit: AuditTable,
    pub history_bytes: Option<u64>,
}

impl Upkeep {
    pub async fn run(self) -> Infallible {
        tokio::select! {
            never = self.describe() => never,
            never = self.delete() => never,
        }
    }

    async fn describe(&self) -> Infallible {
        loop {
            let cluster = self.ledger.cluster();
            let known = cluster.database.clone().unwrap_or_default();
            let found =
                health::describe(&self.audit.client, known.clone(), cluster.members.len()).await;
            if let Some(found) = found.ok().filter(|found| *found != known) {
                let update = |state: &mut State| {
                    let database = state.cluster.database.get_or_insert_default();
                    *database =
                        Database { journals: std::mem::take(&mut database.journals), ..found };
                    Ok(())
                };
                _ = self.ledger.change(update).await;
            }
            sleep(DESCRIBE_INTERVAL).await;
        }
    }

    async fn delete(&self) -> Infallible {
        let (mut measures_at, mut last_problem) = (Instant::now(), None);
        loop {
            let problem = self.delete_once(&mut measures_at).await.err().map(|why| why.to_string());
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::warn!("cannot delete old history: {problem}");
            }
            last_problem = problem;
            sleep(EXPIRE_INTERVAL).await;
        }
    }

    async fn delete_once(&self, measures_at: &mut Instant) -> io::Result<()> {
        let (client, cluster) = (&self.audit.client, self.ledger.cluster());
        if *measures_at <= Instant::now() {
            *measures_at = Instant::now() + MEASURE_INTERVAL;
            let usual = MEMBER_BYTES * cluster.members.len().max(16) as u64;
            history::make_room(client, self.history_bytes.unwrap_or(usual)).await?;
            // A journal that is yet to move in may need packs that no row names.
            if cluster.database.as_ref().is_some_and(|database| database.journals.is_empty()) {
                history::drop_packs(client, self.ledger.read(State::version_ids).await).await?;
            }
            self.audit.drop_oldest().await?;
        }
        history::drop_half_moved(client, &cluster.removed).await?;
        history::expire(client).await
    }
}
