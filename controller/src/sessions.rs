//! What the controller knows of each agent that may be alive.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use levada_net::link;
use levada_proto::NodeId;
use levada_proto::control::{Question, Report};
use quinn::Connection;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

pub(crate) type Sessions = BTreeMap<NodeId, Session>;

pub(crate) struct Session {
    /// The agent's connection, or `None` until it has connected to this controller.
    pub connection: Option<Connection>,
    /// The agent's latest report.
    pub report: Report,
    pub has_reported: bool,
    /// When the latest report came, or the session began if none has.
    pub heard: Instant,
}

impl Session {
    pub fn new(connection: Option<Connection>) -> Self {
        Self { connection, report: Report::default(), has_reported: false, heard: Instant::now() }
    }

    pub fn is_on(&self, connection: &Connection) -> bool {
        self.connection.as_ref().is_some_and(|own| own.stable_id() == connection.stable_id())
    }
}

pub(crate) fn is_connected(sessions: &Sessions, node: NodeId) -> bool {
    sessions.get(&node).is_some_and(|session| session.connection.is_some())
}

/// Asks an agent a question, and waits up to `limit` for the answer.
pub(crate) async fn ask<T: DeserializeOwned>(
    agent: &Connection,
    question: &Question,
    limit: Duration,
) -> io::Result<T> {
    let exchange = async {
        let (mut send, mut receive) = agent.open_bi().await?;
        link::write_frame(&mut send, question).await?;
        link::read_frame(&mut receive).await
    };
    timeout(limit, exchange).await?
}
