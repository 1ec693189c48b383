//! Holds values that are too large to travel inside messages: in shared memory within the quota,
//! then on disk, then in a remote store. Smaller values count against the quota too, and go to the
//! disk when they take too much of it.
//!
//! Fresh shared memory is slower than a copy, so buffers are used again and stay mapped. A mapping
//! cannot be taken back, so a buffer keeps to one version of one workflow, and to one writer.
//!
//! This crate is internal to Levada and promises no stable API.

mod allocation;
mod allocator;
mod buffer;
mod clearing;
mod copies;
mod disk;
mod heap;
mod pool;
mod quota;
mod remote;
mod small;
mod store;
#[cfg(test)]
mod tests;
mod tiers;
mod upload;
mod value;

pub use allocation::Loan;
pub use allocator::{Options, Tier};
pub use buffer::{Buffer, Fill, map_file, sealed_memory};
pub use disk::Disk;
pub use pool::{BufferPool, Opened, open};
pub use quota::Quota;
pub use remote::Remote;
pub use small::UNCOUNTED_BYTES;
pub use store::Store;
pub use upload::Upload;
pub use value::StoredValue;
