//! What a home keeps on disk: for each run a few slots of bytes, changed by atomic commits.
//!
//! Commits that wait together go out as one `batch`, in one write, to the end of a log of segments.
//! An `index` in memory says where each slot's bytes lie. The `writer` copies what is still live
//! out of the oldest segment and deletes it; `replay` builds the index again at a start. Large
//! payloads have files of their own, so that they hold up no other commit.
//!
//! This crate is internal to Levada and promises no stable API.

#![forbid(unsafe_code)]

mod batch;
mod errors;
mod files;
mod index;
mod journal;
mod replay;
mod shared;
mod slot;
mod writer;

pub use errors::lacks_room;
pub use files::{Done, Files, Name};
pub use journal::{Journal, Opened};
pub use replay::OpenError;
pub use shared::Options;
pub use slot::{Change, Slot};
pub use writer::Writer;
