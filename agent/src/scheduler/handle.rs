//! How the other parts of the agent reach the scheduler.

use std::sync::Arc;

use levada_engine::{Event, Start, Time};
use levada_home::Notices;
use levada_proto::RunId;
use levada_steplog::Step;
use tokio::sync::{mpsc, oneshot};

use crate::catalog::{Catalog, Deployed, Version};
use crate::instances::{InstanceId, Report};

pub(crate) enum Input {
    Start { version: Arc<Version>, start: Start, notices: Notices },
    Engine(Event),
    Instance(InstanceId, Report),
    HeardUpTo(Time),
    Adopt { catalog: Catalog, done: oneshot::Sender<()> },
    Warm { deployed: Deployed, reply: oneshot::Sender<Result<(), String>> },
    Measure { done: oneshot::Sender<u32> },
    Look { run: RunId, steps: oneshot::Sender<Vec<Step<'static>>> },
    Leave { is_released: oneshot::Sender<bool> },
    Resume,
    Stop,
}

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

    /// Takes no more runs, and asks other homes for no more work. True once none needs this node.
    pub async fn leave(&self) -> bool {
        self.ask(|is_released| Input::Leave { is_released }).await.unwrap_or(true)
    }

    pub async fn adopt(&self, catalog: Catalog) {
        self.ask(|done| Input::Adopt { catalog, done }).await;
    }

    /// Returns when the functions that a plan puts here have loaded, or one has failed to.
    pub async fn warm(&self, deployed: Deployed) -> Result<(), String> {
        self.ask(|reply| Input::Warm { deployed, reply })
            .await
            .unwrap_or(Err(Catalog::STOPPING.to_owned()))
    }

    /// Brings the scheduler's gauges up to date, and counts the instances.
    pub async fn measure(&self) -> u32 {
        self.ask(|done| Input::Measure { done }).await.unwrap_or(0)
    }

    /// A run's steps that are queued or running on this node.
    pub async fn under_way(&self, run: RunId) -> Vec<Step<'static>> {
        self.ask(|steps| Input::Look { run, steps }).await.unwrap_or_default()
    }

    async fn ask<T>(&self, input: impl FnOnce(oneshot::Sender<T>) -> Input) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(input(reply));
        answer.await.ok()
    }
}
