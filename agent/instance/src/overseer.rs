//! Watches an instance's calls from beside them: it passes cancels on, asks where a call is as its
//! timeout nears, ends an instance in which the kernel has killed a process, and samples its use of
//! the cores.
//!
//! It is a task of its own, so a call costs it only an entry in a table.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levada_cgroup::Memory;
use levada_dispatch::{InstanceId, Report, SAMPLE_TIME};
use levada_engine::{Call, CallId};
use levada_runtime::{Sandbox, Signaller};
use levada_system::blocking;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use tokio::net::UnixDatagram;
use tokio::sync::Notify;
use tokio::time::{sleep, sleep_until};

use crate::context::ShardLink;
use crate::mask::Mask;
use crate::threads::Threads;

/// The longest time between two looks, while calls are running.
const INTERVAL: Duration = Duration::from_millis(100);
/// The shortest, so that calls which are due together are looked at together.
const RESOLUTION: Duration = Duration::from_millis(5);
/// How long before its timeout a call is asked where it is, at most.
const LEAD: Duration = Duration::from_millis(100);
/// How often a call's timeout may begin anew because other calls block its event loop.
const MAX_HOLD_UPS: u32 = 10;
const MAX_REPLY_BYTES: usize = 128 << 10;

pub(crate) struct Overseer {
    id: InstanceId,
    shard: Arc<ShardLink>,
    grace: Duration,
    state: Mutex<State>,
    has_news: Notify,
}

#[derive(Default)]
struct State {
    running: FxHashMap<CallId, Running>,
    /// The orders that are not sent yet, with when each is due.
    orders: Vec<(Instant, Order, CallId)>,
    signaller: Option<Arc<Signaller>>,
    memory: Option<Arc<Memory>>,
    /// The socket for orders. Each message on it is whole, as a datagram is.
    control: Option<(Arc<UnixDatagram>, Mask)>,
    /// True if SIGTERM would end other calls too.
    is_shared: bool,
    is_asleep: bool,
    /// The first process of the instance, or of its latest `exec` call.
    pid: Option<u32>,
    /// The sample under way.
    sample: Option<Sample>,
}

/// How long calls have been running in the sampled process.
#[derive(Default)]
struct Sample {
    in_calls: Duration,
    busy_since: Option<Instant>,
}

impl Sample {
    fn note(&mut self, is_busy: bool) {
        self.in_calls += self.busy_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.busy_since = is_busy.then(Instant::now);
    }
}

struct Running {
    timeout: Duration,
    /// When to ask where it is. None once that has been asked.
    locate_at: Option<Instant>,
    hold_ups: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Locate,
    Cancel,
    Interrupt,
}

#[derive(Deserialize)]
struct Reply {
    serial: u64,
    trace: Option<String>,
    #[serde(default)]
    held_up: bool,
}

impl Overseer {
    pub fn new(id: InstanceId, shard: Arc<ShardLink>, grace: Duration) -> Self {
        Self { id, shard, grace, state: Mutex::default(), has_news: Notify::new() }
    }

    /// Takes the processes in which calls run from now on.
    pub fn watch(&self, sandbox: &Sandbox) {
        let state = &mut *self.state.lock();
        (state.signaller, state.memory) = (sandbox.signaller(), sandbox.memory());
        state.pid = sandbox.pid();
        state.sample.iter_mut().for_each(|sample| *sample = Sample::default());
    }

    pub fn connect(
        &self,
        control: Option<OwnedFd>,
        mask: &Mask,
        is_shared: bool,
    ) -> io::Result<()> {
        let open = |control: OwnedFd| {
            let socket = std::os::unix::net::UnixDatagram::from(control);
            socket.set_nonblocking(true)?;
            UnixDatagram::from_std(socket).map(|socket| (Arc::new(socket), mask.clone()))
        };
        let state = &mut *self.state.lock();
        (state.control, state.is_shared) = (control.map(open).transpose()?, is_shared);
        Ok(())
    }

    pub fn begin_call(&self, call: &Call) {
        let state = &mut *self.state.lock();
        let running =
            Running { timeout: call.timeout, locate_at: locate_at(call.timeout), hold_ups: 0 };
        state.running.insert(call.id, running);
        state.note_for_sample();
        if std::mem::take(&mut state.is_asleep) || call.timeout < 2 * (INTERVAL + LEAD) {
            self.has_news.notify_one();
        }
    }

    pub fn end_call(&self, call: CallId) {
        let state = &mut *self.state.lock();
        state.running.remove(&call);
        state.note_for_sample();
    }

