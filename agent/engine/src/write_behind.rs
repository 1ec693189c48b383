//! `run` durability: the records of finished calls go to the home behind the run, and no step
//! waits.
//!
//! Each node holds its records until the home collects them, which it does when the run has lasted
//! a while or its epoch is aborted. So a short run that succeeds sends and writes none.

use std::time::Duration;

use levada_proto::peer::{Kept, MessageKind};
use levada_proto::{Epoch, NodeId, RunId, Value};

use crate::actions::{Action, Notice};
use crate::records::step_key;
use crate::routes::Routes;
use crate::state::{Engine, Record, Timer};
use crate::types::Place;

/// The bytes that a call earns the right to write for each second that it took: about what a modest
/// disk writes in that time.
const BYTES_A_SECOND: f64 = 100e6;
const BYTES_A_CALL: i64 = 4 << 10;
/// How far an epoch may overdraw what it has earned, for values without which later records would
/// be of no use.
const OVERDRAFT_BYTES: i64 = 1 << 30;
/// How long the home gathers succeeded epochs, to tell each other node of them in one message.
const SUCCESS_DELAY: Duration = Duration::from_millis(50);

impl Engine {
    /// Takes note of a call that has finished in `took`. A value that costs more to write than to
    /// make again is left out.
    pub(crate) fn record_behind(
        &mut self,
        routes: &Routes,
        Place { epoch, op, scope }: &Place,
        value: &Value,
        took: Duration,
    ) {
        let context = &self.runs[epoch].context;
        let (outbox, bytes) =
            (self.outboxes.epochs.entry(*epoch).or_default(), value.weight().total_bytes());
        outbox.balance += BYTES_A_CALL + (took.as_secs_f64() * BYTES_A_SECOND) as i64;
        let (left, fits) = (outbox.balance - bytes as i64, bytes <= context.max_value_bytes);
        let (kept, value) = if !(fits && left >= 0) && routes.graph().sole_reader(*op).is_some() {
            (Kept::Omitted, Value::Null)
        } else if fits && left >= -OVERDRAFT_BYTES {
            outbox.balance = left;
            (Kept::Whole, value.clone())
        } else {
            return;
        };
        outbox.held.push(Record { plan: context.plan, op: *op, scope: scope.clone(), kept, value });
        if outbox.is_collected {
            self.send_records(*epoch);
        }
    }

    /// Asks every node to send the run's records, from now on. Called at the home.
    pub(crate) fn collect(&mut self, run: RunId) {
        let Some(&epoch) = self.home_epochs.get(&run) else { return };
        let run = self.runs.get_mut(&epoch).expect("it is live");
        if run.writes_behind() && !std::mem::replace(&mut run.is_collected, true) {
            let routes = run.routes.clone();
            routes.nodes.iter().for_each(|node| self.tell(*node, MessageKind::Collect { epoch }));
        }
    }

    pub(crate) fn hear_collect(&mut self, epoch: Epoch) {
        if epoch.home == self.node() || self.liveness.admits(epoch, self.links.is_up(epoch.home)) {
            self.outboxes.epochs.entry(epoch).or_default().is_collected = true;
            self.send_records(epoch);
        }
    }

    /// Sends the last records of an aborted epoch. Returns how many this node has sent for it in
    /// all.
    pub(crate) fn hand_over_records(&mut self, epoch: Epoch) -> u64 {
        self.send_records(epoch);
        self.outboxes.epochs.remove(&epoch).map_or(0, |outbox| outbox.sent)
    }

    fn send_records(&mut self, epoch: Epoch) {
        let Some(outbox) = self.outboxes.epochs.get_mut(&epoch) else { return };
        outbox.sent += outbox.held.len() as u64;
        for Record { plan, op, scope, kept, value } in std::mem::take(&mut outbox.held) {
            self.send(epoch.home, MessageKind::Finished { epoch, plan, op, scope, kept }, value);
        }
    }

    /// Handles the record of a finished call that a node has sent. Called at the home.
    pub(crate) fn hear_finished(&mut self, from: NodeId, place: Place, kept: Kept, value: Value) {
        let Some(run) = self.run_or_closing(place.epoch) else { return };
        *run.records_heard.entry(from).or_default() += 1;
        let (id, step) = (run.context.run, step_key(run.routes.graph(), place.op, &place.scope));
        if kept != Kept::Lost {
            let value = (kept == Kept::Whole).then_some(value);
            self.actions.push_back(Action::Notice(id, Notice::Finished { step, value }));
        }
        self.close_if_done(place.epoch);
    }

    /// Lets the nodes of an epoch that has succeeded drop its records. Called at the home.
    pub(crate) fn release_records(&mut self, epoch: Epoch, routes: &Routes) {
        self.outboxes.forget(epoch);
        for &node in routes.nodes.iter().filter(|node| **node != epoch.home) {
            if self.outboxes.succeeded.is_empty() {
                self.timers.insert((self.now + SUCCESS_DELAY, Timer::Successes));
            }
            self.outboxes.succeeded.entry(node).or_default().push(epoch);
        }
    }

    pub(crate) fn send_successes(&mut self) {
        for (node, epochs) in std::mem::take(&mut self.outboxes.succeeded) {
            self.tell(node, MessageKind::Succeeded { epochs });
        }
    }
}
