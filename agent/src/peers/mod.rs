//! Carries the engine's messages to and from the other agents, over QUIC with mutual TLS.

mod context;
mod link;
mod requests;
mod transfer;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::response::Response;
pub(crate) use context::LinkContext;
use levada_engine::Event;
use levada_net::link::{accept, is_node, read_frame, write_frame};
use levada_proto::NodeId;
use levada_proto::cluster::Member;
use levada_proto::peer::Message;
use link::{Channel, Link};
use quinn::{Connection, Incoming};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;
use tokio::time::timeout;

/// How long a node that has dialled may wait for this one to learn that it is a member.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Peers {
    context: LinkContext,
    peers: watch::Sender<FxHashMap<NodeId, Arc<Peer>>>,
}

struct Peer {
    address: watch::Sender<SocketAddr>,
    accepted: mpsc::Sender<Channel>,
    outbox: mpsc::UnboundedSender<Message>,
    connection: watch::Receiver<Option<Connection>>,
    task: AbortHandle,
}

impl Peers {
    pub fn start(context: LinkContext) -> Self {
        let peers = Self { context, peers: watch::Sender::default() };
        tokio::spawn(peers.clone().accept_all());
        peers
    }

    /// Queues a message. With no connection it is dropped, and the engine is about to hear of the
    /// loss.
    pub fn send(&self, node: NodeId, message: Message) {
        // The connection stays borrowed, or its link could empty the outbox just before the push.
        if let Some(peer) = self.peers.borrow().get(&node)
            && let connection = peer.connection.borrow()
            && connection.is_some()
        {
            self.context.metrics.peer_messages.inc_by((!message.kind.is_upkeep()).into());
            _ = peer.outbox.send(message);
        }
    }

    /// Sends an HTTP request to a node.
    pub async fn ask(&self, node: NodeId, request: Request) -> io::Result<Response> {
        let connection =
            self.peers.borrow().get(&node).and_then(|peer| peer.connection.borrow().clone());
        requests::ask(connection.ok_or(io::ErrorKind::NotConnected)?, request).await
    }

    /// Returns the body of a node's answer to a `GET`. A status other than success is an error.
    pub async fn fetch(&self, node: NodeId, path: String) -> io::Result<Bytes> {
        let request = Request::get(path).body(Body::empty()).map_err(io::Error::other)?;
        let response = self.ask(node, request).await?;
        if !response.status().is_success() {
            return Err(io::Error::other(response.status().to_string()));
        }
        to_bytes(response.into_body(), usize::MAX).await.map_err(io::Error::other)
    }

    pub fn is_connected(&self, node: NodeId) -> bool {
        self.peers.borrow().get(&node).is_some_and(|peer| peer.connection.borrow().is_some())
    }

    pub fn connected(&self) -> Vec<NodeId> {
        let all = Vec::from_iter(self.peers.borrow().keys().copied());
        all.into_iter().filter(|node| self.is_connected(*node)).collect()
    }

    pub fn set_members(&self, members: &[Member]) {
        self.peers.send_modify(|peers| {
            for (id, peer) in
                peers.extract_if(|id, _| members.iter().all(|member| member.id != *id))
            {
                peer.task.abort();
                peer.connection
                    .borrow()
                    .as_ref()
                    .inspect(|open| open.close(0u32.into(), b"removed"));
                self.context.shards.tell_engine(Event::NodeLost(id));
            }
            for member in members.iter().filter(|member| member.id != self.context.node) {
                let peer = peers.entry(member.id).or_insert_with(|| self.add(member));
                peer.address
                    .send_if_modified(|known| std::mem::replace(known, member.address) != *known);
            }
        });
    }

    /// Waits until there is a connection to each of these nodes.
    pub async fn reach(self, nodes: Vec<NodeId>) {
        for node in nodes {
            let connection = self.peers.borrow().get(&node).map(|peer| peer.connection.clone());
            if let Some(mut connection) = connection {
                _ = connection.wait_for(Option::is_some).await;
            }
        }
    }

    fn add(&self, member: &Member) -> Arc<Peer> {
        let (address, address_seen) = watch::channel(member.address);
        let (accepted, channels) = mpsc::channel(1);
        let (outbox, messages) = mpsc::unbounded_channel();
        let (set_connection, connection) = watch::channel(None);
        let link = Link {
            context: self.context.clone(),
            peer: member.id,
            address: address_seen,
            accepted: channels,
            outbox: messages,
            connection: set_connection,
        };
        let task = tokio::spawn(link.run()).abort_handle();
        Arc::new(Peer { address, accepted, outbox, connection, task })
    }

    async fn accept_all(self) {
        while let Some(incoming) = self.context.endpoint.accept().await {
            tokio::spawn(timeout(GREETING_TIMEOUT, self.clone().greet(incoming)));
        }
    }

    async fn greet(self, incoming: Incoming) -> io::Result<()> {
        let connection = accept(incoming).await?;
        let (mut send, mut receive) = connection.accept_bi().await?;
        let node: NodeId = read_frame(&mut receive).await?;
        if !is_node(&connection, node) {
            return Err(io::Error::other("its certificate names another node"));
        }
        let mut peers = self.peers.subscribe();
        let known = peers.wait_for(|peers| peers.contains_key(&node)).await;
        let peer = known.map(|peers| peers[&node].clone()).map_err(io::Error::other)?;
        write_frame(&mut send, &self.context.node).await?;
        _ = peer.accepted.send(Channel { connection, send, receive }).await;
        Ok(())
    }
}
