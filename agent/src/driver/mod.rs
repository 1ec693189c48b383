//! The loop around a shard: it gives the shard its inputs and its time, and yields the thread.

mod effects;
mod spin;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use effects::{Effects, Outlets};
use levada_engine::Time;
use spin::Spin;
use tokio::sync::Notify;
use tokio::task::yield_now;

use crate::shard::{Inbox, Input, Request, Shard};

/// How long the shard may work before sockets and other tasks get the thread.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// How many times the driver yields to other tasks before it lets a call time out.
const YIELDS_BEFORE_A_TIMEOUT: u32 = 3;
/// The shard gets a timer at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    shard: Shard,
    inbox: Inbox,
    effects: Effects,
    /// The moment from which the shard counts its time.
    origin: Instant,
    spin: Spin,
    /// Notified of each event of a run, so that pauses are watched for.
    activity: Arc<Notify>,
    /// True if the shard's last slice ended before its work did.
    is_behind: bool,
}

impl Driver {
    pub fn new(shard: Shard, inbox: Inbox, effects: Effects, activity: Arc<Notify>) -> Self {
        let origin = effects.origin();
        Self { shard, inbox, effects, origin, spin: Spin::default(), activity, is_behind: false }
    }

    /// Returns after `Input::Stop`, once every instance is gone.
    pub async fn run(mut self) {
        let (mut timer_at, mut is_polling) = (LONGEST_SLEEP, false);
        let mut timer = pin!(tokio::time::sleep(timer_at));
        while !self.shard.has_stopped() {
            let (request, has_fired) = tokio::select! {
                biased;
                () = &mut timer => (None, true),
                request = self.inbox.recv() => (request, false),
                () = yield_now(), if is_polling => (None, false),
            };
            if has_fired {
                self.fire_timer().await;
            } else if request.is_none() && !self.is_behind {
                self.spin.give_way(self.now());
            }
            let is_out_of_time = self.run_slice(request);
            let now = self.now();
            is_polling = self.is_behind || self.spin.is_on(now);
            self.effects.set_polling(is_polling);

            // A timer that fires early does no harm, so it is moved only when it must be.
            let due = self.shard.next_deadline().unwrap_or(Time::MAX).min(now + LONGEST_SLEEP);
            if has_fired || due < timer_at {
                timer_at = due;
                timer.as_mut().reset((self.origin + due).into());
            }
            if is_out_of_time {
                yield_now().await;
            }
        }
    }

    async fn fire_timer(&mut self) {
        // If this thread was held up, answers that came in time may still be in their sockets.
        if self.shard.has_timeout_due(self.now()) {
            for _ in 0..YIELDS_BEFORE_A_TIMEOUT {
                yield_now().await;
                while let Ok(request) = self.inbox.try_recv() {
                    self.handle_request(request, self.now());
                }
            }
        }
        let now = self.now();
        self.shard.handle(Input::Timer, now);
        self.effects.note_when_heard(now);
    }

    /// Takes requests and lets the shard work, for one time slice. Returns true if the slice was
    /// used up.
    fn run_slice(&mut self, first: Option<Request>) -> bool {
        let mut now = self.now();
        let (deadline, mut next) = (now + TIME_SLICE, first);
        while let Some(request) = next {
            self.spin.note_event(now);
            self.handle_request(request, now);
            // A shard that is behind first takes all requests, so that new runs are not starved.
            if !self.is_behind {
                self.work_until(deadline);
            }
            now = self.now();
            next = if now < deadline { self.inbox.try_recv().ok() } else { None };
        }
        self.work_until(deadline);
        self.is_behind || now >= deadline
    }

    fn handle_request(&mut self, request: Request, now: Time) {
        if matches!(
            request,
            Request::Start(..) | Request::Input(Input::Engine(_) | Input::Instance(..))
        ) {
            self.activity.notify_one();
        }
        match request {
            Request::Input(input) => {
                self.effects.observe(&input);
                self.shard.handle(input, now);
            }
            Request::Start(version, start, notices) => {
                self.effects.route_notices(start.run, notices);
                self.shard.handle(Input::Start(version, start), now);
            }
            Request::Warm(deployed, reply) => {
                self.effects.await_warm(deployed.deployment.id, reply);
                self.shard.handle(Input::Warm(deployed), now);
            }
            Request::Query(look) => {
                self.work_until(now);
                look(&self.shard, self.now());
            }
        }
    }

    fn work_until(&mut self, deadline: Time) {
        let clock = || self.origin.elapsed();
        self.is_behind = self.shard.work(clock, deadline, |effect| self.effects.carry_out(effect));
    }

    fn now(&self) -> Time {
        self.origin.elapsed()
    }
}
