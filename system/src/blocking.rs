//! Keeps slow work off a thread that serves runs.

/// The most bytes that are worked on in place. Parsing this much takes about a millisecond.
pub const LARGE_BYTES: u64 = 128 << 10;

/// Runs blocking work on another thread. A panic there is a panic here.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Tokio is shutting down, and is about to drop the caller as well.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs work on this thread if `bytes` is small, and else on another thread.
pub async fn blocking_if_large<T: Send + 'static>(
    bytes: u64,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= LARGE_BYTES { work() } else { blocking(work).await }
}
