//! A thread that does nothing but raise the limits of instances that are growing. It runs ahead of
//! them, since a function can fill its margin in a few milliseconds.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use levada_probes::{Event, Events};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Gauge;

/// Stands for the probes' events, where others are cgroups' ids.
const PROBES: u64 = 0;

pub(super) struct Guard {
    epoll: OwnedFd,
    /// By cgroup.
    gauges: Mutex<FxHashMap<u64, Weak<Gauge>>>,
    events: Mutex<Option<Events>>,
}

impl Guard {
    pub fn start() -> io::Result<Arc<Self>> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let guard = Arc::new(Self { epoll, gauges: Mutex::default(), events: Mutex::default() });
        let own = guard.clone();
        std::thread::Builder::new().name("memory-guard".into()).spawn(move || own.watch())?;
        Ok(guard)
    }

    pub fn add(&self, cgroup: u64, gauge: &Arc<Gauge>) {
        self.gauges.lock().insert(cgroup, Arc::downgrade(gauge));
    }

    pub fn gauges(&self) -> Vec<Arc<Gauge>> {
        let mut gauges = self.gauges.lock();
        gauges.retain(|_, gauge| gauge.strong_count() > 0);
        gauges.values().filter_map(Weak::upgrade).collect()
    }

    pub fn listen_to_probes(&self, events: Events) -> io::Result<()> {
        let mut kept = self.events.lock();
        Ok(epoll::add(
            &self.epoll,
            kept.insert(events),
            EventData::new_u64(PROBES),
            EventFlags::IN,
        )?)
    }

    /// Once, as an alarm stays readable.
    pub fn listen(&self, alarm: impl AsFd, cgroup: u64) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            alarm,
            EventData::new_u64(cgroup),
            EventFlags::IN | EventFlags::ONESHOT,
        )?)
    }

    fn watch(&self) {
        run_first();
        let mut ready = Vec::with_capacity(64);
        loop {
            // It fails only when a signal interrupts it.
            _ = epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut ready), None);
            for source in ready.drain(..).map(|event| event.data.u64()) {
                if source != PROBES {
                    self.grow(source);
                    continue;
                }
                while let Some(event) = self.events.lock().as_mut().and_then(Events::next) {
                    if let Event::Near { cgroup_id } = event {
                        self.grow(cgroup_id);
                    }
                }
            }
        }
    }

    fn grow(&self, cgroup: u64) {
        let gauge = self.gauges.lock().get(&cgroup).and_then(Weak::upgrade);
        gauge.inspect(|gauge| gauge.grow());
    }
}

/// Where that is not allowed, more calls meet their lowered limit and wait or run again.
#[allow(unsafe_code)]
fn run_first() {
    // SAFETY: zero is a valid `sched_param`, and the call only reads it, for this thread.
    unsafe {
        let mut lowest: libc::sched_param = std::mem::zeroed();
        lowest.sched_priority = 1;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &lowest);
    }
}
