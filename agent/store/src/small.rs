//! Values that are small enough to travel inside messages. They lie on the heap up to a limit, and
//! past that side by side in files, which the agent maps.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Mutex;

use crate::allocation::Allocation;
use crate::allocator::Allocator;
use crate::buffer::map_file;
use crate::tiers::{Tiers, no_room};

/// A value of up to this size takes less than the engine's own record of it, and is not counted.
pub const UNCOUNTED_BYTES: usize = 128;
const SEGMENT_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct SmallValues {
    /// The segment that is being filled, and how much of it is taken.
    open: Mutex<(Option<Arc<Segment>>, usize)>,
}

/// A file of small values, which goes with the last of them.
struct Segment {
    contents: Bytes,
    allocation: Allocation,
}

struct Part(Arc<Segment>, std::ops::Range<usize>);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.0.contents[self.1.clone()]
    }
}

impl SmallValues {
    /// Counts a small value, or moves it to the disk. An error is a sentence for people.
    pub async fn keep(
        &self,
        Tiers { allocator, remote }: &Tiers,
        bytes: Bytes,
    ) -> Result<Bytes, String> {
        let (heap, quota) = (&allocator.small_values, &allocator.options.quota);
        if bytes.len() <= UNCOUNTED_BYTES {
            return Ok(bytes);
        } else if heap.has_room(bytes.len(), quota.heap_bytes()) {
            return Ok(heap.count(bytes));
        }
        match Box::pin(self.spill(allocator, bytes.clone())).await {
            Ok(spilled) => Ok(spilled),
            Err(_) if heap.has_room(bytes.len(), quota.bytes()) => Ok(heap.count(bytes)),
            // The remote store takes no small values, and must not make a run fail for that.
            Err(_) if remote.is_some() || allocator.is_out_of_files() => Ok(heap.count(bytes)),
            Err(error) => Err(no_room(bytes.len(), &error)),
        }
    }

    /// Lets go of the open segment if it holds no value.
    pub fn close_unused(&self) {
        if let Ok(mut open) = self.open.try_lock() {
            open.0.take_if(|segment| Arc::strong_count(segment) == 1);
        }
    }

    async fn spill(&self, allocator: &Arc<Allocator>, bytes: Bytes) -> io::Result<Bytes> {
        let mut open = self.open.lock().await;
        let segment = match open.0.clone().filter(|_| open.1 + bytes.len() <= SEGMENT_BYTES) {
            Some(segment) => segment,
            None => {
                let allocation = Allocation::on_disk(allocator, SEGMENT_BYTES).await?;
                let contents = map_file(&allocation.buffer.file, SEGMENT_BYTES)?;
                let segment = Arc::new(Segment { contents, allocation });
                *open = (Some(segment.clone()), 0);
                segment
            }
        };
        let range = open.1..open.1 + bytes.len();
        open.1 = range.end;
        drop(open);
        segment.allocation.write_to_disk(bytes, range.start).await?;
        Ok(Bytes::from_owner(Part(segment, range)))
    }
}
