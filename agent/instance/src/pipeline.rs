//! The calls that an instance has been given behind the one that it is running.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_dispatch::{PIPELINE_PATIENCE, Report};
use levada_engine::Call;
use levada_workflow::{Function, Protocol};
use tokio::time::sleep_until;

use crate::connection::Connection;
use crate::instance::{Command, Inbox, Instance};
use crate::launch::Launched;
use crate::native::ring::{self, CallRing, Order, Slot};
use crate::native::session::small_frame;
use crate::output::Output;

/// A program may get `SIGTERM` halfway through a cancelled call's `grace`. It must have given back
/// its pipelined calls by then, or the signal could meet the next of them.
const LEAST_GRACE: Duration = Duration::from_millis(100);

/// Returns true if the function's instances can hold calls behind the running one. With no call
/// ring, those wait in the agent.
pub fn can_pipeline(function: &Function) -> bool {
    let is_safe = function.handler.is_some() || function.grace >= LEAST_GRACE;
    function.protocol == Protocol::Native && ring::is_offered(function) && is_safe
}

pub(crate) struct Pipeline<'a> {
    instance: &'a Instance,
    launched: &'a Launched,
    output: &'a Output,
    ring: Option<Arc<CallRing>>,
    has_formats: bool,
    inbox: Inbox,
    /// The calls, with when each came. The first `slots.len()` of them are posted in the ring.
    calls: VecDeque<(Arc<Call>, Instant)>,
    slots: VecDeque<Slot>,
    frame: Vec<u8>,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        instance: &'a Instance,
        launched: &'a Launched,
        output: &'a Output,
        connection: &Connection,
        inbox: Inbox,
    ) -> Self {
        let (calls, slots, frame) = Default::default();
        let (ring, has_formats) = (connection.ring(), connection.has_formats());
        Self { instance, launched, output, ring, has_formats, inbox, calls, slots, frame }
    }

    /// Takes the next call, with its slot if the instance may have begun it.
    pub fn pop(&mut self) -> Option<(Arc<Call>, Option<Slot>)> {
        let next = (self.calls.pop_front()?.0, self.slots.pop_front());
        self.hold_output();
        Some(next)
    }

    /// Waits for a call. The pipeline must be empty. Cancel-safe.
    pub async fn receive(&mut self) -> Option<Arc<Call>> {
        self.inbox.next_call().await
    }

    /// Posts a call in the ring. Returns None if it must go by the socket.
    pub fn post(&mut self, order: Order, call: &Call) -> Option<Slot> {
        let ring = self.ring.as_ref()?;
        small_frame(&self.instance.version.workflow, call, self.has_formats, &mut self.frame)
            .then(|| ring.post(order, call, &self.frame))
    }

    /// Notes that the instance has skipped all posted calls.
    pub fn forget_slots(&mut self) {
        self.slots.clear();
        self.hold_output();
    }

    /// Counts the pipelined calls that have ended already.
    pub fn answered(&self) -> usize {
        let Some(ring) = &self.ring else { return 0 };
        self.slots.iter().take_while(|slot| ring.is_answered(**slot)).count()
    }

    /// Posts calls behind the running one, and gives back those that wait too long.
    pub async fn maintain(&mut self, running: Option<Slot>) -> Infallible {
        loop {
            let now = Instant::now();
            while let Ok(command) = self.inbox.0.try_recv() {
                self.take(command, now);
            }
            let mut due = self.calls.front().map(|(_, came)| *came + PIPELINE_PATIENCE);
            if due.take_if(|due| *due <= now).is_some() {
                self.give_back();
            }
            running.inspect(|running| self.post_behind(*running));
            let overdue = async {
                match due {
                    Some(due) => sleep_until(due.into()).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                Some(command) = self.inbox.0.recv() => self.take(command, Instant::now()),
                () = overdue => {}
            }
        }
    }

    fn take(&mut self, command: Command, now: Instant) {
        match command {
            Command::Run(call) => self.calls.push_back((call, now)),
            Command::Withdraw => self.give_back(),
        }
    }

    fn post_behind(&mut self, running: Slot) {
        while let Some((call, _)) = self.calls.get(self.slots.len())
            && self.ring.as_ref().is_some_and(|ring| ring.has_room_behind(running))
            && !self.instance.is_outdated(self.launched)
            && let Some(slot) = self.post(Order::Pipelined, &call.clone())
        {
            self.slots.push_back(slot);
        }
        self.hold_output();
    }

    fn give_back(&mut self) {
        let mut kept = self.slots.len();
        while let Some(ring) = self.ring.as_ref().filter(|_| kept > 0)
            && ring.withdraw(self.slots[kept - 1])
        {
            kept -= 1;
        }
        self.slots.truncate(kept);
        self.hold_output();
        let calls = self.calls.drain(kept..).map(|(call, _)| call.id);
        self.instance.report(Report::GivenBack(calls.collect()));
    }

    /// Leaves output in its pipe while calls are pipelined, as it is not known which one is
    /// printing.
    fn hold_output(&self) {
        self.output.hold(!self.slots.is_empty());
    }
}

impl Drop for Pipeline<'_> {
    fn drop(&mut self) {
        // The calls go to other instances, and this one may live a little longer.
        if let Some(ring) = &self.ring {
            self.slots.iter().rev().for_each(|slot| _ = ring.withdraw(*slot));
        }
        self.output.hold(false);
    }
}
