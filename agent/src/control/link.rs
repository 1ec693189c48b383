//! The connection to the controller, made again whenever it breaks. No run waits for it.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use levada_api::ClusterView;
use levada_net::link;
use levada_net::tls::{CONTROLLER_NAME, Credentials};
use levada_proto::cluster::{Capacity, Cluster};
use levada_proto::control::{
    Claim, Greeting, HEARTBEAT, LastKnown, Membership, Question, Report, Request, ToAgent, Welcome,
};
use levada_workflow::pack::MAX_TAR_BYTES;
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use tokio::sync::watch;

use super::{Handed, Saved, VersionsHandle, kept_runs};
use crate::Error;
use crate::home::Home;
use crate::metrics::Metrics;
use crate::store::Quota;

const REDIAL_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Link {
    pub endpoint: Endpoint,
    pub credentials: Arc<Credentials>,
    pub membership: Membership,
    pub saved: Option<Saved>,
    pub address: SocketAddr,
    pub capacity: Capacity,
    pub quota: Arc<Quota>,
    pub metrics: Arc<Metrics>,
    pub home: Arc<Home>,
    pub versions: VersionsHandle,
    pub handed: Handed,
    /// What the controller last said.
    pub cluster: watch::Sender<Option<Arc<Cluster>>>,
    /// Before the controller has said anything, this is what was on disk.
    pub in_force: ClusterView,
    pub report: watch::Receiver<Report>,
    pub handle: ControllerHandle,
}

/// For asking things of the controller.
#[derive(Clone, Default)]
pub(crate) struct ControllerHandle(watch::Sender<Option<Connection>>);

impl Link {
    /// Returns only if the controller turns this node away.
    pub async fn keep(self) -> Error {
        let mut is_news = true;
        loop {
            let broken = match self.connect().await {
                Ok(Err(refusal)) => return Error::Refused(refusal),
                Ok(Ok((connection, send, receive))) => {
                    if !std::mem::replace(&mut is_news, true) {
                        tracing::info!("the controller is back");
                    }
                    self.handle.0.send_replace(Some(connection.clone()));
                    let clusters = self.cluster.subscribe();
                    let Err(broken) = tokio::select! {
                        broken = self.hear_all(receive) => broken,
                        broken = self.report_all(send, clusters) => broken,
                        broken = self.answer_all(&connection) => broken,
                    };
                    self.handle.0.send_replace(None);
                    broken
                }
                Err(broken) => broken,
            };
            if std::mem::take(&mut is_news) {
                let controller = self.membership.controller;
                tracing::warn!("cannot reach the controller at {controller}: {broken}; runs go on");
            }
            tokio::time::sleep(REDIAL_DELAY).await;
        }
    }

    async fn connect(&self) -> io::Result<Result<(Connection, SendStream, RecvStream), String>> {
        let connection =
            link::connect(&self.endpoint, self.membership.controller, CONTROLLER_NAME).await?;
        let (mut send, mut receive) = connection.open_bi().await?;
        let claim = Claim::Member(self.membership.node);
        link::write_frame(
            &mut send,
            &Greeting { claim, address: self.address, capacity: self.capacity },
        )
        .await?;
        let known = self.cluster.borrow().clone().unwrap_or_else(|| self.in_force.borrow().clone());
        link::write_frame(&mut send, &LastKnown::new(&self.membership.name, &known)).await?;
        match link::read_frame(&mut receive).await? {
            Ok(Welcome { certificate, .. }) => self.renew(certificate).await,
            Err(refusal) => return Ok(Err(refusal)),
        }
        Ok(Ok((connection, send, receive)))
    }

    async fn renew(&self, certificate: Vec<u8>) {
        self.credentials.renew(certificate.clone());
        let mut membership = self.membership.clone();
        membership.identity.certificate = certificate;
        if let Some(saved) = &self.saved
            && let Err(error) = saved.save_membership(membership).await
        {
            tracing::error!("the new certificate will be lost at a restart: {error}");
        }
    }

