//! The controller's state in the database, and the lease of the leader, who alone may change it.
//!
//! The rows are sealed with a key that only controllers have. So neither the database nor a node
//! can read the root key and the secrets, or add a token.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use levada_database::{Client, Purpose};
use levada_proto::cluster::{Cluster, Deployment};
use levada_proto::{Plan, PlanId};
use levada_system::{Sealer, blocking};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::state::State;

/// How long a leader's term outlasts its last renewal.
pub(crate) const LEASE: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(200);
const STATE: &str = "the controller's state";

/// A term counts microseconds, so it rises even if the database goes back in time.
const LEAD: &str = "
    with seen as (
        insert into levada.controllers values ($1, now()) on conflict (address) do update set seen_at = now()
    ), led as (
        update levada.leader set expires_at = now() + make_interval(secs => $3),
            term = case when term = $2 then term
                else greatest(term + 1, (extract(epoch from now()) * 1e6)::bigint) end
        where term = $2 or expires_at < now() and $4
        returning term
    )
    select (select term from led), revision, expires_at >= now() from levada.leader";

const SAVE: &str = "
    with saved as (
        update levada.leader set revision = $2, sealed = $3 where term = $1 and revision <= $2 returning 1
    ), dropped as (
        delete from levada.plans where id <> all ($4) and exists (select from saved)
    )
    select from saved";

const CREATE: &str = "
    with made as (insert into levada.leader (revision, sealed) values ($1, $2) on conflict do nothing returning 1)
    update levada.installation set cluster = $3 from made";

pub(crate) struct StateTable {
    pub client: Client,
    sealer: Arc<Sealer>,
    /// The highest revision that the database is known to have had.
    seen: AtomicU64,
}

/// What a controller learns as it asks to lead.
pub(crate) struct Standing {
    /// Its term, if it leads for another [`LEASE`].
    pub term: Option<u64>,
    pub revision: u64,
    /// True if some controller had the lease just before.
    pub was_led: bool,
    /// True if the state is older than one that this controller has seen.
    pub is_rewound: bool,
}

impl StateTable {
    pub fn new(client: Client, sealer: Arc<Sealer>) -> Self {
        Self { client, sealer, seen: 0.into() }
    }

    /// Renews the lease of `term`. Without one, it takes the lease if that has run out.
    pub async fn lead(&self, own: SocketAddr, term: Option<u64>) -> io::Result<Standing> {
        let (seen, own, seconds) = (self.seen.load(Relaxed), own.to_string(), LEASE.as_secs_f64());
        let (number, is_candidate) = (term.map_or(-1, |term| term as i64), term.is_none());
        let row = self
            .client
            .query_row(Purpose::Heartbeat, LEAD, &[&own, &number, &seconds, &is_candidate])
            .await?;
        let row = row.ok_or_else(|| io::Error::other("the database holds no cluster"))?;
        let revision = row.get::<_, i64>(1) as u64;
        let is_rewound = revision < seen;
        if is_rewound {
            self.client.report_rewind().await?;
            self.seen.store(revision, Relaxed);
        }
        self.seen.fetch_max(revision, Relaxed);
        let term = row.get::<_, Option<i64>>(0).map(|term| term as u64);
        Ok(Standing { term, revision, was_led: row.get(2), is_rewound })
    }

    /// Ends a term now, so that another controller need not wait for its lease.
    pub async fn resign(&self, term: u64) -> io::Result<()> {
        let sql = "update levada.leader set expires_at = '-infinity' where term = $1";
        self.client.query(Purpose::Heartbeat, sql, &[&(term as i64)]).await.map(drop)
    }

    pub async fn exists(client: &Client) -> io::Result<bool> {
        Ok(client.query_row(Purpose::Commit, "select from levada.leader", &[]).await?.is_some())
    }

