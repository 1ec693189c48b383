//! Writes a value of unknown length to the disk as it arrives.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use levada_proto::Blob;
use levada_proto::value::drop_elsewhere_if_large;

use crate::allocation::Allocation;
use crate::allocator::Reservation;
use crate::tiers::{Location, no_room};
use crate::value::Values;

pub struct Upload {
    values: Arc<Values>,
    pool: u64,
    /// The file, until this is dropped.
    file: Option<Arc<File>>,
    /// The bytes so far.
    written: Reservation,
}

impl Upload {
    pub(crate) fn begin(values: Arc<Values>, pool: u64) -> io::Result<Self> {
        let file = tempfile::tempfile_in(&values.tiers.allocator.options.spill_dir)?;
        let written = Reservation::new(&values.tiers.allocator);
        Ok(Self { values, pool, file: Some(Arc::new(file)), written })
    }

    fn file(&self) -> &Arc<File> {
        self.file.as_ref().expect("only `drop` takes it")
    }

    /// Appends bytes. An error is a sentence for people.
    pub async fn write(&mut self, bytes: Bytes) -> Result<(), String> {
        let (allocator, offset) = (&self.values.tiers.allocator, self.written.length());
        let length = offset + bytes.len();
        self.written.grow(bytes.len()).map_err(|error| no_room(length, &error))?;
        let written = allocator.options.disk.write(self.file(), bytes, offset as u64).await;
        written.map_err(|error| no_room(length, &error))
    }

    /// Returns the value, which must be too large for a message.
    pub fn finish(mut self) -> Result<Blob, String> {
        let (allocator, length) = (&self.values.tiers.allocator, self.written.length());
        let buffer =
            allocator.adopt_on_disk(self.file(), length).map_err(|why| no_room(length, &why))?;
        self.written.hand_over();
        let allocation = Allocation::of_file(allocator, buffer);
        Ok(self.values.add(self.pool, length, Location::Local(Arc::new(allocation))))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        drop_elsewhere_if_large(self.written.length() as u64, &mut self.file);
    }
}
