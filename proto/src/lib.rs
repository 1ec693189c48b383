//! What crosses a wire or a disk: ids, values, plans and messages.
//!
//! This crate is internal to Levada and promises no stable API.

pub mod cluster;
pub mod control;
mod durability;
mod failure;
mod ids;
pub mod limits;
mod lineage;
pub mod link;
pub mod peer;
mod plan;
mod seal;
pub mod stored;
pub mod tls;
pub mod token;
pub mod value;

pub use durability::Durability;
pub use failure::{Failure, FailureKind};
pub use ids::{Epoch, NodeId, OpId, PlanId, RunId, Scope};
pub use lineage::{Mark, Span};
pub use plan::{EdgeVerdict, Explanation, Group, Plan, Strategy};
pub use seal::Sealer;
pub use token::{Role, Token};
pub use value::{Blob, Value};

/// Runs blocking work on another thread. A panic there is a panic here.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Tokio is shutting down, and is about to drop the caller as well.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs work on a value here if it is small, and on another thread if it would hold up other runs.
pub async fn aside_if_large<T: Send + 'static>(
    bytes: u64,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= limits::LARGE_BYTES { work() } else { aside(work).await }
}
