//! A thread that does nothing but raise the limits of instances that are growing. It runs at
//! real-time priority, since a function can fill its margin in a few milliseconds.
//!
//! It shares no lock with other threads, which could be put off for long while they hold one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak, mpsc};

use levada_probes::{Event, Events};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use crate::limit::Limit;

/// The epoll keys of the probes' events and of `Guard::wake`. All other keys are cgroups' ids.
const PROBES: u64 = 0;
const WAKE: u64 = u64::MAX;

pub(crate) struct Guard {
    epoll: Arc<OwnedFd>,
    additions: mpsc::Sender<Addition>,
    /// An eventfd that makes the thread take its additions.
    wake: OwnedFd,
}

enum Addition {
    Limit(u64, Weak<Limit>),
    Probes(Events),
}

impl Guard {
    pub fn start() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &wake, EventData::new_u64(WAKE), EventFlags::IN | EventFlags::ET)?;
        let ((additions, added), watched) = (mpsc::channel(), epoll.clone());
        std::thread::Builder::new()
            .name("memory-guard".into())
            .spawn(move || watch(&watched, &added))?;
        Ok(Self { epoll, additions, wake })
    }

    /// Registers a limit. This must come before any warning is set for it.
    pub fn add(&self, limit: &Arc<Limit>) {
        self.send(Addition::Limit(limit.cgroup.id(), Arc::downgrade(limit)));
    }

    pub fn listen_to_probes(&self, events: Events) -> io::Result<()> {
        epoll::add(&self.epoll, &events, EventData::new_u64(PROBES), EventFlags::IN)?;
        self.send(Addition::Probes(events));
        Ok(())
    }

    /// Listens for a cgroup's memory warning, only once, as the warning stays readable.
    pub fn listen(&self, warning: impl AsFd, cgroup: u64) -> io::Result<()> {
        let once = EventFlags::IN | EventFlags::ONESHOT;
        Ok(epoll::add(&self.epoll, warning, EventData::new_u64(cgroup), once)?)
    }

    fn send(&self, addition: Addition) {
        _ = self.additions.send(addition);
        _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

fn watch(epoll: &OwnedFd, added: &mpsc::Receiver<Addition>) {
    set_realtime_priority();
    let (mut limits, mut probes) = (FxHashMap::<u64, Weak<Limit>>::default(), None);
    let (mut ready, mut growing) = (Vec::with_capacity(64), Vec::new());
    loop {
        // It fails only when a signal interrupts it.
        _ = epoll::wait(epoll, rustix::buffer::spare_capacity(&mut ready), None);
        growing.extend(ready.drain(..).map(|event| event.data.u64()));
        while let Some(Event::Near { cgroup_id }) = probes.as_mut().and_then(Events::next) {
            growing.push(cgroup_id);
        }
        // Additions are read after the events, so that each event's limit is known.
        for addition in added.try_iter() {
            match addition {
                Addition::Limit(cgroup, limit) => {
                    limits.retain(|_, limit| limit.strong_count() > 0);
                    limits.insert(cgroup, limit);
                }
                Addition::Probes(events) => probes = Some(events),
            }
        }
        let growing = growing.drain(..).filter_map(|cgroup| limits.get(&cgroup)?.upgrade());
        growing.for_each(|limit| limit.grow());
    }
}

/// Gives this thread real-time priority. Where that is not allowed, more calls meet their lowered
/// limit and wait or run again.
#[allow(unsafe_code)]
fn set_realtime_priority() {
    // SAFETY: zero is a valid `sched_param`, and the call only reads it, for this thread.
    unsafe {
        let mut lowest: libc::sched_param = std::mem::zeroed();
        lowest.sched_priority = 1;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &lowest);
    }
}
