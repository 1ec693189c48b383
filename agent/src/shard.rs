//! How the other parts of the agent reach the shard, which only its driver touches.

use std::sync::Arc;

use levada_engine::{Event, Start, Time};
use levada_home::Notices;
use tokio::sync::{mpsc, oneshot};

use crate::version::{Closed, Deployed, Version};

pub(crate) type Shard = levada_shard::Shard<Version>;
pub(crate) type Input = levada_shard::Input<Version>;
pub(crate) type WarmReply = oneshot::Sender<Result<(), String>>;
type Query = Box<dyn FnOnce(&Shard, Time) + Send>;

pub(crate) enum Request {
    Input(Input),
    /// Begin an epoch, and send its notices to this channel.
    Start(Arc<Version>, Start, Notices),
    Warm(Deployed, WarmReply),
    /// Look at the shard, once the effects of all earlier requests have been carried out.
    Query(Query),
}

pub(crate) type Inbox = mpsc::UnboundedReceiver<Request>;

/// Sends requests to the shard. The channel needs no bound: its senders are on the driver's thread
/// or wait for an answer.
#[derive(Clone)]
pub(crate) struct ShardHandle(mpsc::UnboundedSender<Request>);

impl ShardHandle {
    pub fn new() -> (Self, Inbox) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Self(sender), inbox)
    }

    pub fn send(&self, input: Input) {
        _ = self.0.send(Request::Input(input));
    }

    pub fn tell_engine(&self, event: Event) {
        self.send(Input::Engine(event));
    }

    pub fn start_epoch(&self, version: Arc<Version>, start: Start, notices: Notices) {
        _ = self.0.send(Request::Start(version, start, notices));
    }

    /// Loads the functions that a plan puts here. Returns when all have loaded, or one has failed
    /// to.
    pub async fn warm(&self, deployed: Deployed) -> Result<(), String> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send(Request::Warm(deployed, reply));
        answer.await.unwrap_or_else(|_| Err(Closed::Stopping.to_string()))
    }

    /// Runs `look` on the shard. Returns None if the shard has stopped.
    pub async fn query<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Shard, Time) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send(Request::Query(Box::new(|shard, now| _ = reply.send(look(shard, now)))));
        answer.await.ok()
    }
}
