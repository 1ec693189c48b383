//! File operations that do not hold up the agent's thread: through io_uring, or on other threads
//! where io_uring is forbidden.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use rustix::buffer::spare_capacity;
use rustix::fs::FallocateFlags;
use tokio::sync::{mpsc, oneshot};
use tokio_uring::fs::File as UringFile;

#[derive(Clone, Default)]
pub struct Disk {
    ring: Option<mpsc::UnboundedSender<Job>>,
}

/// Starts one operation on the ring's thread. tokio-uring's futures are not `Send`, so they are
/// made and run there, in tasks of their own.
type Job = Box<dyn FnOnce() + Send>;

impl Disk {
    /// Starts an io_uring on a thread of its own: tokio-uring submits only when its thread has
    /// nothing else to do, which on the agent's may be never. The thread ends with the last clone.
    pub fn start(name: &str) -> io::Result<Self> {
        let ((ring, jobs), (report, started)) =
            (mpsc::unbounded_channel(), std::sync::mpsc::channel());
        let serve = move || match tokio_uring::Runtime::new(&tokio_uring::builder()) {
            Ok(runtime) => {
                _ = report.send(());
                runtime.block_on(submit(jobs));
            }
            Err(error) => tracing::debug!("io_uring is not available: {error}"),
        };
        std::thread::Builder::new().name(name.to_owned()).spawn(serve)?;
        Ok(Self { ring: started.recv().ok().map(|()| ring) })
    }

    pub fn uses_io_uring(&self) -> bool {
        self.ring.is_some()
    }

    /// Gives the file's first bytes their pages or blocks, at this process's expense.
    pub async fn allocate(&self, file: &Arc<File>, length: u64) -> io::Result<()> {
        self.fallocate(file, FallocateFlags::empty(), length).await
    }

    /// Frees the pages or blocks of the file's first bytes, even where they are still mapped.
    pub async fn punch(&self, file: &Arc<File>, length: u64) -> io::Result<()> {
        self.fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, length).await
    }

    pub async fn write(&self, file: &Arc<File>, bytes: Bytes, offset: u64) -> io::Result<()> {
        let same = bytes.clone();
        let on_ring = async move |file: UringFile| file.write_all_at(same, offset).await.0;
        self.either(file, on_ring, move |file| file.write_all_at(&bytes, offset)).await
    }

    pub async fn sync_data(&self, file: &Arc<File>) -> io::Result<()> {
        self.either(file, async |file: UringFile| file.sync_data().await, File::sync_data).await
    }

    pub async fn read(&self, file: &Arc<File>, length: usize, offset: u64) -> io::Result<Vec<u8>> {
        let on_ring = async move |file: UringFile| {
            let (read, bytes) = file.read_exact_at(vec![0; length], offset).await;
            read.map(|()| bytes)
        };
        self.either(file, on_ring, move |file| read_blocking(file, length, offset)).await
    }

    async fn fallocate(
        &self,
        file: &Arc<File>,
        mode: FallocateFlags,
        length: u64,
    ) -> io::Result<()> {
        let on_ring =
            async move |file: UringFile| file.fallocate(0, length, mode.bits() as i32).await;
        self.either(file, on_ring, move |file| Ok(rustix::fs::fallocate(file, mode, 0, length)?))
            .await
    }

    async fn either<T: Send + 'static>(
        &self,
        file: &Arc<File>,
        on_ring: impl AsyncFnOnce(UringFile) -> io::Result<T> + Send + 'static,
        blocking: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let Some(ring) = &self.ring else {
            let file = file.clone();
            return levada_system::blocking(move || blocking(&file)).await;
        };
        let (file, (done, result)) = (file.try_clone()?, oneshot::channel());
        let job = async move || _ = done.send(on_ring(UringFile::from_std(file)).await);
        _ = ring.send(Box::new(move || drop(tokio_uring::spawn(job()))));
        result.await.map_err(io::Error::other)?
    }
}

async fn submit(mut jobs: mpsc::UnboundedReceiver<Job>) {
    while let Some(job) = jobs.recv().await {
        job();
    }
}

pub(crate) fn read_blocking(file: &File, length: usize, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let at = offset + bytes.len() as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut bytes), at))?
            == 0
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    bytes.truncate(length);
    Ok(bytes)
}