    /// Reads the state. It takes from `known` the large plans that are there already. It fails with
    /// `InvalidData` if this controller's key does not open it.
    pub async fn load(&self, known: &Cluster) -> io::Result<State> {
        let rows =
            self.client.query(Purpose::Commit, "select sealed from levada.leader", &[]).await?;
        let sealed =
            rows.first().ok_or_else(|| io::Error::other("the database holds no cluster"))?.get(0);
        let mut state: State = self.open(STATE.into(), sealed).await?;
        for deployment in state.cluster.deployments.iter_mut().filter(|it| it.plan.is_missing()) {
            let Deployment { id, plan, .. } = Arc::make_mut(deployment);
            let sql = "select sealed from levada.plans where id = $1";
            if let Some(same) =
                known.deployments.iter().find(|it| it.id == *id && it.plan.is_large())
            {
                *plan = same.plan.clone();
            } else if let Some(row) =
                self.client.query_row(Purpose::Commit, sql, &[&(id.0 as i64)]).await?
            {
                *plan = self.open::<Plan>(plan_name(*id), row.get(0)).await?.into();
            }
        }
        Ok(state)
    }

    /// Saves the state that follows `before`, however long the database is away. Returns false if
    /// the term has ended.
    pub async fn save(&self, term: u64, state: &State, before: &Cluster) -> bool {
        let (term, revision) = (term as i64, state.cluster.revision);
        let plans: Vec<i64> = state.cluster.deployments.iter().map(|it| it.id.0 as i64).collect();
        let attempt = async || {
            let sealed = self.prepare(state, before).await?;
            self.client
                .query(Purpose::Commit, SAVE, &[&term, &(revision as i64), &sealed, &plans])
                .await
        };
        loop {
            match attempt().await {
                Ok(rows) if rows.is_empty() => return false,
                Ok(_) => {
                    self.seen.fetch_max(revision, Relaxed);
                    return true;
                }
                Err(_) => sleep(RETRY_DELAY).await,
            }
        }
    }

    /// Gives an empty database its cluster. It does nothing if another has come first.
    pub async fn create(&self, state: &State) -> io::Result<()> {
        let (sealed, cluster) = (self.prepare(state, &Cluster::default()).await?, &state.cluster);
        self.client
            .query(Purpose::Commit, CREATE, &[&(cluster.revision as i64), &sealed, &cluster.id])
            .await
            .map(drop)
    }

    /// Writes the large plans that `before` lacks, and returns the sealed state.
    async fn prepare(&self, state: &State, before: &Cluster) -> io::Result<Vec<u8>> {
        let is_new = |new: &&Arc<Deployment>| before.deployments.iter().all(|old| old.id != new.id);
        let large = state.cluster.deployments.iter().filter(|it| it.plan.is_large());
        for deployment in Vec::from_iter(large.filter(is_new).cloned()) {
            let (id, sealer) = (deployment.id, self.sealer.clone());
            let seal = move || {
                serde_json::to_vec(&*deployment.plan)
                    .map(|json| sealer.seal_bytes(&plan_name(id), json))
            };
            let sql = "insert into levada.plans values ($1, $2) on conflict (id) do update set sealed = $2";
            self.client
                .query(Purpose::Commit, sql, &[&(id.0 as i64), &blocking(seal).await?])
                .await?;
        }
        Ok(self.sealer.seal_bytes(STATE, serde_json::to_vec(state)?))
    }

    async fn open<T: DeserializeOwned + Send + 'static>(
        &self,
        name: String,
        sealed: Vec<u8>,
    ) -> io::Result<T> {
        let sealer = self.sealer.clone();
        blocking(move || {
            let misfit = || {
                io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("this controller's key does not open {name} in the database"),
                )
            };
            serde_json::from_slice(&sealer.open_bytes(&name, sealed).ok_or_else(misfit)?)
                .map_err(io::Error::other)
        })
        .await
    }
}

fn plan_name(id: PlanId) -> String {
    format!("plan {}", id.0)
}
