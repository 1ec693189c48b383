//! A function's `rate`, over all nodes: before each call, its node asks one agent for a rate token.
//!
//! That is the workflow's coordinator, or while that cannot be reached, the first member that can.
//! A new one would begin afresh, which matters for a slow rate. So a database, if there is one,
//! grants the tokens of those.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use levada_api::ClusterView;
use levada_database::Purpose;
use levada_proto::NodeId;
use levada_workflow::Function;
use parking_lot::Mutex;

use crate::database::DatabaseHandle;
use crate::peers::Peers;

/// The factor that widens the spacing of tokens. Calls start a little after their tokens are due,
/// and not all equally late.
const MARGIN: f64 = 1.02;
/// The least spacing of a rate that the database counts.
const SLOW: Duration = Duration::from_secs(1);

/// Grants a token, and gives the seconds until it is due.
const GRANT: &str = "
    insert into levada.rates as r values ($1, $2, now() + make_interval(secs => $3))
    on conflict (workflow, function) do update
    set next_at = greatest(r.next_at, now()) + make_interval(secs => $3)
    returning extract(epoch from next_at - now())::float8 - $3";
const PUT_OFF: &str = "
    insert into levada.rates as r values ($1, $2, now() + make_interval(secs => $3))
    on conflict (workflow, function) do update set next_at = greatest(r.next_at, excluded.next_at)
    returning 0::float8";

pub(crate) struct Rates {
    node: NodeId,
    cluster: ClusterView,
    peers: Peers,
    database: DatabaseHandle,
    /// When the next token is due, by workflow and function.
    next_tokens: Mutex<HashMap<(String, String), Instant>>,
}

impl Rates {
    pub fn new(node: NodeId, cluster: ClusterView, peers: Peers, database: DatabaseHandle) -> Self {
        Self { node, cluster, peers, database, next_tokens: Mutex::default() }
    }

    /// Waits until one call of the function may begin.
    pub async fn acquire(&self, workflow: &str, function: &Function) {
        let spacing = function.spacing.unwrap_or_default();
        if let Some(delay) =
            self.ask_database(GRANT, workflow, function, spacing.mul_f64(MARGIN)).await
        {
            return tokio::time::sleep(delay).await;
        }
        let function = &function.name;
        let path = format!("/peer/rate-tokens/{workflow}/{function}/{}", spacing.as_nanos());
        let delay = self.ask_first(workflow, &path).await;
        tokio::time::sleep(
            delay.unwrap_or_else(|| self.grant(workflow.into(), function.into(), spacing)),
        )
        .await;
    }

    /// Has no new token of the function granted for that long.
    pub async fn hold(&self, workflow: &str, function: &Function, time: Duration) {
        self.ask_database(PUT_OFF, workflow, function, time).await;
        let path = format!("/peer/rate-holds/{workflow}/{}/{}", function.name, time.as_nanos());
        if self.ask_first(workflow, &path).await.is_none() {
            self.put_off(workflow.into(), function.name.clone(), time);
        }
    }

    /// Puts the next token off until that time has passed, and returns the wait for it.
    pub fn put_off(&self, workflow: String, function: String, time: Duration) -> Duration {
        let (now, mut next_tokens) = (Instant::now(), self.next_tokens.lock());
        let next = next_tokens.entry((workflow, function)).or_insert(now);
        *next = (now + time).max(*next);
        *next - now
    }

    /// Returns None if the rate is not slow, or no database answers.
    async fn ask_database(
        &self,
        sql: &'static str,
        workflow: &str,
        function: &Function,
        time: Duration,
    ) -> Option<Duration> {
        let client = self.database.get().filter(|_| function.spacing >= Some(SLOW))?;
        let (name, seconds) = (&function.name, time.as_secs_f64());
        let row =
            client.query_row(Purpose::Lookup, sql, &[&workflow, name, &seconds]).await.ok()??;
        Some(Duration::try_from_secs_f64(row.get(0)).unwrap_or_default())
    }

    /// Asks the agent that grants the workflow's tokens. Returns None if that is this one.
    async fn ask_first(&self, workflow: &str, path: &str) -> Option<Duration> {
        let cluster = self.cluster.borrow().clone();
        let coordinator = cluster.coordinators.get(workflow).map(|coordinator| coordinator.node);
        let candidates =
            coordinator.into_iter().chain(cluster.members.iter().map(|member| member.id));
        for node in candidates.take_while(|node| *node != self.node).collect::<Vec<_>>() {
            if let Some(delay) = self.ask(node, path).await {
                return Some(delay);
            }
        }
        None
    }

    /// Grants the next token, and returns how long the caller must wait for it.
    pub fn grant(&self, workflow: String, function: String, spacing: Duration) -> Duration {
        let (now, mut next_tokens) = (Instant::now(), self.next_tokens.lock());
        next_tokens.retain(|_, next| *next > now);
        let next = next_tokens.entry((workflow, function)).or_insert(now);
        let delay = *next - now;
        *next += spacing.mul_f64(MARGIN);
        delay
    }

    async fn ask(&self, node: NodeId, path: &str) -> Option<Duration> {
        let answer =
            self.peers.ask(node, Request::post(path).body(Body::empty()).ok()?).await.ok()?;
        serde_json::from_slice(&to_bytes(answer.into_body(), 1 << 10).await.ok()?).ok()
    }
}
