//! Seeds whose workflow has `concurrency: {limit: 1}`: the questions between nodes, and the checks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use levada_home::queues::{Answer, Question};
use levada_proto::{NodeId, RunId};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::network::lower;
use crate::node::Agent;

/// A run, and how often it had been redriven.
type Drive = (RunId, u32);

#[derive(Default)]
pub(crate) struct QueueWatch {
    /// The drives of each workflow that have made calls, in that order.
    served: BTreeMap<String, Vec<Drive>>,
    pub acknowledged: BTreeSet<Drive>,
    /// For some drives, those that had been acknowledged before it was asked for.
    pub ahead: BTreeMap<Drive, BTreeSet<Drive>>,
}

impl QueueWatch {
    pub fn note_call(&mut self, workflow: &str, drive: Drive) {
        let served = self.served.entry(workflow.to_owned()).or_default();
        if served.last() != Some(&drive) {
            assert!(!served.contains(&drive), "{drive:?} overlaps with {:?}", served.last());
            served.push(drive);
        }
    }

    pub fn check_order(&self) {
        for served in self.served.values() {
            for (at, drive) in served.iter().enumerate() {
                let is_ahead =
                    |it: &&Drive| self.ahead.get(drive).is_some_and(|all| all.contains(it));
                assert_eq!(served[at..].iter().find(is_ahead), None, "{drive:?} has overtaken it");
            }
        }
    }
}

impl Agent {
    /// Asks another node. The question may be lost, or come long after it was given up.
    pub async fn ask_about_queues(
        self: &Arc<Self>,
        node: NodeId,
        question: Question,
    ) -> io::Result<Answer> {
        let (world, (reply, answer)) = (&self.world, oneshot::channel());
        self.thaw().await;
        if !world.network.lock().cut.contains(&lower((self.node, node))) {
            let is_late = world.misfortune("questions about queues late", 50);
            world.later(world.delay(if is_late { 13 } else { 5 }), move |world| {
                let Some(agent) = world.agent(node) else { return };
                agent.clone().spawn(async move {
                    agent.thaw().await;
                    let Some(home) = agent.home() else { return };
                    _ = reply.send(home.answer(question).await);
                });
            });
        } else {
            drop(reply);
        }
        let answer = answer.await.map_err(io::Error::other)?;
        sleep(world.delay(5)).await;
        self.thaw().await;
        match world.misfortune("answers about queues lost", 50) {
            true => Err(io::ErrorKind::NotConnected.into()),
            false => answer,
        }
    }
}
