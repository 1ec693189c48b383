//! The journal's folder: a real one in the agent, and one that loses writes in the simulation.

use std::{fmt, io};

use bytes::Bytes;
use levada_proto::Blob;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    /// From 1.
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

/// A crash may undo any part of a write until `sync`, and any new or removed name until `sync_names`.
pub trait Files: Send + Sync + 'static {
    type File: Send + Sync;

    fn list(&self) -> impl Done<Vec<Name>>;

    /// Empty, even if it was there.
    fn create(&self, name: Name) -> impl Done<Self::File>;

    fn write(&self, file: &Self::File, offset: u64, bytes: Bytes) -> impl Done<()>;

    fn sync(&self, file: &Self::File) -> impl Done<()>;

    /// For the writer alone, which waits for nothing else meanwhile.
    fn write_and_sync(&self, file: &Self::File, offset: u64, bytes: Bytes) -> impl Done<()> {
        async move {
            self.write(file, offset, bytes).await?;
            self.sync(file).await
        }
    }

    fn sync_names(&self) -> impl Done<()>;

    /// Fewer bytes if the file ends sooner.
    fn read(&self, name: Name, offset: u64, length: u64) -> impl Done<Bytes>;

    /// Cuts it to this length, and syncs it.
    fn seal(&self, name: Name, length: u64) -> impl Done<()>;

    /// No error if it is not there.
    fn remove(&self, name: Name) -> impl Done<()>;

    /// A piece of a value, from wherever the store has it.
    fn contents(&self, piece: Blob) -> impl Done<Bytes>;
}
