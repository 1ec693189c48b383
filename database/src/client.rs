//! A daemon's connections to the database, each made when it is needed.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use levada_proto::control::DatabaseAddress;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use crate::connection::{Connection, describe};
use crate::settings::Settings;

/// How long a heartbeat may take before the server counts as lost.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// What a statement is for. Each purpose has a connection, so none waits behind another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Renewing a lease. If that fails or is slow, all connections are given up. So other
    /// statements need no time limit, however long they rightly take.
    Heartbeat,
    Commit,
    Lookup,
    /// Large values, lists and upkeep.
    Bulk,
}

#[derive(Clone)]
pub struct Client(Arc<Shared>);

/// A connection, and the count of resets when it was made.
type Slot = tokio::sync::Mutex<Option<(u64, Arc<Connection>)>>;

struct Shared {
    settings: Mutex<Arc<Settings>>,
    /// One for each purpose.
    connections: [Slot; 4],
    resets: watch::Sender<u64>,
    /// The index of the server that answered last.
    server: AtomicUsize,
    statements: AtomicU64,
}

/// Why a statement has failed. It may have taken effect all the same, unless it has a `state`.
#[derive(Debug)]
struct Failure {
    cause: String,
    state: Option<SqlState>,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the database is unavailable ({})", self.cause)
    }
}

impl std::error::Error for Failure {}

fn unavailable(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::NotConnected, Failure { cause: cause.into(), state: None })
}

fn failed(error: tokio_postgres::Error) -> io::Error {
    let failure = Failure { cause: describe(&error), state: error.code().cloned() };
    io::Error::new(ErrorKind::NotConnected, failure)
}

/// Returns the SQLSTATE with which the server has refused a statement.
pub fn sql_state(error: &io::Error) -> Option<&str> {
    Some(error.get_ref()?.downcast_ref::<Failure>()?.state.as_ref()?.code())
}

fn settings(address: &DatabaseAddress) -> io::Result<Arc<Settings>> {
    let invalid = |why| io::Error::other(format!("cannot use the database's URL: {why}"));
    Settings::new(address).map(Arc::new).map_err(invalid)
}

impl Client {
    pub fn new(address: &DatabaseAddress) -> io::Result<Self> {
        Ok(Self(Arc::new(Shared {
            settings: settings(address)?.into(),
            connections: Default::default(),
            resets: watch::Sender::new(0),
            server: 0.into(),
            statements: 0.into(),
        })))
    }

    /// Goes on with another address.
    pub fn move_to(&self, address: &DatabaseAddress) -> io::Result<()> {
        *self.0.settings.lock() = settings(address)?;
        self.reset();
        Ok(())
    }

    /// Runs one statement. Every error has the kind `NotConnected`.
    pub async fn query(
        &self,
        purpose: Purpose,
        sql: &'static str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> io::Result<Vec<Row>> {
        let work = async {
            let connection = self.connection(purpose).await?;
            let statement = connection.prepared(sql).await.map_err(failed)?;
            self.0.statements.fetch_add((purpose != Purpose::Heartbeat).into(), Relaxed);
            connection.client.query(&statement, parameters).await.map_err(failed)
        };
        if purpose == Purpose::Heartbeat {
            let outcome = timeout(HEARTBEAT_TIMEOUT, work).await;
            let outcome = outcome.unwrap_or_else(|_| Err(unavailable("it does not answer")));
            return outcome.inspect_err(|_| self.reset());
        }
        let mut resets = self.0.resets.subscribe();
        tokio::select! {
            biased;
            outcome = work => outcome,
            _ = resets.changed() => Err(unavailable("the connection was lost")),
        }
    }

    /// Runs a statement that gives at most one row.
    pub async fn query_row(
        &self,
        purpose: Purpose,
        sql: &'static str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> io::Result<Option<Row>> {
        Ok(self.query(purpose, sql, parameters).await?.pop())
    }

    /// Runs several statements as one transaction.
    pub(crate) async fn run_script(&self, sql: &str) -> io::Result<()> {
        self.connection(Purpose::Bulk).await?.client.batch_execute(sql).await.map_err(failed)
    }

    /// Returns the host and port of the server that answered last.
    pub fn server(&self) -> String {
        let servers = &self.0.settings.lock().servers;
        servers[self.0.server.load(Relaxed) % servers.len()].name.clone()
    }

    /// Returns true if a server on another machine is not made to prove who it is.
    pub fn is_unverified(&self) -> bool {
        self.0.settings.lock().is_unverified
    }

    /// Returns how many statements were sent since the last call, without heartbeats.
    pub fn take_statement_count(&self) -> u64 {
        self.0.statements.swap(0, Relaxed)
    }

    /// Records that the database has lost commits which this daemon had seen.
    pub async fn report_rewind(&self) -> io::Result<()> {
        let sql = "update levada.installation set rewound_at = now()";
        self.query(Purpose::Heartbeat, sql, &[]).await.map(drop)
    }

    fn reset(&self) {
        self.0.resets.send_modify(|count| *count += 1);
    }

    async fn connection(&self, purpose: Purpose) -> io::Result<Arc<Connection>> {
        let mut kept = self.0.connections[purpose as usize].lock().await;
        let resets = *self.0.resets.borrow();
        kept.take_if(|(made_at, connection)| *made_at != resets || connection.client.is_closed());
        if let Some((_, connection)) = &*kept {
            return Ok(connection.clone());
        }
        let settings = self.0.settings.lock().clone();
        let opened = Box::pin(Connection::open(&settings, self.0.server.load(Relaxed))).await;
        let connection = Arc::new(opened.map_err(unavailable)?);
        self.0.server.store(connection.server, Relaxed);
        Ok(kept.insert((resets, connection)).1.clone())
    }
}
