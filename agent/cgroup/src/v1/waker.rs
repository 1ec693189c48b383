//! Wakes the page faults that missed the rise of their limit.
//!
//! A fault that was refused just before the limit rose goes to sleep just after the kernel's
//! wake-up, and the kernel does not look at the limit again. So one thread repeats the wake-up.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::limit::Limit;

const WAKE_AFTER_MS: [u64; 4] = [2, 20, 200, 2000];

static THREAD: Mutex<Option<Thread>> = Mutex::new(None);
static REQUESTS: Mutex<Vec<Weak<Request>>> = Mutex::new(Vec::new());

/// One cgroup's handle on the thread.
pub(super) struct Waker {
    request: Arc<Request>,
    thread: Thread,
}

struct Request {
    limit: Arc<Limit>,
    is_pending: AtomicBool,
}

impl Waker {
    /// Registers a limit, and starts the thread if this is the first.
    pub fn new(limit: &Arc<Limit>) -> io::Result<Waker> {
        let thread = match &mut *THREAD.lock() {
            Some(thread) => thread.clone(),
            none => {
                let started = thread::Builder::new().name("cgroup-wake".into()).spawn(run)?;
                none.insert(started.thread().clone()).clone()
            }
        };
        let request = Arc::new(Request { limit: limit.clone(), is_pending: false.into() });
        let mut requests = REQUESTS.lock();
        requests.retain(|request| request.strong_count() > 0);
        requests.push(Arc::downgrade(&request));
        Ok(Waker { request, thread })
    }

    /// Asks for a few wake-ups over the next two seconds. Takes no lock, and allocates nothing.
    pub fn wake_later(&self) {
        self.request.is_pending.store(true, SeqCst);
        self.thread.unpark();
    }
}

fn run() {
    let mut timers: Vec<(Instant, Weak<Request>)> = Vec::new();
    loop {
        let now = Instant::now();
        for request in REQUESTS.lock().iter() {
            if request.upgrade().is_some_and(|request| request.is_pending.swap(false, SeqCst)) {
                let timer = |ms| (now + Duration::from_millis(ms), request.clone());
                timers.extend(WAKE_AFTER_MS.map(timer));
            }
        }
        let due = timers.extract_if(.., |(at, _)| *at <= now);
        due.filter_map(|(_, request)| request.upgrade()).for_each(|due| due.limit.wake_faults());
        match timers.iter().map(|(at, _)| *at - now).min() {
            Some(pause) => thread::park_timeout(pause),
            None => thread::park(),
        }
    }
}
