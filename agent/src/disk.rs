//! File operations that do not hold up the agent's thread: through io_uring, or on other threads
//! where io_uring is forbidden.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::FallocateFlags;
use tokio::sync::{mpsc, oneshot};

/// The agent's one thread.
pub(crate) enum Reactor {
    Uring(tokio_uring::Runtime),
    Plain(tokio::runtime::Runtime),
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        tokio_uring::Runtime::new(&tokio_uring::builder()).map(Self::Uring).or_else(|error| {
            tracing::debug!("io_uring is not available: {error}");
            tokio::runtime::Builder::new_current_thread().enable_all().build().map(Self::Plain)
        })
    }

    pub fn run<T>(self, main: impl AsyncFnOnce(Disk) -> T) -> T {
        match self {
            Self::Plain(runtime) => runtime.block_on(main(Disk::default())),
            Self::Uring(runtime) => runtime.block_on(async {
                let (ring, requests) = mpsc::unbounded_channel();
                tokio_uring::spawn(submit(requests));
                main(Disk { ring: Some(ring) }).await
            }),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Disk {
    ring: Option<mpsc::UnboundedSender<Request>>,
}

struct Request {
    file: File,
    mode: FallocateFlags,
    length: u64,
    done: oneshot::Sender<io::Result<()>>,
}

impl Disk {
    pub fn uses_io_uring(&self) -> bool {
        self.ring.is_some()
    }

    /// Gives the file's first bytes their pages, at this process's expense.
    pub async fn allocate(&self, file: &Arc<File>, length: u64) -> io::Result<()> {
        self.fallocate(file, FallocateFlags::empty(), length).await
    }

    /// Frees the pages, even where they are still mapped.
    pub async fn punch(&self, file: &Arc<File>, length: u64) -> io::Result<()> {
        self.fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, length).await
    }

    async fn fallocate(
        &self,
        file: &Arc<File>,
        mode: FallocateFlags,
        length: u64,
    ) -> io::Result<()> {
        let Some(ring) = &self.ring else {
            let file = file.clone();
            let call = move || rustix::fs::fallocate(&*file, mode, 0, length);
            return Ok(tokio::task::spawn_blocking(call).await??);
        };
        let (done, result) = oneshot::channel();
        _ = ring.send(Request { file: file.try_clone()?, mode, length, done });
        result.await.map_err(io::Error::other)?
    }
}

/// tokio-uring's futures are not `Send`, so they live in tasks of their own.
async fn submit(mut requests: mpsc::UnboundedReceiver<Request>) {
    while let Some(Request { file, mode, length, done }) = requests.recv().await {
        tokio_uring::spawn(async move {
            let file = tokio_uring::fs::File::from_std(file);
            _ = done.send(file.fallocate(0, length, mode.bits() as i32).await);
        });
    }
}

/// Runs work on a value here if it is small, and on another thread if it would hold up other runs.
pub(crate) async fn aside_if_large<T: Send + 'static>(
    bytes: u64,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= levada_proto::limits::LARGE_BYTES {
        work()
    } else {
        levada_proto::aside(work).await
    }
}
