//! The state that the journal shares with its writer.

use std::io;

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::files::{Files, Name};
use crate::index::Index;

#[derive(Clone, Copy)]
pub struct Options {
    pub segment_bytes: u32,
    /// True to open the journal without its damaged parts, instead of failing.
    pub salvage: bool,
}

impl Options {
    pub const SEGMENT_BYTES: u32 = 4 << 20;

    /// Returns the size limit of a payload in a segment. Larger payloads get a file of their own.
    pub(crate) fn inline_bytes(self) -> usize {
        self.segment_bytes as usize / 16
    }
}

pub(crate) struct Shared<F> {
    pub files: F,
    pub options: Options,
    /// The index. Only the writer changes it, so the writer's long scans hold up no other thread.
    pub index: RwLock<Index>,
    /// Why there is no spare segment.
    pub spare_error: watch::Sender<Option<io::Error>>,
}

impl<F: Files> Shared<F> {
    /// Makes a file of this many zeros, whose room is then certain.
    pub(crate) async fn make_zeros(&self, name: Name, bytes: u32) -> io::Result<F::File> {
        let file = self.files.create(name).await?;
        let zeros = Bytes::from(vec![0; self.options.inline_bytes()]);
        for offset in (0..bytes.into()).step_by(zeros.len()) {
            self.files.write(&file, offset, zeros.clone()).await?;
        }
        self.files.sync(&file).await.map(|()| file)
    }
}
