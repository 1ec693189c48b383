//! How the other parts of the agent reach the shards, each of which only its driver touches.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::future::join_all;
use levada_engine::{Event, Start, Time};
use levada_home::Notices;
use levada_proto::ShardId;
use levada_shard::{Load, Outlet, Router};
use parking_lot::Mutex;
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
    /// Reply once the shard has every answer that its instances have sent by now.
    CatchUp(oneshot::Sender<()>),
}

impl Request {
    pub fn is_of_a_run(&self) -> bool {
        matches!(
            self,
            Self::Start(..) | Self::Input(Input::Engine(_) | Input::Instance(..) | Input::Mail)
        )
    }
}

/// A shard's requests. The channel needs no bound: what is in it is held by a run, by a call or by
/// a peer's flow of work, or its sender waits for an answer.
pub(crate) type Inbox = mpsc::UnboundedReceiver<Request>;

/// The shards that have been opened, and have no driver yet.
pub(crate) type Opened = mpsc::UnboundedReceiver<(Shard, Inbox)>;

/// Sends requests to the node's shards.
#[derive(Clone)]
pub(crate) struct Shards {
    router: Arc<Mutex<Router<Version>>>,
    ports: Arc<Ports>,
    /// The moment from which the shards count their time.
    origin: Instant,
}

struct Ports {
    by_shard: [OnceLock<Port>; ShardId::LIMIT],
    opened: mpsc::UnboundedSender<(Shard, Inbox)>,
}

/// The way to one shard.
pub(crate) struct Port {
    requests: mpsc::UnboundedSender<Request>,
    /// The number of instances whose tasks are on its thread.
    pub instances: AtomicUsize,
}

impl Shards {
    /// Opens `count` shards for the runs whose home is this node.
    pub fn open(mut router: Router<Version>, count: usize, origin: Instant) -> (Self, Opened) {
        let (opened, undriven) = mpsc::unbounded_channel();
        let ports = Ports { by_shard: std::array::from_fn(|_| OnceLock::new()), opened };
        router.open(count, &ports);
        (Self { router: Arc::new(router.into()), ports: ports.into(), origin }, undriven)
    }

    pub fn port(&self, shard: ShardId) -> &Port {
        self.ports.of(shard)
    }

    /// Sends an input to the shards that it concerns.
    pub fn send(&self, input: Input) {
        self.router.lock().route(input, &*self.ports);
    }

    pub fn tell_engine(&self, event: Event) {
        self.send(Input::Engine(event));
    }

    pub fn start_epoch(&self, version: Arc<Version>, start: Start, notices: Notices) {
        let shard = self.router.lock().place_run(self.origin.elapsed());
        self.port(shard).request(Request::Start(version, start, notices));
    }

    /// Loads the functions that a plan puts here. Returns when all have loaded, or one has failed
    /// to.
    pub async fn warm(&self, deployed: Deployed) -> Result<(), String> {
        let (reply, answer) = oneshot::channel();
        self.port(ShardId::FIRST).request(Request::Warm(deployed, reply));
        answer.await.unwrap_or_else(|_| Err(Closed::Stopping.to_string()))
    }

    /// Runs `look` on each shard that has not stopped.
    pub async fn query<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Shard, Time) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        let ask = |port: &Port| {
            let ((reply, answer), look) = (oneshot::channel(), look.clone());
            port.request(Request::Query(Box::new(|shard, now| _ = reply.send(look(shard, now)))));
            answer
        };
        let answers = join_all(self.ports.all().map(ask));
        answers.await.into_iter().flatten().collect()
    }

    pub async fn load(&self) -> Load {
        Load::of_node(self.query(|shard, _| shard.load()).await)
    }

    /// Returns once the dispatcher has every answer that an instance has sent by now.
    pub async fn catch_up(&self) {
        let ask = |port: &Port| {
            let (reply, answer) = oneshot::channel();
            port.request(Request::CatchUp(reply));
            answer
        };
        let has_instances = |port: &&Port| port.instances.load(Ordering::Relaxed) > 0;
        join_all(Vec::from_iter(self.ports.all().filter(has_instances).map(ask))).await;
    }
}

impl Port {
    pub fn request(&self, request: Request) {
        _ = self.requests.send(request);
    }

    pub fn send(&self, input: Input) {
        self.request(Request::Input(input));
    }
}

impl Ports {
    fn of(&self, shard: ShardId) -> &Port {
        self.by_shard[shard.index()].get().expect("only open shards are named")
    }

    fn all(&self) -> impl Iterator<Item = &Port> {
        self.by_shard.iter().map_while(OnceLock::get)
    }
}

impl Outlet<Version> for Ports {
    fn open(&self, shard: Shard) {
        let (requests, inbox) = mpsc::unbounded_channel();
        _ = self.by_shard[shard.id().index()].set(Port { requests, instances: 0.into() });
        _ = self.opened.send((shard, inbox));
    }

    fn send(&self, to: ShardId, input: Input) {
        self.of(to).send(input);
    }
}
