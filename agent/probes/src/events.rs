//! What the probes tell the agent without being asked.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};

use crate::layout::{NEAR, OOM_KILLED, Record};

/// An event can outlive the watch that raised it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The charge passed the mark set by [`Watch::warn_at`](crate::Watch::warn_at).
    Near { cgroup_id: u64 },
    /// One for each process that the OOM killer chose.
    OomKilled { cgroup_id: u64 },
}

/// Readable when there are events. Take them all before waiting again: the kernel wakes only a
/// reader that has caught up.
pub struct Events(pub(crate) RingBuf<MapData>);

impl Events {
    /// Never blocks.
    #[expect(clippy::should_implement_trait, reason = "more can follow `None`")]
    pub fn next(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = decode(&self.0.next()?) {
                return Some(event);
            }
        }
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn decode(bytes: &[u8]) -> Option<Event> {
    let words: [[u8; 8]; _] = bytes.as_chunks().0.try_into().ok()?;
    let record: Record = words.map(u64::from_ne_bytes);
    match record {
        [NEAR, cgroup_id] => Some(Event::Near { cgroup_id }),
        [OOM_KILLED, cgroup_id] => Some(Event::OomKilled { cgroup_id }),
        _ => None,
    }
}
