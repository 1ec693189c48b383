//! The connection to one peer. The node with the lower id dials.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use levada_engine::Event;
use levada_net::{link, tls, wire};
use levada_proto::NodeId;
use levada_proto::peer::Message;
use quinn::{Connection, RecvStream, SendStream};
use tokio::io::BufReader;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::context::LinkContext;
use super::{requests, transfer};

const REDIAL_DELAY: Duration = Duration::from_millis(250);
/// Small messages that are waiting go out together, up to about this much.
const BATCH_BYTES: usize = 64 << 10;

/// A connection, with its stream for small messages.
pub(super) struct Channel {
    pub connection: Connection,
    pub send: SendStream,
    pub receive: RecvStream,
}

pub(super) struct Link {
    pub context: LinkContext,
    pub peer: NodeId,
    pub address: watch::Receiver<SocketAddr>,
    pub accepted: mpsc::Receiver<Channel>,
    pub outbox: mpsc::UnboundedReceiver<Message>,
    pub connection: watch::Sender<Option<Connection>>,
}

impl Link {
    pub async fn run(mut self) {
        let mut next = None;
        loop {
            let channel = match next.take() {
                Some(channel) => channel,
                None => self.connect().await,
            };
            let connection = channel.connection.clone();
            self.connection.send_replace(Some(connection.clone()));
            self.context.shards.tell_engine(Event::NodeBack(self.peer));
            tokio::select! {
                Err(error) = carry(channel, self.peer, &mut self.outbox, &self.context) => {
                    tracing::debug!("lost node {}: {error}", self.peer.0);
                }
                Some(newer) = self.accepted.recv() => next = Some(newer),
            }
            // Messages may have been lost, so both sides must count each other as lost.
            connection.close(0u32.into(), b"");
            self.connection.send_replace(None);
            self.context.shards.tell_engine(Event::NodeLost(self.peer));
            while self.outbox.try_recv().is_ok() {}
        }
    }

    async fn connect(&mut self) -> Channel {
        loop {
            let channel = match self.context.node < self.peer {
                true => {
                    let address = *self.address.borrow_and_update();
                    tokio::select! {
                        channel = dial(&self.context, self.peer, address) => {
                            channel.inspect_err(|error| link::warn_of_other_release(address, error)).ok()
                        }
                        Ok(()) = self.address.changed() => continue,
                    }
                }
                false => self.accepted.recv().await,
            };
            match channel {
                Some(channel) => return channel,
                None => _ = tokio::time::timeout(REDIAL_DELAY, self.address.changed()).await,
            }
        }
    }
}

async fn dial(context: &LinkContext, peer: NodeId, address: SocketAddr) -> io::Result<Channel> {
    let connection = link::connect(&context.endpoint, address, &tls::node_name(peer)).await?;
    let (mut send, mut receive) = connection.open_bi().await?;
    link::write_frame(&mut send, &context.node).await?;
    // The peer answers once it knows that this node is a member.
    link::read_frame::<NodeId>(&mut receive).await?;
    Ok(Channel { connection, send, receive })
}

async fn carry(
    Channel { connection, send, receive }: Channel,
    peer: NodeId,
    outbox: &mut mpsc::UnboundedReceiver<Message>,
    context: &LinkContext,
) -> io::Result<Infallible> {
    tokio::select! {
        broken = send_all(&connection, send, outbox) => broken,
        broken = receive_small(receive, peer, context) => broken,
        broken = receive_bulky(&connection, peer, context) => broken,
        broken = requests::answer_all(&connection, context) => broken,
    }
}

async fn send_all(
    connection: &Connection,
    mut stream: SendStream,
    outbox: &mut mpsc::UnboundedReceiver<Message>,
) -> io::Result<Infallible> {
    let mut transfers = JoinSet::<io::Result<()>>::new();
    let mut batch = Vec::new();
    loop {
        let mut waiting = tokio::select! {
            Some(message) = outbox.recv() => Some(message),
            Some(sent) = transfers.join_next() => sent?.map(|()| None)?,
            else => return Err(io::Error::other("the peer has left the cluster")),
        };
        while let Some(message) = waiting {
            if transfer::is_bulky(&message) {
                let connection = connection.clone();
                transfers.spawn(async move {
                    transfer::write_bulky(connection.open_uni().await?, message).await
                });
            } else {
                wire::put_small(&mut batch, message)?;
            }
            waiting = if batch.len() < BATCH_BYTES { outbox.try_recv().ok() } else { None };
        }
        stream.write_all(&batch).await?;
        batch.clear();
    }
}

async fn receive_small(
    stream: RecvStream,
    peer: NodeId,
    context: &LinkContext,
) -> io::Result<Infallible> {
    let mut stream = BufReader::new(stream);
    loop {
        context.shards.tell_engine(Event::Message(
            peer,
            transfer::read(&mut stream, &context.serving).await?,
        ));
    }
}

async fn receive_bulky(
    connection: &Connection,
    peer: NodeId,
    context: &LinkContext,
) -> io::Result<Infallible> {
    let mut transfers = JoinSet::new();
    loop {
        tokio::select! {
            stream = connection.accept_uni() => {
                transfers.spawn(receive_one(stream?, peer, context.clone()));
            }
            Some(received) = transfers.join_next() => received??,
        }
    }
}

async fn receive_one(mut stream: RecvStream, peer: NodeId, context: LinkContext) -> io::Result<()> {
    let began = Instant::now();
    let message = transfer::read(&mut stream, &context.serving).await?;
    context.metrics.peer_transfer_seconds.inc_by(began.elapsed().as_secs_f64());
    context.metrics.peer_transfer_bytes.inc_by(message.value.weight().total_bytes());
    context.shards.tell_engine(Event::Message(peer, message));
    Ok(())
}
