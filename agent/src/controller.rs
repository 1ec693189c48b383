//! Asks things of the controller, over the connection that `cluster::link` keeps.

use std::io;

use bytes::Bytes;
use levada_net::link;
use levada_proto::control::Request;
use levada_proto::{Plan, PlanId, SharedPlan, audit};
use levada_system::blocking;
use levada_workflow::pack::MAX_TAR_BYTES;
use quinn::{Connection, RecvStream};
use tokio::sync::watch;

#[derive(Clone, Default)]
pub(crate) struct ControllerHandle(watch::Sender<Option<Connection>>);

impl ControllerHandle {
    pub fn set_connection(&self, connection: Option<Connection>) {
        self.0.send_replace(connection);
    }

    pub fn is_connected(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Returns a receiver that wakes whenever the connection is made or lost.
    pub fn subscribe(&self) -> watch::Receiver<Option<Connection>> {
        self.0.subscribe()
    }

    pub fn say_goodbye(&self) {
        self.0.borrow().iter().for_each(|connection| connection.close(0u32.into(), b""));
    }

    /// Fetches a version's pack. Waits for the controller if it is not connected.
    pub async fn fetch_pack(&self, version: &str) -> io::Result<Vec<u8>> {
        _ = self.0.subscribe().wait_for(Option::is_some).await;
        let mut answer = self.ask(&Request::Pack(version.to_owned()), Bytes::new()).await?;
        answer.read_to_end(MAX_TAR_BYTES).await.map_err(io::Error::other)
    }

    /// Fetches a large plan. Returns `None` if the controller no longer has it.
    pub async fn fetch_plan(&self, id: PlanId) -> io::Result<Option<SharedPlan>> {
        let mut answer = self.ask(&Request::Plan(id), Bytes::new()).await?;
        let json = answer.read_to_end(MAX_TAR_BYTES).await.map_err(io::Error::other)?;
        blocking(move || Ok(serde_json::from_slice::<Option<Plan>>(&json)?.map(Into::into))).await
    }

    /// Fetches a secret's revision and value.
    pub async fn fetch_secret(&self, name: &str) -> io::Result<Option<(u64, String)>> {
        link::read_frame(&mut self.ask(&Request::Secret(name.to_owned()), Bytes::new()).await?)
            .await
    }

    /// Adds entries to the audit log. Returns false if the controller could not save them.
    pub async fn audit(&self, entries: Vec<audit::Entry>) -> io::Result<bool> {
        link::read_frame(&mut self.ask(&Request::Audit(entries), Bytes::new()).await?).await
    }

    /// Passes on a client's request, and returns the status and body of the answer.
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
