//! Holds values that are too large to travel inside messages: in shared memory within the quota,
//! then on disk, then in a remote store.
//!
//! Fresh shared memory is slower than a copy, so buffers are used again and stay mapped. A mapping
//! cannot be taken back, so a buffer keeps to one version of one workflow, and to one writer.
//!
//! This crate is internal to Levada and promises no stable API.

mod allocation;
mod allocator;
mod buffer;
mod clearing;
mod disk;
mod pool;
mod quota;
mod remote;
mod store;
#[cfg(test)]
mod tests;
mod tiers;
mod value;

pub use allocation::Loan;
pub use allocator::{Options, Tier};
pub use buffer::{Buffer, Fill, sealed_memory};
pub use disk::Disk;
pub use pool::{BufferPool, Opened, open};
pub use quota::Quota;
pub use remote::Remote;
pub use store::Store;
pub use value::StoredValue;
