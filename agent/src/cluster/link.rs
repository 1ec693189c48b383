//! The connection to the controller, made again whenever it breaks. No run waits for it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use levada_api::ClusterView;
use levada_net::tls::Credentials;
use levada_net::{leader, link};
use levada_proto::cluster::Cluster;
use levada_proto::control::{
    Claim, DatabaseAddress, Greeting, LastKnown, Membership, ToAgent, Welcome,
};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::join::Saved;
use super::reports::Reporter;
use crate::controller::ControllerHandle;
use crate::database::DatabaseHandle;
use crate::error::Error;

const REDIAL_DELAY: Duration = Duration::from_millis(250);
const LOOKUP_PATIENCE: Duration = Duration::from_millis(250);

pub(crate) struct Link {
    pub endpoint: Endpoint,
    pub credentials: Arc<Credentials>,
    pub membership: Membership,
    pub saved: Option<Saved>,
    pub address: SocketAddr,
    pub reporter: Reporter,
    /// What the controller last said.
    pub cluster: watch::Sender<Option<Arc<Cluster>>>,
    /// The description in force. Until the controller has sent one, it is the one that was on disk.
    pub in_force: ClusterView,
    pub handle: ControllerHandle,
    pub database: DatabaseHandle,
    /// The database's address, as the controller last gave it.
    pub offered: watch::Sender<Option<DatabaseAddress>>,
}

impl Link {
    /// Keeps connecting. Returns only if the controller turns this node away.
    pub async fn keep(self) -> Error {
        let (mut should_warn, mut listed) = (true, Vec::new());
        loop {
            let controllers = self.controllers(&listed);
            let broken = match self.connect(&controllers).await {
                Ok(Err(refusal)) => return Error::Refused(refusal),
                Ok(Ok((connection, send, receive))) => {
                    if !std::mem::replace(&mut should_warn, true) {
                        tracing::info!("the controller is back");
                    }
                    self.handle.set_connection(Some(connection.clone()));
                    let clusters = self.cluster.subscribe();
                    let Err(broken) = tokio::select! {
                        broken = self.hear_all(receive) => broken,
                        broken = self.reporter.report_all(send, clusters) => broken,
                        broken = self.reporter.answer_all(&connection) => broken,
                    };
                    self.handle.set_connection(None);
                    broken
                }
                Err(broken) => {
                    // Every controller may have been replaced while this node was down.
                    listed = timeout(LOOKUP_PATIENCE, self.database.controllers())
                        .await
                        .unwrap_or(listed);
                    broken
                }
            };
            if std::mem::take(&mut should_warn) {
                let controller = leader::list(&controllers);
                tracing::warn!("cannot reach the controller at {controller}: {broken}; runs go on");
            }
            tokio::time::sleep(REDIAL_DELAY).await;
        }
    }

    /// Returns every address at which the leader may be. `listed` are those in the database.
    fn controllers(&self, listed: &[SocketAddr]) -> Vec<SocketAddr> {
        let (Membership { controller, standbys, .. }, known) =
            (&self.membership, self.last_known());
        let described = known.database.iter().flat_map(|database| database.controllers.keys());
        let all: BTreeSet<_> =
            described.chain(listed).chain(standbys).chain([controller]).collect();
        all.into_iter().copied().collect()
    }

    async fn connect(
        &self,
        controllers: &[SocketAddr],
    ) -> io::Result<Result<(Connection, SendStream, RecvStream), String>> {
        let connection = leader::connect(&self.endpoint, controllers).await?;
        let (mut send, mut receive) = connection.open_bi().await?;
        let claim = Claim::Member(self.membership.node);
        link::write_frame(
            &mut send,
            &Greeting { claim, address: self.address, capacity: self.reporter.capacity },
        )
        .await?;
        let known = self.last_known();
        link::write_frame(
            &mut send,
            &LastKnown::new(&self.membership.name, self.reporter.offer.clone(), &known),
        )
        .await?;
        match link::read_frame(&mut receive).await? {
            Ok(Welcome { database: None, .. }) if self.database.get().is_some() => {
                return Err(io::Error::other(
                    "it has no --database, and this node's runs are in one",
                ));
            }
            Ok(Welcome { certificate, database, .. }) => {
                self.offered.send_if_modified(|known| std::mem::replace(known, database) != *known);
                self.renew(certificate).await
            }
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
                ToAgent::Cluster(cluster)
                    if (1..self.last_known().term()).contains(&cluster.term()) =>
                {
                    return Err(io::Error::other("another controller has taken its place"));
                }
                ToAgent::Cluster(cluster) => {
                    if let Some(cluster) = self.with_plans(cluster).await? {
                        self.cluster.send_replace(Some(cluster));
                    }
                }
                ToAgent::Certificate(certificate) => self.renew(certificate).await,
            }
        }
    }

    fn last_known(&self) -> Arc<Cluster> {
        self.cluster.borrow().clone().unwrap_or_else(|| self.in_force.borrow().clone())
    }

    /// Fills in the large plans that a description leaves out, fetching those that are new.
    /// Returns `None` if the controller has forgotten one, since a later description is on its way.
    async fn with_plans(&self, mut cluster: Arc<Cluster>) -> io::Result<Option<Arc<Cluster>>> {
        let known = self.last_known();
        let deployments = Arc::make_mut(&mut cluster).deployments.iter_mut();
        for deployment in deployments.filter(|deployment| deployment.plan.is_missing()) {
            let plan = match known.deployments.iter().find(|old| old.id == deployment.id) {
                Some(old) => Some(old.plan.clone()),
                None => self.handle.fetch_plan(deployment.id).await?,
            };
            let Some(plan) = plan else { return Ok(None) };
            Arc::make_mut(deployment).plan = plan;
        }
        Ok(Some(cluster))
    }
}
