//! The calls that an instance has been given behind the one that it is running.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use levada_engine::Call;
use tokio::sync::mpsc;
use tokio::time::sleep_until;

use super::conversation::small_frame;
use super::desk::{Desk, Order, Turn};
use super::launching::Launched;
use super::life::{Life, Report};
use super::output::Output;
use super::scaler::AHEAD_PATIENCE;

pub(super) type Calls = mpsc::UnboundedReceiver<Arc<Call>>;

pub(super) struct Backlog<'a> {
    life: &'a Life,
    launched: &'a Launched,
    output: &'a Output,
    desk: Option<Arc<Desk>>,
    inbox: Calls,
    /// With when each came. The first of them have a turn each.
    calls: VecDeque<(Arc<Call>, Instant)>,
    turns: VecDeque<Turn>,
    frame: Vec<u8>,
}

impl<'a> Backlog<'a> {
    pub fn new(
        life: &'a Life,
        launched: &'a Launched,
        output: &'a Output,
        desk: Option<Arc<Desk>>,
        inbox: Calls,
    ) -> Self {
        let (calls, turns, frame) = Default::default();
        Self { life, launched, output, desk, inbox, calls, turns, frame }
    }

    /// The next call, with its turn if the instance may have begun it.
    pub fn pop(&mut self) -> Option<(Arc<Call>, Option<Turn>)> {
        let next = (self.calls.pop_front()?.0, self.turns.pop_front());
        self.hold_output();
        Some(next)
    }

    /// For when it is empty. Cancel-safe.
    pub async fn receive(&mut self) -> Option<Arc<Call>> {
        self.inbox.recv().await
    }

    /// None if the call must go by the socket.
    pub fn post(&mut self, order: Order, call: &Call) -> Option<Turn> {
        let desk = self.desk.as_ref()?;
        small_frame(&self.life.version.workflow, call, &mut self.frame)
            .then(|| desk.post(order, call, &self.frame))
    }

    /// After a skip.
    pub fn forget_turns(&mut self) {
        self.turns.clear();
        self.hold_output();
    }

    /// How many of them have ended already.
    pub fn answered(&self) -> usize {
        let Some(desk) = &self.desk else { return 0 };
        self.turns.iter().take_while(|turn| desk.is_answered(**turn)).count()
    }

    /// While a call runs: posts others behind it, and gives back those that wait too long.
    pub async fn tend(&mut self, running: Option<Turn>) -> Infallible {
        loop {
            let now = Instant::now();
            while let Ok(call) = self.inbox.try_recv() {
                self.calls.push_back((call, now));
            }
            let mut due = self.calls.front().map(|(_, came)| *came + AHEAD_PATIENCE);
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
                Some(call) = self.inbox.recv() => self.calls.push_back((call, Instant::now())),
                () = overdue => {}
            }
        }
    }

    fn post_behind(&mut self, running: Turn) {
        while let Some((call, _)) = self.calls.get(self.turns.len())
            && self.desk.as_ref().is_some_and(|desk| desk.has_room_behind(running))
            && !self.life.is_outdated(self.launched)
            && let Some(turn) = self.post(Order::Ahead, &call.clone())
        {
            self.turns.push_back(turn);
        }
        self.hold_output();
    }

    fn give_back(&mut self) {
        let mut kept = self.turns.len();
        while let Some(desk) = self.desk.as_ref().filter(|_| kept > 0)
            && desk.withdraw(self.turns[kept - 1])
        {
            kept -= 1;
        }
        self.turns.truncate(kept);
        self.hold_output();
        let calls = self.calls.drain(kept..).map(|(call, _)| call.id);
        self.life.report(Report::GivenBack(calls.collect()));
    }

    /// With calls posted ahead, it is not known which one is printing.
    fn hold_output(&self) {
        self.output.hold(!self.turns.is_empty());
    }
}

impl Drop for Backlog<'_> {
    fn drop(&mut self) {
        // They go to other instances, and this one may live a little longer.
        if let Some(desk) = &self.desk {
            self.turns.iter().rev().for_each(|turn| _ = desk.withdraw(*turn));
        }
        self.output.hold(false);
    }
}
