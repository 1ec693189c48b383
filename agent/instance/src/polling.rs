//! Who polls on a shard: instances' tasks while the driver does, and instances until their core is
//! needed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long anything usually polls before it sleeps.
pub const POLL_WINDOW: Duration = Duration::from_micros(200);
/// How long a task may keep the thread to itself while it polls. The quickest calls end within it.
const CLOSE_WINDOW: Duration = Duration::from_micros(15);
/// How many idle instances are remembered. Those that have been idle for longer are asleep.
const POLLERS: usize = 8;

/// An instance that polls for its next call.
pub(crate) trait Poller: Send + Sync {
    fn ask_to_sleep(&self);
}

/// How a driver waits for events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Sleeping,
    Polling,
    /// Polling, for the answer to its only call.
    PollingForOne,
}

/// A driver's way of waiting, as its instances' tasks see it.
#[derive(Clone, Default)]
pub struct Polling(Arc<Shared>);

#[derive(Default)]
struct Shared {
    wait: AtomicU8,
    pollers: Mutex<VecDeque<Weak<dyn Poller>>>,
}

impl Polling {
    pub fn set(&self, wait: Wait) {
        self.0.wait.store(wait as u8, Ordering::Relaxed);
    }

    pub(crate) fn may_go_on(&self, began: Instant) -> bool {
        self.0.wait.load(Ordering::Relaxed) != Wait::Sleeping as u8 && began.elapsed() < POLL_WINDOW
    }

    /// True if the task may look again at once. A turn of the other tasks takes two system calls.
    pub(crate) fn may_keep_thread(&self, began: Instant) -> bool {
        self.0.wait.load(Ordering::Relaxed) == Wait::PollingForOne as u8
            && began.elapsed() < CLOSE_WINDOW
    }

    pub(crate) fn note_idle(&self, instance: &Arc<impl Poller + 'static>) {
        let mut pollers = self.0.pollers.lock();
        if !pollers.iter().any(|it| std::ptr::addr_eq(it.as_ptr(), Arc::as_ptr(instance))) {
            pollers.truncate(POLLERS - 1);
            pollers.push_front(Arc::downgrade(instance) as _);
        }
    }

    /// Asks the idle instances to leave their cores. They yield as they poll, which the kernel may
    /// ignore when the one that waits is in another cgroup.
    pub(crate) fn clear_cores(&self) {
        self.0
            .pollers
            .lock()
            .drain(..)
            .filter_map(|it| it.upgrade())
            .for_each(|it| it.ask_to_sleep());
    }
}
