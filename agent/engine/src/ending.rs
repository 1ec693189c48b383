//! The end of a run. A failure goes to the home, which stops the run on every node.

use std::time::Duration;

use levada_proto::peer::{Message, News};
use levada_proto::{Failure, FailureKind, NodeId, RunId};

use crate::frame::Run;
use crate::{Action, Engine, Outcome, Timer};

/// How long after an abort the home says which runs are live, so that peers can forget the rest.
const BEAT_DELAY: Duration = Duration::from_secs(1);

pub(crate) fn node_lost() -> Box<Failure> {
    Failure::new(
        FailureKind::Crashed,
        "a node of its plan cannot be reached; `levada nodes` shows them",
    )
}

impl Engine {
    pub(crate) fn fail_run(&mut self, run: RunId, mut failure: Box<Failure>) {
        if run.home == self.node() {
            return self.end_run(run, Err(failure));
        }
        self.abandon_run(run);
        let value = std::mem::take(&mut failure.data);
        self.send(run.home, Message { news: News::Failed { run, failure }, value });
    }

    /// Only at the home.
    pub(crate) fn end_run(&mut self, id: RunId, outcome: Outcome) {
        let Some(run) = self.drop_run(id) else { return };
        if outcome.is_err() {
            for &node in run.routes.nodes.iter().filter(|node| **node != id.home) {
                self.send(node, News::Abort { run: id }.into());
                self.owe_beat(node);
            }
        }
        self.actions.push_back(Action::RunEnded(id, outcome));
    }

    /// Drops another home's run, and will drop its late messages too.
    pub(crate) fn abandon_run(&mut self, id: RunId) {
        self.drop_run(id);
        self.liveness.bury(id);
    }

    pub(crate) fn run_timed_out(&mut self, id: RunId) {
        let Some(timeout) = self.runs.get(&id).and_then(|run| run.routes.workflow.timeout) else {
            return;
        };
        let message = format!("the run did not end within its `timeout` of {timeout:?}");
        self.fail_run(id, Failure::new(FailureKind::Timeout, message));
    }

    pub(crate) fn node_lost(&mut self, node: NodeId) {
        self.liveness.set_lost(node, true);
        for id in self.runs_where(|_, run| run.routes.nodes.contains(&node)) {
            self.fail_run(id, node_lost());
        }
    }

    pub(crate) fn node_back(&mut self, node: NodeId) {
        self.liveness.set_lost(node, false);
        self.owe_beat(node);
    }

    pub(crate) fn send_beat(&mut self) {
        let serials = self.runs_where(|id, _| id.home == self.node());
        let serials: Vec<u64> = serials.iter().map(|id| id.serial).collect();
        let (beat, nodes) = self.liveness.next_beat();
        for node in nodes {
            let news = News::Live { beat, next: self.next_run, serials: serials.clone() };
            self.send(node, news.into());
        }
    }

    pub(crate) fn hear_beat(&mut self, beat: u64, next: RunId, serials: Vec<u64>) {
        self.liveness.hear_beat(beat, next, serials);
        for id in self.runs_where(|id, _| id.home == next.home && self.liveness.has_ended(id)) {
            self.drop_run(id);
        }
    }

    fn owe_beat(&mut self, node: NodeId) {
        if self.liveness.owe_beat(node) {
            self.timers.insert((self.now + BEAT_DELAY, Timer::Beat));
        }
    }

    pub(crate) fn send(&mut self, node: NodeId, message: Message) {
        if !self.liveness.is_lost(node) {
            self.actions.push_back(Action::Send(node, message));
        }
    }

    pub(crate) fn runs_where(&self, wanted: impl Fn(RunId, &Run) -> bool) -> Vec<RunId> {
        let runs = self.runs.iter().filter(|(id, run)| wanted(**id, run));
        let mut ids: Vec<RunId> = runs.map(|(id, _)| *id).collect();
        ids.sort_unstable();
        ids
    }

    pub(crate) fn drop_run(&mut self, id: RunId) -> Option<Run> {
        let run = self.runs.remove(&id)?;
        if let Some(deadline) = run.deadline {
            self.timers.remove(&(deadline, Timer::Run(id)));
        }
        for call in &run.calls {
            self.cancel_call(*call);
        }
        Some(run)
    }
}
