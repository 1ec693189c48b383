//! The journal's folder: a real one in the agent, and one that loses writes in the simulation.

use std::{fmt, io};

use bytes::Bytes;
use levada_proto::Blob;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    /// A segment of the log. Segments are numbered from 1.
    Segment(u32),
    Payload(u64),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(number) => write!(f, "{number:010}.log"),
            Self::Payload(number) => write!(f, "{number}.payload"),
        }
    }
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let name = match text.split_once('.')? {
            (number, "log") => Self::Segment(number.parse().ok()?),
            (number, "payload") => Self::Payload(number.parse().ok()?),
            _ => return None,
        };
        (name.to_string() == text).then_some(name)
    }
}

pub trait Done<T>: Future<Output = io::Result<T>> + Send {}

impl<T, F: Future<Output = io::Result<T>> + Send> Done<T> for F {}

/// The operations on the journal's folder. A crash may undo any part of a write until `sync`, and
/// any new or removed name until `sync_names`.
pub trait Files: Send + Sync + 'static {
    type File: Send + Sync;

    fn list(&self) -> impl Done<Vec<Name>>;

    /// Creates an empty file, replacing any of that name.
    fn create(&self, name: Name) -> impl Done<Self::File>;

    fn write(&self, file: &Self::File, offset: u64, bytes: Bytes) -> impl Done<()>;

    fn sync(&self, file: &Self::File) -> impl Done<()>;

    /// Writes and then syncs. Only the writer calls this, and it waits for nothing else meanwhile.
    fn write_and_sync(&self, file: &Self::File, offset: u64, bytes: Bytes) -> impl Done<()> {
        async move {
            self.write(file, offset, bytes).await?;
            self.sync(file).await
        }
    }

    /// Syncs the folder, so that new and removed names survive a crash.
    fn sync_names(&self) -> impl Done<()>;

    /// Reads `length` bytes at `offset`, or fewer if the file ends sooner.
    fn read(&self, name: Name, offset: u64, length: u64) -> impl Done<Bytes>;

    /// Cuts a file to this length, and syncs it.
    fn seal(&self, name: Name, length: u64) -> impl Done<()>;

    /// Removes a file. A missing file is no error.
    fn remove(&self, name: Name) -> impl Done<()>;

    /// Reads a piece of a value, from wherever the store has it.
    fn contents(&self, piece: Blob) -> impl Done<Bytes>;
}