    async fn hear_all(&self, mut stream: RecvStream) -> io::Result<Infallible> {
        loop {
            match link::read_frame(&mut stream).await? {
                ToAgent::Cluster(cluster) => _ = self.cluster.send_replace(Some(cluster)),
                ToAgent::Certificate(certificate) => self.renew(certificate).await,
            }
        }
    }

    async fn report_all(
        &self,
        mut stream: SendStream,
        mut clusters: watch::Receiver<Option<Arc<Cluster>>>,
    ) -> io::Result<Infallible> {
        let mut reports = self.report.clone();
        // What was made from the last connection's word may not hold for this one's.
        clusters.changed().await.map_err(io::Error::other)?;
        reports.mark_unchanged();
        loop {
            let is_news = tokio::time::timeout(HEARTBEAT, reports.changed()).await.is_ok();
            let capacity = Capacity { quota_bytes: self.quota.bytes(), ..self.capacity };
            let handed = self.handed.borrow().iter().cloned().collect();
            let mut report = Report { capacity, handed, ..reports.borrow_and_update().clone() };
            if report.draining {
                report.runs = kept_runs::all(&self.home);
            }
            self.metrics
                .controller_messages
                .with_label_values(&[if is_news { "report" } else { "heartbeat" }])
                .inc();
            link::write_frame(&mut stream, &report).await?;
        }
    }

    async fn answer_all(&self, connection: &Connection) -> io::Result<Infallible> {
        loop {
            let (mut send, mut receive) = connection.accept_bi().await?;
            // Errors on one stream are ignored, since the controller may have stopped waiting.
            match link::read_frame(&mut receive).await {
                Ok(Question::Samples) => {
                    _ = link::write_frame(&mut send, &self.metrics.samples()).await;
                }
                Ok(Question::RunsWithSecret(name)) => {
                    let (home, versions) = (self.home.clone(), self.versions.clone());
                    tokio::spawn(async move {
                        tokio::select! {
                            runs = kept_runs::with_secret(&home, &versions, &name) => {
                                _ = link::write_frame(&mut send, &runs).await;
                            }
                            _ = send.stopped() => {}
                        }
                    });
                }
                Err(_) => {}
            }
        }
    }
}

impl ControllerHandle {
    pub fn is_connected(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn say_goodbye(&self) {
        self.0.borrow().iter().for_each(|connection| connection.close(0u32.into(), b""));
    }

    /// Waits for the controller, if it is away.
    pub async fn fetch_pack(&self, version: &str) -> io::Result<Vec<u8>> {
        _ = self.0.subscribe().wait_for(Option::is_some).await;
        let mut answer = self.ask(&Request::Pack(version.to_owned()), Bytes::new()).await?;
        answer.read_to_end(MAX_TAR_BYTES).await.map_err(io::Error::other)
    }

    /// Its revision and value.
    pub async fn fetch_secret(&self, name: &str) -> io::Result<Option<(u64, String)>> {
        link::read_frame(&mut self.ask(&Request::Secret(name.to_owned()), Bytes::new()).await?)
            .await
    }

    /// The status and body of the controller's answer to a client's request.
    pub async fn forward(&self, request: &Request, body: Bytes) -> io::Result<(u16, Vec<u8>)> {
        let mut answer = self.ask(request, body).await?;
        let status = link::read_frame(&mut answer).await?;
        Ok((status, answer.read_to_end(MAX_TAR_BYTES).await.map_err(io::Error::other)?))
    }

    async fn ask(&self, request: &Request, body: Bytes) -> io::Result<RecvStream> {
        let connection = self.0.borrow().clone().ok_or(io::ErrorKind::NotConnected)?;
        let (mut send, receive) = connection.open_bi().await?;
        link::write_frame(&mut send, request).await?;
        send.write_chunk(body).await?;
        Ok(receive)
    }
}
