//! What the probes tell the agent without being asked.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};

use crate::layout::Record;

/// A message from the probes. It can outlive the watch that raised it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The charge passed the mark set by [`Watch::warn_at`](crate::Watch::warn_at).
    Near { cgroup_id: u64 },
}

/// The queue of events, which polls as readable while it has any. Take them all before waiting
/// again: the kernel wakes only a reader that has caught up.
pub struct Events(pub(crate) RingBuf<MapData>);

impl Events {
    /// Takes the next event, if there is one. Never blocks.
    #[expect(clippy::should_implement_trait, reason = "more can follow `None`")]
    pub fn next(&mut self) -> Option<Event> {
        let record = self.0.next()?;
        let bytes = record.first_chunk().expect("the probes write whole records");
        Some(Event::Near { cgroup_id: Record::from_ne_bytes(*bytes) })
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
