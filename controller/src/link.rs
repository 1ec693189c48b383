//! The controller's end of each agent's connection.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::header;
use levada_net::link;
use levada_proto::NodeId;
use levada_proto::control::{Claim, Greeting, LastKnown, Request, ToAgent};
use levada_workflow::pack::MAX_TAR_BYTES;
use quinn::{Connection, ConnectionError, Incoming, RecvStream, SendStream};
use tokio::io::AsyncReadExt;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;
use tower::ServiceExt;

use crate::audit::AuditLog;
use crate::error::Error;
use crate::handle::ClusterHandle;
use crate::members::Members;
use crate::packs::Packs;
use crate::secrets::Secrets;
use crate::sessions::Session;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes of a greeting that are read. It is small, since anyone may send a greeting.
const MAX_GREETING_BYTES: u64 = 4096;
/// The time over which the announcement of a change is spread, for each pair of agents. Every agent
/// is told of every other, so the cost grows with the square of their number. Changes made
/// meanwhile go out together with the first.
const SPREAD_PER_PAIR: Duration = Duration::from_micros(4);

/// Accepts the agents' connections and serves them.
pub(crate) struct Links {
    pub cluster: ClusterHandle,
    pub members: Members,
    pub packs: Arc<Packs>,
    pub secrets: Arc<Secrets>,
    pub audit: AuditLog,
    /// The controller's HTTP routes, for the requests that agents pass on.
    pub routes: Router,
    /// Notified when an agent has connected.
    pub arrivals: Arc<Notify>,
    /// Limits how many large plans are encoded and sent at once.
    pub plan_transfers: Semaphore,
}

impl Links {
    /// Serves a connection for as long as this controller leads.
    pub fn accept(self: &Arc<Self>, incoming: Incoming) {
        let deposed = self.cluster.ledger.deposed.clone();
        tokio::spawn(deposed.run_until_cancelled_owned(self.clone().serve(incoming)));
    }

    /// Greets an agent, and serves its connection until that breaks.
    async fn serve(self: Arc<Self>, incoming: Incoming) -> io::Result<()> {
        let greeted = async {
            let connection = link::accept(incoming).await?;
            let (send, mut receive) = connection.accept_bi().await?;
            let greeting: Greeting =
                link::read_frame(&mut (&mut receive).take(MAX_GREETING_BYTES)).await?;
            io::Result::Ok((connection, send, receive, greeting))
        };
        let (connection, mut send, mut receive, greeting) =
            timeout(GREETING_TIMEOUT, greeted).await??;
        let member = match &greeting.claim {
            Claim::Controller { token } => {
                let enrolment = self.members.enrol_controller(token).map_err(|why| why.to_string());
                link::write_frame(&mut send, &enrolment).await?;
                return Ok(timeout(GREETING_TIMEOUT, connection.closed()).await.map(drop)?);
            }
            &Claim::Member(node) if link::is_node(&connection, node) => Some(node),
            Claim::Member(_) => return Err(io::Error::other("its certificate names another node")),
            Claim::Newcomer { .. } => None,
        };
        let known = match member {
            Some(_) => timeout(GREETING_TIMEOUT, link::read_frame(&mut receive)).await??,
            None => LastKnown::default(),
        };
        // A node's certificate names the address that it claims. With the controller's address,
        // clients would take the node for the controller.
        let (claimed, seen) =
            (greeting.address.ip(), connection.remote_address().ip().to_canonical());
        let is_ours = self.cluster.current().controllers().iter().any(|own| own.ip() == claimed);
        let welcome =
            match is_ours && seen != claimed && !seen.is_loopback() && !claimed.is_loopback() {
                true => {
                    Err(format!("{claimed} is the controller's address; give the node its own"))
                }
                false => match self.members.welcome(greeting, known, &connection).await {
                    // A member stops when it is refused, but tries again when the connection
                    // breaks.
                    Err(Error::Deposed) => return Err(io::Error::other(Error::Deposed)),
                    Err(Error::Io(error)) if member.is_some() => {
                        tracing::error!("cannot take a node back: {error}");
                        return Err(error);
                    }
                    welcome => welcome.map_err(|error| error.to_string()),
                },
            };
        link::write_frame(&mut send, &welcome).await?;
        let Some(node) = member.filter(|_| welcome.is_ok()) else {
            // Closing first could lose the answer.
            return Ok(timeout(GREETING_TIMEOUT, connection.closed()).await.map(drop)?);
        };

        self.cluster.sessions.send_modify(|sessions| {
            let older = sessions.insert(node, Session::new(Some(connection.clone())));
            older
                .and_then(|older| older.connection)
                .inspect(|older| older.close(0u32.into(), b"replaced"));
        });
        self.arrivals.notify_one();
        let Err(broken) = tokio::select! {
            broken = self.send_updates(node, send) => broken,
            broken = self.read_reports(node, &connection, receive) => broken,
            broken = self.answer_all(&connection) => broken,
        };
        // Only an agent that said goodbye is surely gone. Any other is judged by its silence.
        if let Some(ConnectionError::ApplicationClosed(_)) = connection.close_reason() {
            tracing::debug!("node {} said goodbye", node.0);
            self.cluster
                .sessions
                .send_modify(|all| all.retain(|_, known| !known.is_on(&connection)));
        }
        connection.close(0u32.into(), b"");
        Err(broken)
    }

