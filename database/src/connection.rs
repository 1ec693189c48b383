//! One connection to the primary, with the statements that it has prepared.

use std::collections::HashMap;
use std::error::Error as _;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Error, Statement};

use crate::settings::{Server, Settings};

/// The version of the schema that this release makes.
pub(crate) const SCHEMA_VERSION: i32 = 1;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// The start that each host has on the next, so that a dead one costs no more than this.
const HEAD_START: Duration = Duration::from_millis(100);

const NO_ANSWER: &str = "no answer, or no standby to commit to";

/// The server ends a session whose client has gone. Plans that are made while a table is small
/// must stay good as it grows, so they avoid scans.
const SESSION: &str = "
    set tcp_keepalives_idle = 5; set tcp_keepalives_interval = 1; set tcp_keepalives_count = 3;
    set default_transaction_isolation = 'read committed'; set jit = off;
    set enable_seqscan = off; set enable_hashjoin = off; set enable_mergejoin = off;
    set lock_timeout = '2s'";

/// This writes, and so waits for the synchronous standby. A primary that was replaced never
/// answers. One that has restarted shows nothing that the standby lacks. Later handshakes give up
/// on the row's lock, or their sessions would pile up behind the one that waits.
const HANDSHAKE: &str = "
    update levada.installation set connections = connections + 1 returning cluster, oldest_version";

pub(crate) struct Connection {
    pub client: tokio_postgres::Client,
    /// The index of its server in the settings.
    pub server: usize,
    statements: Mutex<HashMap<&'static str, Statement>>,
    task: AbortHandle,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Connection {
    /// Connects to whichever server takes writes, trying `first` before the others.
    pub async fn open(settings: &Settings, first: usize) -> Result<Self, String> {
        let count = settings.servers.len();
        let attempt = async |rank: usize| {
            if rank > 0 {
                sleep(HEAD_START * rank as u32).await;
            }
            let index = (first + rank) % count;
            let opened = timeout(CONNECT_TIMEOUT, Self::open_at(settings, index)).await;
            let opened = opened.unwrap_or_else(|_| Err(NO_ANSWER.into()));
            opened.map_err(|why| format!("{}: {why}", settings.servers[index].name))
        };
        let (mut attempts, mut causes) = (FuturesUnordered::new(), Vec::new());
        for rank in 0..count {
            attempts.push(attempt(rank));
        }
        while let Some(outcome) = attempts.next().await {
            match outcome {
                Ok(connection) => return Ok(connection),
                Err(cause) => causes.push(cause),
            }
        }
        causes.sort();
        Err(causes.join("; "))
    }

    async fn open_at(settings: &Settings, server: usize) -> Result<Self, String> {
        let Server { config, .. } = &settings.servers[server];
        let connected = config.connect(settings.tls.clone()).await;
        let (client, socket) = connected.map_err(|why| describe(&why))?;
        let task = tokio::spawn(socket).abort_handle();
        let connection = Self { client, server, statements: Mutex::default(), task };
        connection.client.batch_execute(SESSION).await.map_err(|why| describe(&why))?;
        let (cluster, oldest_version) = match connection.client.query_one(HANDSHAKE, &[]).await {
            Ok(row) => (row.get::<_, Option<String>>(0), row.get(1)),
            Err(why) if why.code() == Some(&SqlState::UNDEFINED_TABLE) => (None, 0),
            Err(why) if why.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                return Err(NO_ANSWER.into());
            }
            Err(why) => return Err(describe(&why)),
        };
        connection
            .client
            .batch_execute("reset lock_timeout")
            .await
            .map_err(|why| describe(&why))?;
        match (&settings.cluster, cluster) {
            _ if oldest_version > SCHEMA_VERSION => Err("a newer Levada has changed it".into()),
            (Some(_), None) => Err("it holds no cluster; check its name, or restore it".into()),
            (Some(own), Some(its)) if *own != its => Err("it holds another cluster".into()),
            _ => Ok(connection),
        }
    }

    pub async fn prepared(&self, sql: &'static str) -> Result<Statement, Error> {
        if let Some(statement) = self.statements.lock().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.client.prepare(sql).await?;
        self.statements.lock().insert(sql, statement.clone());
        Ok(statement)
    }
}

/// Words an error. It leaves out the server's details, which may quote rows.
pub(crate) fn describe(error: &Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().to_owned(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}
