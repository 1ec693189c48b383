//! Tells an outage of containerd from a refusal, and retries through an outage.

use std::error::Error as _;
use std::time::Duration;

use containerd_client::tonic::{Code, Status};

use crate::Error;

pub(super) const PAUSE: Duration = Duration::from_millis(500);

/// The error when containerd is down or stalled. It may or may not have done what it was asked.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unavailable(pub String);

pub(super) fn is_outage(status: &Status) -> bool {
    // Only a status that the client made of a broken connection has a source.
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded)
}

/// Converts a failure: an outage to [`Error::Away`], and any other to what `refused` makes of its
/// cause.
pub(super) fn to_error(error: anyhow::Error, refused: impl FnOnce(String) -> Error) -> Error {
    let cause = format!("{error:#}");
    if error.is::<Unavailable>() { Error::Away { cause } } else { refused(cause) }
}

/// Repeats `attempt` until containerd has answered it, one way or the other.
pub(super) async fn retry_until_answered<T, F>(attempt: impl Fn() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    loop {
        match attempt().await {
            Err(error) if error.is::<Unavailable>() => tokio::time::sleep(PAUSE).await,
            answer => return answer,
        }
    }
}
