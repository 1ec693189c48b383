//! The end of an epoch. A failure outside any `try` goes to the home, which stops the epoch on
//! every node.

use std::time::Duration;

use levada_proto::peer::MessageKind;
use levada_proto::{Epoch, Failure, NodeId, Value};

use crate::actions::{Action, Notice};
use crate::state::{Engine, Run, Timer};

/// How long after an abort the home sends a beat: the list of its live epochs, so that peers can
/// forget the rest.
const LIVE_EPOCHS_DELAY: Duration = Duration::from_secs(1);

impl Engine {
    /// Ends an epoch with the run's output. Called only at the home.
    pub(crate) fn succeed(&mut self, epoch: Epoch, output: Value) {
        let Some(run) = self.drop_run(epoch) else { return };
        if run.writes_behind() {
            self.release_records(epoch, &run.routes);
        }
        if run.is_collected {
            // A `Collect` that comes after the `Succeeded` message would leave state behind.
            run.routes.nodes.iter().for_each(|node| self.schedule_live_epochs(*node));
        }
        self.actions.push_back(Action::Notice(run.context.run, Notice::Ended(Ok(output))));
    }

    /// Fails an epoch for a failure that has bypassed the `try` blocks, such as that of a value
    /// which cannot be moved. The handlers that are due then run in another epoch.
    pub(crate) fn fail_epoch(&mut self, epoch: Epoch, failure: Box<Failure>) {
        let has_handlers = |run: &Run| run.routes.graph().outer_try().is_some();
        match self.runs.get(&epoch).filter(|_| epoch.home == self.node()) {
            Some(run) if has_handlers(run) && run.unwind.is_none() => {
                self.abort(epoch, Notice::Unwind(failure))
            }
            _ => self.fail_run(epoch, failure),
        }
    }

    pub(crate) fn fail_run(&mut self, epoch: Epoch, mut failure: Box<Failure>) {
        if epoch.home == self.node() {
            return self.abort(epoch, Notice::Ended(Err(failure)));
        }
        self.abandon_run(epoch);
        let data = std::mem::take(&mut failure.data);
        self.send(epoch.home, MessageKind::Failed { epoch, failure }, data);
    }

    /// Drops another home's epoch, and will drop its late messages too.
    pub(crate) fn abandon_run(&mut self, epoch: Epoch) {
        self.drop_run(epoch);
        self.liveness.bury(epoch, self.links.is_up(epoch.home));
    }

    /// Sends the list of this home's live epochs to each node that is owed one.
    pub(crate) fn send_live_epochs(&mut self) {
        let live = self.home_epochs.values().copied().chain(self.closings.epochs());
        let mut serials: Vec<u64> = live.map(|epoch| epoch.serial).collect();
        serials.sort_unstable();
        let (beat, nodes) = self.liveness.next_beat();
        for node in nodes {
            self.tell(
                node,
                MessageKind::Live { beat, next: self.next_epoch, serials: serials.clone() },
            );
        }
    }

    pub(crate) fn hear_live_epochs(&mut self, beat: u64, next: Epoch, serials: Vec<u64>) {
        self.liveness.hear_live_epochs(beat, next, serials);
        self.drop_those_over();
    }

    /// Drops the epochs of other homes that are known to be over.
    pub(crate) fn drop_those_over(&mut self) {
        for epoch in self.runs_where(|run| self.liveness.is_over(run.context.epoch)) {
            self.warn_owners(epoch);
            self.drop_run(epoch);
        }
        // An epoch that this node has given up by itself keeps its records for the home's abort.
        self.outboxes.retain(|epoch| !self.liveness.is_past(epoch));
    }

    /// Schedules a beat, the list of this home's live epochs, for `node`.
    pub(crate) fn schedule_live_epochs(&mut self, node: NodeId) {
        if node != self.node() && self.liveness.schedule_live_epochs(node) {
            self.timers.insert((self.now + LIVE_EPOCHS_DELAY, Timer::LiveEpochs));
        }
    }

    pub(crate) fn runs_where(&self, wanted: impl Fn(&Run) -> bool) -> Vec<Epoch> {
        let runs = self.runs.iter().filter(|(_, run)| wanted(run));
        let mut epochs: Vec<Epoch> = runs.map(|(epoch, _)| *epoch).collect();
        epochs.sort_unstable();
        epochs
    }

    pub(crate) fn drop_run(&mut self, epoch: Epoch) -> Option<Run> {
        let run = self.runs.remove(&epoch)?;
        if epoch.home == self.node() {
            self.home_epochs.remove(&run.context.run);
        }
        self.counters.close_items(run.open_items);
        for (_, call) in &run.calls {
            self.cancel_call(&run.routes, *call);
        }
        self.drop_guests(&run);
        Some(run)
    }
}