    /// Sends the agent each new description of the cluster, and each new certificate.
    async fn send_updates(&self, node: NodeId, mut stream: SendStream) -> io::Result<Infallible> {
        let mut cluster = self.cluster.ledger.view();
        let first = ToAgent::Cluster(cluster.borrow_and_update().clone());
        link::write_frame(&mut stream, &first).await?;
        let (mut renewal, began) = (self.members.renewals(), Instant::now());
        loop {
            let message = tokio::select! {
                Ok(()) = cluster.changed() => {
                    let members = cluster.borrow().members.len() as u32;
                    sleep_to_next_period(began, SPREAD_PER_PAIR * members.pow(2)).await;
                    ToAgent::Cluster(cluster.borrow_and_update().clone())
                }
                _ = renewal.tick() => ToAgent::Certificate(self.members.certify(node).await.map_err(io::Error::other)?.certificate),
            };
            link::write_frame(&mut stream, &message).await?;
        }
    }

    /// Reads the agent's reports.
    async fn read_reports(
        &self,
        node: NodeId,
        connection: &Connection,
        mut stream: RecvStream,
    ) -> io::Result<Infallible> {
        loop {
            let report = link::read_frame(&mut stream).await?;
            let known = self.cluster.sessions.send_if_modified(|sessions| {
                let session = sessions.get_mut(&node).filter(|session| session.is_on(connection));
                session
                    .map(|session| {
                        *session = Session {
                            report,
                            has_reported: true,
                            ..Session::new(Some(connection.clone()))
                        }
                    })
                    .is_some()
            });
            if !known {
                return Err(io::Error::other("it was given up for gone, and must connect again"));
            }
        }
    }

    /// Answers each of the agent's requests in a task of its own.
    async fn answer_all(self: &Arc<Self>, connection: &Connection) -> io::Result<Infallible> {
        loop {
            let (send, receive) = connection.accept_bi().await?;
            tokio::spawn(self.clone().answer(send, receive));
        }
    }

    async fn answer(
        self: Arc<Self>,
        mut send: SendStream,
        mut receive: RecvStream,
    ) -> io::Result<()> {
        let body = match link::read_frame(&mut receive).await? {
            Request::Pack(version) => return self.packs.send(&version, &mut send).await,
            Request::Plan(id) => {
                let _permit = self.plan_transfers.acquire().await;
                let cluster = self.cluster.current();
                let json = levada_system::blocking(move || {
                    let deployment = cluster.deployments.iter().find(|it| it.id == id);
                    serde_json::to_vec(&deployment.map(|it| &*it.plan))
                });
                return Ok(send.write_chunk(json.await?.into()).await?);
            }
            Request::Audit(entries) => {
                let is_saved = self.audit.append(entries).await.is_ok();
                return link::write_frame(&mut send, &is_saved).await;
            }
            Request::Secret(name) => {
                return link::write_frame(&mut send, &self.secrets.open(&name).await).await;
            }
            Request::Http { method, uri, authorization } => {
                let body = RecvStream::read_to_end(&mut receive, MAX_TAR_BYTES)
                    .await
                    .map_err(io::Error::other)?;
                let request = axum::http::Request::builder().method(&*method).uri(uri);
                let request =
                    request.header(header::AUTHORIZATION, authorization).body(Body::from(body));
                let Ok(response) =
                    self.routes.clone().oneshot(request.map_err(io::Error::other)?).await;
                link::write_frame(&mut send, &response.status().as_u16()).await?;
                to_bytes(response.into_body(), usize::MAX).await.map_err(io::Error::other)?
            }
        };
        Ok(send.write_chunk(body).await?)
    }
}

/// Sleeps until a whole number of periods has passed since `began`. That time differs by
/// connection, which spreads the messages out.
async fn sleep_to_next_period(began: Instant, period: Duration) {
    // A timer cannot wait for less than a millisecond.
    if period > Duration::from_millis(1) {
        let passed = began.elapsed().as_nanos() % period.as_nanos();
        tokio::time::sleep(period - Duration::from_nanos(passed as u64)).await;
    }
}
