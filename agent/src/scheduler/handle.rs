//! How the other parts of the agent reach the scheduler.

use std::sync::Arc;

use levada_engine::Event;
use levada_proto::Value;
use tokio::sync::{mpsc, oneshot};

use crate::catalog::{Catalog, Deployed};
use crate::history::Record;
use crate::instances::{InstanceId, Report};

pub(crate) enum Input {
    Start { workflow: String, input: Value, reply: oneshot::Sender<Result<Arc<Record>, Refusal>> },
    Engine(Event),
    Instance(InstanceId, Report),
    Adopt { catalog: Catalog, done: oneshot::Sender<()> },
    Warm { deployed: Deployed, reply: oneshot::Sender<Result<(), String>> },
    Measure { done: oneshot::Sender<()> },
    Resume,
    Stop,
}

/// Why a run was not started.
pub(crate) enum Refusal {
    Unknown,
    Full,
    Closed(&'static str),
}

pub(super) const STOPPING: &str = "the agent is stopping";

pub(crate) type Inbox = mpsc::UnboundedReceiver<Input>;

/// The channel needs no bound: senders are on the scheduler's thread, and yield to it.
#[derive(Clone)]
pub(crate) struct Handle(mpsc::UnboundedSender<Input>);

impl Handle {
    pub fn new() -> (Self, Inbox) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Self(sender), inbox)
    }

    pub fn tell(&self, input: Input) {
        _ = self.0.send(input);
    }

    pub async fn start(&self, workflow: String, input: Value) -> Result<Arc<Record>, Refusal> {
        let started = self.ask(|reply| Input::Start { workflow, input, reply });
        started.await.unwrap_or(Err(Refusal::Closed(STOPPING)))
    }

    pub async fn adopt(&self, catalog: Catalog) {
        self.ask(|done| Input::Adopt { catalog, done }).await;
    }

    /// Returns when the functions that a plan puts here have loaded, or one has failed to.
    pub async fn warm(&self, deployed: Deployed) -> Result<(), String> {
        self.ask(|reply| Input::Warm { deployed, reply }).await.unwrap_or(Err(STOPPING.to_owned()))
    }

    /// Brings the scheduler's gauges up to date.
    pub async fn measure(&self) {
        self.ask(|done| Input::Measure { done }).await;
    }

    async fn ask<T>(&self, input: impl FnOnce(oneshot::Sender<T>) -> Input) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(input(reply));
        answer.await.ok()
    }
}
