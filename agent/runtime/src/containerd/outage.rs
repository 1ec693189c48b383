//! Tells containerd's absence from its refusal, and waits an absence out.

use std::error::Error as _;
use std::time::Duration;

use containerd_client::tonic::{Code, Status};

use super::daemon::Daemon;
use crate::Error;

const PAUSE: Duration = Duration::from_millis(500);
/// The longest that a caller waits for something to be cleared away.
const PATIENCE: Duration = Duration::from_secs(60);

/// containerd is down or stalled. It may or may not have done what it was asked.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Away(pub String);

pub(super) fn explains(status: &Status) -> bool {
    // Only a status that the client made of a broken connection has a source.
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded)
}

/// [`Error::Away`] if it was that, or else what `refused` makes of the cause.
pub(super) fn or_else(error: anyhow::Error, refused: impl FnOnce(String) -> Error) -> Error {
    let cause = format!("{error:#}");
    if error.is::<Away>() { Error::Away { cause } } else { refused(cause) }
}

/// Repeats `attempt` until containerd has answered it, one way or the other.
pub(super) async fn outlast<T, F>(attempt: impl Fn() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    loop {
        match attempt().await {
            Err(error) if error.is::<Away>() => tokio::time::sleep(PAUSE).await,
            answer => return answer,
        }
    }
}

/// Waits for `work` while containerd answers. It goes on by itself after that, and `sweep` does
/// what is left of it if the agent ends first.
pub(super) async fn clear_up(daemon: &Daemon, work: impl Future<Output = ()> + Send + 'static) {
    let goes_away = async {
        loop {
            tokio::time::sleep(PAUSE).await;
            if daemon.answers().await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        _ = tokio::time::timeout(PATIENCE, tokio::spawn(work)) => {}
        () = goes_away => {}
    }
}
