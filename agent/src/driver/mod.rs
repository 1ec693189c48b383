//! The loop around a shard: it gives the shard its inputs and its time, and yields the thread.

mod effects;
mod spin;
mod threads;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use effects::Effects;
pub(crate) use effects::Outlets;
use levada_engine::Time;
use spin::Spin;
pub(crate) use threads::Threads;
use tokio::sync::Notify;
use tokio::task::yield_now;

use crate::shards::{Inbox, Input, Request, Shard};

/// How long the shard may work before sockets and other tasks get the thread.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// A catch-up that takes this long is repeated, since more timeouts may have fallen due meanwhile.
const SLOW_CATCH_UP: Duration = Duration::from_millis(5);
const MOST_CATCH_UPS: u32 = 3;
/// The shard gets a timer at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

struct Driver {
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
    fn new(shard: Shard, inbox: Inbox, effects: Effects, activity: Arc<Notify>) -> Self {
        let origin = effects.origin();
        Self { shard, inbox, effects, origin, spin: Spin::default(), activity, is_behind: false }
    }

    /// Returns after `Input::Stop`, once every instance is gone.
    async fn run(mut self) {
        let (mut timer_at, mut is_polling) = (LONGEST_SLEEP, false);
        let mut timer = pin!(tokio::time::sleep(timer_at));
        while !self.shard.has_stopped() {
            let (request, has_fired) = tokio::select! {
                biased;
                () = &mut timer => (None, true),
                request = self.inbox.recv() => (request, false),
                () = yield_now(), if is_polling => (None, false),
            };
            let is_idle = !has_fired && request.is_none() && !self.is_behind;
            if has_fired {
                self.fire_timer().await;
            } else if is_idle {
                self.spin.give_way(self.now());
            }
            if is_idle || !is_polling {
                self.shard.rest(self.now());
            }
            let is_out_of_time = self.run_slice(request);
            let now = self.now();
            is_polling = self.is_behind || self.spin.is_on(now);
            self.effects.set_polling(is_polling, !self.is_behind && self.shard.has_one_call());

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
        // If a thread was held up, answers that came in time may still be in their sockets.
        for _ in 0..MOST_CATCH_UPS {
            let began = self.now();
            if !self.shard.has_timeout_due(began) {
                break;
            }
            self.catch_up().await;
            if self.now() < began + SLOW_CATCH_UP {
                break;
            }
        }
        let now = self.now();
        self.shard.handle(Input::Timer, now);
        self.effects.note_when_heard(now);
    }

    /// Goes on taking requests until every thread has heard its instances.
    async fn catch_up(&mut self) {
        let mut caught_up = pin!(self.effects.catch_up());
        loop {
            tokio::select! {
                biased;
                () = &mut caught_up => break,
                Some(request) = self.inbox.recv() => self.run_slice(Some(request)),
            };
            yield_now().await;
        }
        while let Ok(request) = self.inbox.try_recv() {
            self.handle_request(request, self.now());
        }
    }

    /// Takes requests and lets the shard work, for one time slice. Returns true if the slice was
    /// used up.
    fn run_slice(&mut self, first: Option<Request>) -> bool {
        let mut now = self.now();
        let (deadline, mut next) = (now + TIME_SLICE, first);
        while let Some(request) = next {
            let (is_of_a_run, came_at) = (request.is_of_a_run(), now);
            self.handle_request(request, now);
            // A shard that is behind first takes all requests, so that new runs are not starved.
            if !self.is_behind {
                self.work_until(deadline);
            }
            now = self.now();
            if is_of_a_run {
                self.spin.note_event(came_at, now);
                self.activity.notify_one();
            }
            next = if now < deadline { self.inbox.try_recv().ok() } else { None };
        }
        self.work_until(deadline);
        self.is_behind || now >= deadline
    }

    fn handle_request(&mut self, request: Request, now: Time) {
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
            Request::CatchUp(reply) => self.effects.reply_when_caught_up(reply),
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