    /// Watches the instance for a moment, and reports how much of its calls' time it wanted a core.
    pub async fn sample(self: Arc<Self>) {
        match &mut self.state.lock().sample {
            Some(_) => return,
            sample => *sample = Some(Sample::default()),
        }
        let before = self.read_threads().await;
        {
            let state = &mut *self.state.lock();
            state.note_for_sample();
            state.sample.iter_mut().for_each(|sample| sample.in_calls = Duration::ZERO);
        }
        sleep(SAMPLE_TIME).await;
        let (after, sample) = (self.read_threads().await, self.state.lock().sample.take());
        let mut sample = sample.unwrap_or_default();
        sample.note(false);
        let computing = after.computing_since(&before, sample.in_calls);
        // The process of a short `exec` call may be gone.
        if !after.is_empty() {
            (self.shard.report)(self.id, Report::Sampled { computing, of: sample.in_calls });
        }
    }

    async fn read_threads(&self) -> Threads {
        let pid = self.state.lock().pid;
        blocking(move || pid.map(Threads::read).unwrap_or_default()).await
    }

    pub fn cancel(&self, call: CallId) {
        let now = Instant::now();
        let orders = [(now, Order::Cancel, call), (now + self.grace / 2, Order::Interrupt, call)];
        self.state.lock().orders.extend(orders);
        self.has_news.notify_one();
    }

    /// Runs until its task is aborted.
    pub async fn run(self: Arc<Self>) {
        let mut reply = Vec::new();
        loop {
            let (next, control) = (self.look(), self.state.lock().control.clone());
            let due = async {
                match next {
                    Some(next) => sleep_until(next.into()).await,
                    None => std::future::pending().await,
                }
            };
            let hear = async {
                let Some((control, mask)) = &control else { return std::future::pending().await };
                while control.readable().await.is_ok() {
                    reply.clear();
                    reply.reserve(MAX_REPLY_BYTES);
                    match control.try_recv_buf(&mut reply) {
                        Ok(1..) => self.take_reply(&reply, mask),
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                        _ => break,
                    }
                    tokio::task::coop::consume_budget().await;
                }
                self.state.lock().control = None;
            };
            tokio::select! {
                () = self.has_news.notified() => {}
                () = due => {}
                () = hear => {}
            }
        }
    }

    /// Does what is due, and returns when to look again.
    fn look(&self) -> Option<Instant> {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        if !state.running.is_empty() && state.memory.as_ref().is_some_and(|it| it.has_killed()) {
            state.signaller.iter().for_each(|instance| instance.kill());
        }
        let mut next = (!state.running.is_empty()).then_some(now + INTERVAL);
        for (call, running) in &mut state.running {
            if running.locate_at.take_if(|at| *at <= now).is_some() {
                state.orders.push((now, Order::Locate, *call));
            }
            next = next.into_iter().chain(running.locate_at).min();
        }
        let mut orders = std::mem::take(&mut state.orders);
        orders.retain(|(due, order, call)| *due > now || !state.give(*order, *call));
        next = next.into_iter().chain(orders.iter().map(|(due, ..)| *due)).min();
        (state.orders, state.is_asleep) = (orders, state.running.is_empty());
        next.map(|next| next.max(now + RESOLUTION))
    }

    fn take_reply(&self, json: &[u8], mask: &Mask) {
        let Ok(Reply { serial, trace, held_up }) = serde_json::from_slice(json) else { return };
        let (call, mut state) = (CallId(serial), self.state.lock());
        let Some(running) = state.running.get_mut(&call).filter(|it| it.locate_at.is_none()) else {
            return;
        };
        if held_up && running.hold_ups < MAX_HOLD_UPS {
            (running.locate_at, running.hold_ups) =
                (locate_at(running.timeout), running.hold_ups + 1);
            (self.shard.report)(self.id, Report::HeldUp(call));
        } else if let Some(trace) = trace {
            (self.shard.report)(self.id, Report::Located(call, mask.text_with_cuts(&trace)));
        }
    }
}

impl State {
    fn note_for_sample(&mut self) {
        if let Some(sample) = &mut self.sample {
            sample.note(!self.running.is_empty());
        }
    }

    /// Gives an order. Returns false if it must be given again, as the socket is full.
    fn give(&self, order: Order, call: CallId) -> bool {
        let is_running = self.running.contains_key(&call);
        let Some((control, _)) = &self.control else {
            if order == Order::Interrupt && is_running && !self.is_shared {
                self.signaller.iter().for_each(|instance| instance.terminate());
            }
            return true;
        };
        let name = match order {
            // The call may be on its way still.
            Order::Cancel => "cancel",
            _ if !is_running => return true,
            Order::Locate => "locate",
            Order::Interrupt => "interrupt",
        };
        let message = format!(r#"{{"order":"{name}","serial":{}}}"#, call.0);
        let flags = rustix::net::SendFlags::DONTWAIT | rustix::net::SendFlags::NOSIGNAL;
        rustix::net::send(&**control, message.as_bytes(), flags) != Err(rustix::io::Errno::AGAIN)
    }
}

fn locate_at(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout - LEAD.min(timeout / 4))
}
